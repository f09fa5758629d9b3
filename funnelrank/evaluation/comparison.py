"""Two models on the same rows: each metric's difference, its interval, and a verdict for each task.

It takes two passes. The first measures both models. The second works out how far each row moves each
difference, and adds that up by group; groups share a fixed number of units, which bounds the memory.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from funnelrank.evaluation.intervals import half_width
from funnelrank.evaluation.measure import SLICE_THRIFT, Labels, Measure, read_labels
from funnelrank.evaluation.slices import Slices
from funnelrank.features.batch import Batch
from funnelrank.features.hashing import splitmix64
from funnelrank.job.graph import Output, TaskGraph
from funnelrank.job.metrics import higher_is_better

_UNITS = 1024
_SHOWN = ("auc", "gauc", "logloss", "mae", "rmse", "calibration")
# Each further metric is a further chance of a false alarm, so a verdict rests on few.
_DECIDING = {"binary": ("auc", "logloss"), "rate": ("logloss",), "amount": ("rmse",)}


@dataclass(frozen=True)
class Paired:
    """Labelled rows, and both models' predictions by column."""

    batch: Batch
    old: dict[str, np.ndarray]
    new: dict[str, np.ndarray]


class _Pair:
    """One column of predictions from both models."""

    def __init__(self, kind: str, thrift: int) -> None:
        self._old, self._new = Measure(kind, thrift), Measure(kind, thrift)
        self._influences: dict[str, np.ndarray] = {}
        self._rows_in_unit = np.zeros(_UNITS, np.int64)

    def add(self, old: np.ndarray, new: np.ndarray, labels: Labels) -> None:
        self._old.add(old, labels)
        self._new.add(new, labels)

    def add_influence(self, old: np.ndarray, new: np.ndarray, labels: Labels, units: np.ndarray) -> None:
        self._rows_in_unit += np.bincount(units, minlength=_UNITS)
        before, after = self._old.influences(old, labels), self._new.influences(new, labels)
        for key in before.keys() & after.keys():
            self._influences[key] = self._influences.get(key, 0) + np.bincount(units, after[key] - before[key], _UNITS)

    def result(self, margin: float) -> dict[str, Any]:
        old, new = self._old.result(), self._new.result()
        by_unit = {key: each[self._rows_in_unit > 0] for key, each in self._influences.items()}
        return {"rows": new["rows"]} | {
            key: _change(key, old[key], new[key], by_unit.get(key), margin) for key in _SHOWN if key in new
        }


def _change(key: str, old: float | None, new: float | None, influences: Any, margin: float) -> dict[str, Any]:
    change = {"old": old, "new": new, "difference": None, "interval": None, "verdict": None}
    if old is None or new is None:
        return change
    difference, reach = new - old, half_width(influences)
    if reach is None:
        return change | {"difference": difference}
    verdict = None
    if key != "calibration":
        gained = (difference > 0) == higher_is_better(key)
        verdict = "same" if abs(difference) <= max(reach, margin * abs(old)) else "better" if gained else "worse"
    return change | {"difference": difference, "interval": [difference - reach, difference + reach], "verdict": verdict}


def compare_rows(
    graph: TaskGraph,
    outputs: Sequence[Output],
    read: Callable[[], Iterator[Paired]],
    margin: float,
    slices: Slices | None = None,
) -> dict[str, Any]:
    """`read` gives the same rows each time that it is called. `margin` is a share of the old model's value."""
    thrifts = [1] + [SLICE_THRIFT] * len(slices.values if slices else ())
    parts = [{each: _Pair(graph.tasks[each.task].kind, thrift) for each in outputs} for thrift in thrifts]

    def visit(paired: Paired) -> Iterator[tuple[_Pair, str, Labels]]:
        split = [(at + 1, rows) for at, rows in slices.split(paired.batch)] if slices else []
        for at, rows in [(0, np.arange(len(paired.batch))), *split]:
            for output, pair in parts[at].items():
                yield pair, output.column, read_labels(paired.batch, graph.index(output.task), output.joint, rows)

    counts = np.zeros(len(parts), np.int64)
    for paired in read():
        counts[0] += len(paired.batch)
        for at, rows in slices.split(paired.batch) if slices else ():
            counts[at + 1] += len(rows)
        for pair, column, labels in visit(paired):
            pair.add(paired.old[column], paired.new[column], labels)
    first = 0
    for paired in read():
        for pair, column, labels in visit(paired):
            alone = splitmix64((first + labels.rows).astype(np.uint64))  # a row with no group is its own
            keys, known = labels.lists.get("group", (alone, False))
            units = (np.where(known, keys, alone) % _UNITS).astype(np.int64)
            pair.add_influence(paired.old[column], paired.new[column], labels, units)
        first += len(paired.batch)
    whole, *rest = (
        {"rows": rows} | _judged(graph, part, margin) for rows, part in zip(counts.tolist(), parts, strict=True)
    )
    return whole | (slices.result(rest) if slices else {})


def _judged(graph: TaskGraph, pairs: dict[Output, _Pair], margin: float) -> dict[str, Any]:
    tasks: dict[str, dict[str, Any]] = {}
    for output, pair in pairs.items():
        prefix = "joint_" if output.joint else ""
        tasks.setdefault(output.task, {}).update({prefix + key: each for key, each in pair.result(margin).items()})
    for name, changes in tasks.items():
        deciding = _DECIDING[graph.tasks[name].kind]
        found = {each["verdict"] for key, each in changes.items() if key.removeprefix("joint_") in deciding}
        changes["verdict"] = next((each for each in ("worse", "better", "same") if each in found), None)
    return {"seesaw": {"better", "worse"} <= {each["verdict"] for each in tasks.values()}, "tasks": tasks}
