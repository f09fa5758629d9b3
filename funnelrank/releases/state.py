"""All that a cycle remembers, and how a decision or a rollback changes it. Its size does not grow with time."""

from collections.abc import Collection
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from funnelrank.errors import listing
from funnelrank.releases.summary import PeriodSummary

Status = Literal["released", "refused", "held", "set_aside", "waiting"]
MetricsByTask = dict[str, dict[str, float]]
_SHOWN_DECISIONS = 100


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid")


class SetAside(_Part):
    period: str
    tasks: list[str]
    reason: str

    def __str__(self) -> str:
        return f"{self.period} is set aside for {listing(self.tasks)}: {self.reason}"


class Decision(_Part):
    """A period's `decision.json`, apart from `passed`. The reference describes its keys."""

    period: str
    status: Status
    reasons: list[str] = Field(default_factory=list)
    set_aside: list[SetAside] = Field(default_factory=list)
    learnt: dict[str, list[str]] = Field(default_factory=dict)
    judged_on: dict[str, list[str]] = Field(default_factory=dict)
    left_out: list[str] = Field(default_factory=list)
    warm_start: str | None = None
    compared_with: str | None = None
    metrics: MetricsByTask = Field(default_factory=dict)
    served_metrics: MetricsByTask = Field(default_factory=dict)

    def document(self) -> dict[str, object]:
        return {"passed": self.status == "released", **self.model_dump()}

    def explanation(self) -> list[str]:
        """Returns a line for each reason, and for each thing that the model has not learnt."""
        lines = [*self.reasons, *map(str, self.set_aside)]
        if self.left_out:
            lines.append(f"The model does not predict {listing(self.left_out)} yet: too few labels are final.")
        return list(dict.fromkeys(lines))


class Rejection(_Part):
    """Why a task must not learn a period again, and what the period's summary said then."""

    reason: str
    rows: int
    layout: str
    digest: str
    missing: dict[str, float]


class PeriodRecord(_Part):
    stamp: str
    """Of the files and the job that the summary was made from."""
    summary: PeriodSummary
    learnt: dict[str, str] = Field(default_factory=dict)
    """For each task that has learnt these rows, the period whose model did that."""
    rejected: dict[str, Rejection] = Field(default_factory=dict)
    is_decided: bool = False

    def rejection(self, task: str) -> str | None:
        """Returns why the task must not learn these rows again, unless they have been rewritten since."""
        rejection = self.rejected.get(task)
        return rejection.reason if rejection and not self._is_rewritten(rejection, task) else None

    def reject(self, task: str, reason: str) -> None:
        summary = self.summary
        self.rejected[task] = Rejection(
            reason=reason, rows=summary.rows, layout=summary.layout, digest=self._digest(task), missing=summary.missing
        )

    def _is_rewritten(self, then: Rejection, task: str) -> bool:
        """Returns whether the rows have changed.

        As many rows in other files count as the same: a compaction moves them, and so does each day's `prepare`.
        """
        now = self.summary
        if now.layout != then.layout:
            return now.rows != then.rows
        still_read = then.missing.keys() & now.features
        has_other_nulls = any(now.missing_share(column) != then.missing[column] for column in still_read)
        return has_other_nulls or self._digest(task) != then.digest

    def _digest(self, task: str) -> str:
        return self.summary.tasks[task].digest if task in self.summary.tasks else ""


class KeptModel(_Part):
    """A period whose run and bundle are kept."""

    period: str
    learnt_until: dict[str, str]
    """The newest period that each task has learnt."""


class CycleState(_Part):
    since: str = ""
    """Earlier periods are ignored. It moves on as the records of old periods are dropped."""
    newest: str | None = None
    """The newest period that has a decision."""
    records: dict[str, PeriodRecord] = Field(default_factory=dict)
    releases: list[KeptModel] = Field(default_factory=list)
    """The last is served."""
    base: KeptModel | None = None
    """What the next period starts from: the served model, or a later one that was held."""
    held_despite: list[str] | None = None
    """If only its columns keep `base` from being released, the names that were allowed when it was judged."""
    allowed: list[str] = Field(default_factory=list)
    """The columns whose changes the servers are told to accept."""
    proven_job: str | None = None
    """The digest of the job that made the last model. An error with the same job is put down to the rows."""
    decisions: list[Decision] = Field(default_factory=list)
    """The last few, in the order in which they were made."""
    totals: dict[Status, int] = Field(default_factory=dict)
    rolled_back: list[str] = Field(default_factory=list)
    seconds: float = 0.0
    """How long the last period took."""
    lag: int = 0
    """How many periods each decision waits for labels, which is the shortest window of a served task."""
    stored: list[str] = Field(default_factory=list)
    """The periods that may have a run or a bundle."""
    discarded: list[str] = Field(default_factory=list)
    """The periods whose runs and bundles the last decision gave up."""

    @property
    def served(self) -> KeptModel | None:
        return self.releases[-1] if self.releases else None

    def add(self, decision: Decision, keep: int) -> None:
        """Takes in a new decision, or another one on a period that was held. `keep` is the number of releases kept."""
        period = decision.period
        self.newest = max(period, self.newest or period)
        self.records[period].is_decided = True
        self.totals[decision.status] = self.totals.get(decision.status, 0) + 1
        earlier = [shown for shown in self.decisions if shown.period != period]
        self.decisions = [*earlier, decision][-_SHOWN_DECISIONS:]
        self.rolled_back = [shown.period for shown in self.decisions if shown.period in self.rolled_back]
        if decision.status == "refused":
            for task, periods in decision.learnt.items():
                for name in periods:
                    self.records[name].reject(task, f"the model of {period} learnt it, and was refused.")
        elif decision.status in ("released", "held"):
            self.base = self._learn(decision)
        if decision.status == "released":
            assert self.base
            self.releases = [*self.releases, self.base][-keep:]
        self._discard_unneeded(period)

    def _learn(self, decision: Decision) -> KeptModel:
        learnt_until = dict(self.base.learnt_until) if self.base else {}
        for task, periods in decision.learnt.items():
            learnt_until[task] = max(*periods, learnt_until.get(task, ""))
            for name in self.records.keys() & periods:
                self.records[name].learnt[task] = decision.period
        return KeptModel(period=decision.period, learnt_until=learnt_until)

    def _discard_unneeded(self, period: str) -> None:
        """Gives up all but the releases, the base, and the last model that was made, which may need looking into."""
        last_made = [decision.period for decision in self.decisions if decision.learnt][-1:]
        kept = [model.period for model in (*self.releases, self.base) if model]
        needed = {*kept, *last_made}
        candidates = dict.fromkeys([*self.stored, period])
        self.stored = [name for name in candidates if name in needed]
        self.discarded = [name for name in candidates if name not in needed]

    def roll_back(self) -> None:
        """Returns to the release before, and rejects all that later models have learnt. There must be two releases."""
        withdrawn = self.releases.pop()
        restored = self.releases[-1]
        self.base = restored
        self.held_despite = None
        self.rolled_back.append(withdrawn.period)
        for record in self.records.values():
            for task, model in list(record.learnt.items()):
                if model > restored.period:
                    del record.learnt[task]
                    record.reject(task, f"the model of {model} learnt it, and was rolled back.")

    def allow(self, columns: Collection[str]) -> None:
        self.allowed = sorted({*self.allowed, *columns})
