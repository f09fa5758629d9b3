"""Decides which periods each task learns next, and which it is judged on. It opens no file, and reads no clock."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import timedelta

from funnelrank.job.graph import TaskGraph
from funnelrank.releases.faults import Fault, find_fault
from funnelrank.releases.periods import pace_of, shifted
from funnelrank.releases.state import PeriodRecord, SetAside

_FEWEST_EVENTS_TO_JUDGE = 30
_FEWEST_EVENTS_TO_LEARN = 10
PeriodsByTask = dict[str, list[str]]


@dataclass(frozen=True)
class Lesson:
    """What one period's model learns, and what it is judged on. A task with no such periods is not listed."""

    period: str
    tasks: list[str]
    """The model's tasks: those that it learns now, and those that it has learnt before."""
    learn: PeriodsByTask
    judge: PeriodsByTask
    set_aside: list[SetAside]
    has_later_rows: bool
    """Whether the periods after this one are enough for a verdict on some task."""

    @property
    def teaches_its_period(self) -> bool:
        return any(self.period in periods for periods in self.learn.values())


def lag_of(window: timedelta, period: str) -> int:
    """Returns how many later periods there must be before a period's labels can judge a model.

    Most of those labels are then final. A task learns only periods before the one that judges it, so all of theirs are.
    """
    return math.floor(window / pace_of(period).length + 0.5)


def earliest_needed(period: str, windows: Mapping[str, timedelta]) -> str:
    """Returns the first period that this one's lesson could learn, or could compare another with."""
    pace = pace_of(period)
    return shifted(period, -lag_of(max(windows.values()), period) - pace.backlog - pace.recent)


def plan_lesson(
    period: str,
    records: Mapping[str, PeriodRecord],
    graph: TaskGraph,
    windows: Mapping[str, timedelta],
    known_tasks: Collection[str],
) -> Lesson:
    """Returns the lesson of a period, as it stands at the end of the last of the `records`, which are in order.

    `known_tasks` are those of the model that it starts from.
    """
    tasks: list[str] = []
    learn: PeriodsByTask = {}
    judge: PeriodsByTask = {}
    tasks_by_fault: dict[tuple[str, str], list[str]] = {}
    has_later_rows = False
    for task in graph.parents_first:
        faults = _faults_of_unspent(period, records, graph.chains[task], lag_of(windows[task], period))
        judged, learnt = _divide(period, faults, {name: _events(records[name], task) for name in faults})
        is_served = not graph.tasks[task].auxiliary
        has_later_rows = has_later_rows or bool(is_served and judged and judged[0] > period)
        for name, reason in _passed_over(period, records, task, faults, learnt).items():
            tasks_by_fault.setdefault((name, reason), []).append(task)
        parent = graph.tasks[task].given
        if (learnt or task in known_tasks) and (not parent or parent in tasks):
            tasks.append(task)
            if learnt:
                learn[task] = learnt
            if judged and is_served:
                judge[task] = judged
    set_aside = [SetAside(period=name, tasks=spoilt, reason=why) for (name, why), spoilt in tasks_by_fault.items()]
    set_aside.sort(key=lambda entry: entry.period)
    return Lesson(period, [task for task in graph.names if task in tasks], learn, judge, set_aside, has_later_rows)


def _faults_of_unspent(
    period: str, records: Mapping[str, PeriodRecord], chain: list[str], lag: int
) -> dict[str, Fault | None]:
    """Returns the fault, or None, of each period whose window has closed, and that the chain's task has not learnt."""
    summaries = {name: record.summary for name, record in records.items()}
    first = shifted(period, -lag - pace_of(period).backlog)
    *_, second_newest, newest = records
    # One partition with a date far ahead must not close every window.
    last = shifted(second_newest, 1 - lag) if lag else newest
    faults: dict[str, Fault | None] = {}
    for name, record in records.items():
        if first <= name <= last and chain[-1] not in record.learnt:
            rejection = record.rejection(chain[-1])
            faults[name] = Fault("broken", rejection) if rejection else find_fault(summaries, name, chain)
    return faults


def _events(record: PeriodRecord, task: str) -> float:
    return 0 if record.summary.error else record.summary.tasks[task].events


def _divide(
    period: str, faults: Mapping[str, Fault | None], events: Mapping[str, float]
) -> tuple[list[str], list[str]]:
    """Returns the fewest newest periods that are enough for a verdict, and the sound ones before them, up to `period`.

    What could not be judged is not learnt, and what is too little to learn from waits for more.
    """
    usable = [name for name, fault in faults.items() if not fault or fault.kind == "volume"]
    judged: list[str] = []
    while sum(map(events.__getitem__, judged)) < _FEWEST_EVENTS_TO_JUDGE:
        if not usable:
            return [], []
        judged.insert(0, usable.pop())
    learnt = [name for name in usable if name <= period and not faults[name]]
    is_enough = sum(map(events.__getitem__, learnt)) >= _FEWEST_EVENTS_TO_LEARN
    return judged, learnt if is_enough else []


def _passed_over(
    period: str, records: Mapping[str, PeriodRecord], task: str, faults: Mapping[str, Fault | None], learnt: list[str]
) -> dict[str, str]:
    """Returns the reason for each faulty period since the task last learnt. Labels that may still come are no fault."""
    since = max((name for name, record in records.items() if task in record.learnt), default="")
    newest_learnt = max(learnt, default="")
    return {
        name: fault.reason
        for name, fault in faults.items()
        if fault and since < name <= period and (fault.kind != "open" or name < newest_learnt)
    }
