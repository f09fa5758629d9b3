"""The gate of a cycle: whether a period's bundle may replace the served one."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from funnelrank.errors import listing
from funnelrank.evaluation.constant import VersusConstant
from funnelrank.evaluation.gate import reasons
from funnelrank.job.graph import TaskGraph
from funnelrank.job.score import SCORE
from funnelrank.parquet.sample import spread
from funnelrank.releases.state import MetricsByTask, Status
from funnelrank.scorer.bundle import describe_bundle
from funnelrank.scorer.compatibility import changed_inputs
from funnelrank.scorer.description import Description
from funnelrank.storage import Location
from funnelrank.workflows.arguments import checked_cutoffs
from funnelrank.workflows.compare import compare
from funnelrank.workflows.data import scan_data
from funnelrank.workflows.evaluate import measure_bundle

_KEPT_METRICS = ("auc", "gauc", "ndcg@10", "logloss", "rmse", "calibration", "joint_auc")
_MOST_ROWS = 5_000_000  # of each period, since one process scores them
_MOST_ERROR_OVER_A_CONSTANT = 1.05


@dataclass(frozen=True)
class Allowances:
    """The changes to a bundle's columns that the user has named."""

    inputs: Collection[str]
    drops: Collection[str]
    """Output columns, or tasks."""

    @property
    def names(self) -> list[str]:
        return sorted({*self.inputs, *self.drops})

    def columns(self, served: Description) -> list[str]:
        """Returns the names, with the served output columns of each task among them."""
        outputs = TaskGraph(served.tasks).outputs
        return [*self.names, *(output.column for output in outputs if output.task in self.drops)]


@dataclass
class Verdict:
    worse: list[str] = field(default_factory=list)
    """How the new model is worse than the served one."""
    unproven: list[str] = field(default_factory=list)
    """What more rows may put right."""
    incompatible: list[str] = field(default_factory=list)
    """What the user must allow."""
    metrics: MetricsByTask = field(default_factory=dict)
    served_metrics: MetricsByTask = field(default_factory=dict)
    comparison: dict[str, Any] | None = None

    @property
    def reasons(self) -> list[str]:
        return [*self.worse, *self.unproven, *self.incompatible]

    @property
    def status(self) -> Status:
        if self.worse:
            return "refused"
        return "held" if self.reasons else "released"


def judge(
    new: Location, served: Location | None, sources: list[Any], tasks: Collection[str], allowed: Allowances
) -> Verdict:
    """Judges the new bundle on these tasks. One that the served bundle lacks is compared with a constant."""
    sources = [_bounded(source) for source in sources]
    verdict = _against_served(new, served, sources, tasks, allowed) if served else Verdict()
    new_tasks = [task for task in tasks if task not in verdict.metrics]
    if new_tasks:
        measured = measure_bundle(new, scan_data(sources), None, checked_cutoffs(()))
        results = measured.result()["tasks"]
        verdict.metrics |= {task: _kept(results[task]) for task in new_tasks}
        versus = {task: outcome for task, outcome in measured.versus_constant().items() if task in new_tasks}
        verdict.unproven += _against_constant(versus, is_first=not served)
    return verdict


def _against_served(
    new: Location, served: Location, sources: list[Any], tasks: Collection[str], allowed: Allowances
) -> Verdict:
    comparison = compare(str(served), str(new), sources, allow_drop=allowed.drops)
    compared = {task: changes for task, changes in comparison["tasks"].items() if task in tasks}
    _, old_description = describe_bundle(served)
    _, new_description = describe_bundle(new)
    all_worse = list(reasons(comparison, old_has_score=True))
    # A score that has gained a task has another goal, so it ranks the earlier ones worse on purpose.
    new_outputs = TaskGraph(new_description.tasks).outputs
    has_new_goal = SCORE in allowed.drops or any(output.task not in comparison["tasks"] for output in new_outputs)
    verdict = Verdict(comparison=comparison)
    verdict.worse = list(reasons({"tasks": compared}, old_has_score=True)) if has_new_goal else all_worse
    undecided = [task for task, changes in compared.items() if not changes["verdict"]]
    if undecided:
        verdict.unproven.append(f"The gate's rows have too few groups for a verdict on {listing(undecided)}.")
    verdict.incompatible = [reason for reason in comparison["reasons"] if reason not in all_worse]
    for change in changed_inputs(old_description.columns(), new_description.columns(), allowed.inputs):
        verdict.incompatible.append(
            f"The new bundle {change}. Once the clients send them, pass --allow-column for each."
        )
    for task, changes in compared.items():
        for side, metrics in {"new": verdict.metrics, "old": verdict.served_metrics}.items():
            metrics[task] = _kept({key: changes[key][side] for key in _KEPT_METRICS if key in changes})
    return verdict


def _against_constant(versus: Mapping[str, VersusConstant], is_first: bool) -> Iterator[str]:
    """Yields why a model's new tasks are not good enough.

    A rare task may never show that it beats a constant. So one task must, and no other may be clearly worse.
    """
    has_proven_nothing = is_first and not any(outcome["is_better"] for outcome in versus.values())
    if has_proven_nothing and not versus:
        yield "The gate's rows have too few events to show that the model beats a constant."
    for task, outcome in versus.items():
        error, constant = outcome["model"], outcome["constant"]
        if error is None:
            yield f"{task}'s predictions are not finite."
        elif has_proven_nothing or error > _MOST_ERROR_OVER_A_CONSTANT * constant:
            yield (
                f"{task}'s {outcome['metric']} is {error:,.4f}, and a constant's is {constant:,.4f}: the model does "
                "not beat a constant, allowing for noise."
            )


def _kept(metrics: Mapping[str, float | None]) -> dict[str, float]:
    values = {key: metrics.get(key) for key in _KEPT_METRICS}
    return {key: float(f"{value:.6g}") for key, value in values.items() if value is not None}


def _bounded(source: dict[str, Any]) -> dict[str, Any]:
    """Returns a source of plain files with only some of them, evenly spread, if it has more rows than a gate needs."""
    manifest = scan_data([source])
    if manifest.rows <= _MOST_ROWS or manifest.snapshots:
        return source
    first_groups = list({piece.file: piece for piece in manifest.pieces()}.values())
    chosen = spread(first_groups, max(len(first_groups) * _MOST_ROWS // manifest.rows, 1))
    return source | {"path": [str(manifest.files[piece.file].location) for piece in chosen]}
