"""The user's job, and the job that each period's run is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any, Self

from funnelrank.errors import UserError
from funnelrank.job.cycle import Cycle
from funnelrank.job.durations import format_duration
from funnelrank.job.load import JobLike, apply_overrides, as_written, load_job
from funnelrank.job.overrides import Overrides, as_strings
from funnelrank.job.schema import Job
from funnelrank.recipe.recipe import Recipe
from funnelrank.releases.lessons import Lesson
from funnelrank.releases.periods import pace_of
from funnelrank.releases.summary import PeriodSummary, chain_of, digest_of, feature_columns, label_columns

_PLACEHOLDERS = ["run.dir=cycle", "data.train=cycle"]
_NO_EFFECT_ON_A_MODEL = ("launch", "monitor", "checkpoint", "cycle")
_FORGET_AFTER = "30d"
_HELD_OUT_SHARE = 0.1
_SLOWDOWN = 1000
# A short run is barely averaged, so at the usual rate its calibration follows its last few batches.
_WARM_START_RATE = 0.001


@dataclass(frozen=True)
class CycleJob:
    job: Job
    written: dict[str, Any]
    """Its own keys, with the overrides, and with no default filled in."""

    @classmethod
    def load(cls, job: JobLike, overrides: Overrides) -> Self:
        all_overrides = [*as_strings(overrides), *_PLACEHOLDERS]
        return cls(load_job(job, all_overrides), apply_overrides(as_written(job), all_overrides))

    @property
    def settings(self) -> Cycle:
        return self.job.cycle or Cycle()

    @cached_property
    def digest(self) -> str:
        """Changes with any key that may change what is learnt."""
        keys = {key: value for key, value in self.job.resolved().items() if key not in _NO_EFFECT_ON_A_MODEL}
        return digest_of(keys)

    @property
    def placement(self) -> list[str]:
        """The overrides that make `fuse` and `export` run where training does."""
        launch = self.job.launch.model_dump(mode="json", exclude_unset=True)
        return as_strings({f"launch.{key}": value for key, value in launch.items()})

    def windows(self, recipe: Recipe | None) -> dict[str, timedelta]:
        """Returns how long each task waits for its labels and its ancestors'. `recipe` is the log's, if it has one."""
        graph = self.job.graph
        outcomes = recipe.label_columns if recipe else {}
        by_column = {column: recipe.outcomes[name].within for column, name in outcomes.items() if recipe}
        windows: dict[str, timedelta] = {}
        for task in graph.parents_first:
            columns = label_columns(chain_of(graph, task))
            logged = max(by_column.get(column.lower(), timedelta()) for column in columns)
            of_parent = windows.get(graph.tasks[task].given or "", timedelta())
            windows[task] = max(self.settings.windows.get(task, logged), of_parent)
        return windows

    def require_fit(self, summaries: Sequence[PeriodSummary]) -> None:
        """Raises `UserError` for a fault that all these periods share, which is then the job's and not a bad day's."""
        readable = [summary for summary in summaries if not summary.error]
        if not readable:
            raise UserError(str(summaries[-1].error))
        for column, name in feature_columns(self.job).items():
            is_found = any(column in summary.features for summary in readable)
            if not is_found and not self.job.features[name].optional:
                raise UserError(
                    f'features.{name}: the newest periods of LOGS have no column "{column}". Correct the name. If the '
                    f"column is still to come, set features.{name}.optional: true."
                )
        for name, task in self.job.tasks.items():
            if all(task.label.column in summary.lacked for summary in readable) and not task.label.optional:
                raise UserError(
                    f'tasks.{name}.label: the newest periods of LOGS have no column "{task.label.column}". Correct the '
                    f"name. If the column is still to come, set tasks.{name}.label.optional: true."
                )
            if all(summary.tasks[name].error for summary in readable):
                raise UserError(f"LOGS: {readable[-1].tasks[name].error}")

    def for_lesson(
        self, lesson: Lesson, run: Mapping[str, str], sources: list[dict[str, Any]], base: Job | None
    ) -> Job:
        """Returns the job of a lesson. `run` has its `dir` and `warm_start`, and `base` is the job that it starts from.

        It raises `UserError` if the job cannot do without a task that the lesson leaves out.
        """
        values = {key: value for key, value in self.written.items() if key != "cycle"}
        values["run"] = self._run_section(lesson) | dict(run)
        values["tasks"] = {name: self._task(name, lesson, base) for name in lesson.tasks}
        if lesson.tasks != self.job.graph.names:
            values.pop("score", None)
        values["data"] = values["data"] | {"train": sources, "valid": self._held_out_share()}
        overrides: dict[str, Any] = {}
        if base and "epochs" not in self.job.train.model_fields_set:
            overrides["train.epochs"] = 1
        rate = self.job.train.optimizer.lr
        if base and "lr" not in self.job.train.optimizer.model_fields_set:
            rate = overrides["train.optimizer.lr"] = _WARM_START_RATE
        if any(name not in lesson.learn and not self.job.tasks[name].auxiliary for name in lesson.tasks):
            overrides |= self._holding_shared_layers(lesson, rate)
        return load_job(values, overrides)

    def _holding_shared_layers(self, lesson: Lesson, rate: float) -> dict[str, float]:
        """Returns the overrides under which only the tables, and the own layers of the tasks with rows, learn.

        A task with no rows cannot follow the shared layers. One day of that has more than doubled its predictions.
        """
        overrides = {"train.optimizer.lr": rate / _SLOWDOWN}
        return overrides | {
            f"tasks.{name}.lr_scale": self.job.tasks[name].lr_scale * _SLOWDOWN for name in lesson.learn
        }

    def _run_section(self, lesson: Lesson) -> dict[str, Any]:
        length = pace_of(lesson.period).length
        periods = min(len(periods) for periods in lesson.learn.values() if lesson.period in periods)
        defaults = {
            "forget_after": _FORGET_AFTER,
            "counts_half_life": self.job.run.counts_half_life * (timedelta(days=1) / length),
        }
        stated = {key: value for key, value in self.written["run"].items() if value is not None}
        return defaults | stated | {"period": format_duration(periods * length)}

    def _task(self, name: str, lesson: Lesson, base: Job | None) -> dict[str, Any]:
        """Returns a task's keys. With no rows of its own to show what a null means, it keeps the earlier rule."""
        keys = dict(self.written["tasks"][name])
        if base and name not in lesson.learn and keys.get("given") and not keys.get("nulls"):
            keys["nulls"] = base.tasks[name].nulls
        return keys

    def _held_out_share(self) -> float | None:
        """Returns the share that is needed to choose among checkpoints, or to fit the score."""
        job = self.job
        score = job.score.with_defaults(job.graph) if job.score else None
        fits_score = score is not None and (score.calibrate or not score.powers)
        stated = job.train.model_fields_set
        validates = "validation" in stated or ("epochs" in stated and job.train.epochs > 1)
        return job.data.held_out_share or (_HELD_OUT_SHARE if fits_score or validates else None)
