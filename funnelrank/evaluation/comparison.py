"""Models on the same rows: each metric's difference, and its interval.

It takes two passes. The first measures each model. The second works out how far each row moves each metric, and adds
that up by group. The groups are hashed into a fixed number of units, which bounds the memory.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from funnelrank.evaluation.intervals import Z_95, standard_error, student
from funnelrank.evaluation.measure import SLICE_MEMORY_DIVISOR, Labels, Measure, read_labels
from funnelrank.evaluation.metrics import by_task
from funnelrank.evaluation.slices import Slices
from funnelrank.features.batch import Batch
from funnelrank.features.hashing import splitmix64
from funnelrank.job.graph import Output, TaskGraph
from funnelrank.job.score import SCORE

_UNITS = 1024
_SHOWN = ("auc", "gauc", "ndcg@10", "mrr", "logloss", "mae", "rmse", "calibration")


class Paired(NamedTuple):
    """Labelled rows, and both models' predictions by column."""

    batch: Batch
    old: dict[str, np.ndarray]
    new: dict[str, np.ndarray]


class _Column:
    """One model's column of predictions, against one label."""

    def __init__(self, measure: Measure) -> None:
        self.measure = measure
        self._influences: dict[str, np.ndarray] = {}
        self._rows_in_unit = np.zeros(_UNITS, np.int64)

    def add_influence(self, predictions: np.ndarray, labels: Labels, units: np.ndarray) -> None:
        self._rows_in_unit += np.bincount(units, minlength=_UNITS)
        for key, each in self.measure.influences(predictions, labels).items():
            self._influences[key] = self._influences.get(key, 0) + np.bincount(units, each, _UNITS)

    @cached_property
    def _result(self) -> dict[str, Any]:
        return self.measure.result()

    def since(self, old: "_Column") -> dict[str, Any]:
        facts = {key: self._result[key] for key in ("rows", "mean_label") if key in self._result}
        return facts | {key: self._change(old, key) for key in _SHOWN if key in self._result}

    def _change(self, old: "_Column", key: str) -> dict[str, Any]:
        before, after = old._result[key], self._result[key]
        change = {"old": before, "new": after, "difference": None, "interval": None}
        if before is None or after is None:
            return change
        change["difference"] = difference = after - before
        found = standard_error((self._influences[key] - old._influences[key])[self._rows_in_unit > 0])
        if not found or self.measure.has_few_lists(key):
            return change
        error, freedom = found
        reach = error * student(freedom, Z_95)
        interval = [difference - reach, difference + reach]
        return change | {"interval": interval, "standard_error": error, "degrees_of_freedom": freedom}


class Comparison:
    def __init__(
        self,
        graph: TaskGraph,
        outputs: Sequence[Output],
        read: Callable[[], Iterator[tuple[Any, ...]]],
        models: int = 2,
        slices: Slices | None = None,
    ) -> None:
        """`read` gives the same rows each time that it is called: a batch, and then each model's predictions."""
        self._graph, self._slices = graph, slices

        def columns(output: Output, memory_divisor: int) -> list[_Column]:
            kind = graph.tasks[output.task].kind
            return [_Column(Measure(kind, memory_divisor, order_only=output.column == SCORE)) for _ in range(models)]

        memory_divisors = [1] + [SLICE_MEMORY_DIVISOR] * (slices.parts if slices else 0)
        self._parts = [{each: columns(each, memory_divisor) for each in outputs} for memory_divisor in memory_divisors]
        self._rows = [0] * len(memory_divisors)
        for batch, *predicted in read():
            for at, rows in self._split(batch):
                self._rows[at] += len(rows)
            for column, predictions, labels in self._visit(batch, predicted):
                column.measure.add(predictions, labels)
        first = 0
        for batch, *predicted in read():
            for column, predictions, labels in self._visit(batch, predicted):
                column.add_influence(predictions, labels, _units(labels, first))
            first += len(batch)

    def result(self, old: int = 0, new: int = 1) -> dict[str, Any]:
        whole, *rest = (
            {"rows": rows} | by_task({output: each[new].since(each[old]) for output, each in part.items()})
            for rows, part in zip(self._rows, self._parts, strict=True)
        )
        return whole | (self._slices.result(rest) if self._slices else {})

    def _split(self, batch: Batch) -> Iterator[tuple[int, np.ndarray]]:
        yield 0, np.arange(len(batch))
        yield from ((at + 1, rows) for at, rows in (self._slices.split(batch) if self._slices else ()))

    def _visit(self, batch: Batch, predicted: list[Any]) -> Iterator[tuple[_Column, np.ndarray, Labels]]:
        for at, rows in self._split(batch):
            for output, columns in self._parts[at].items():
                labels = read_labels(batch, self._graph.index(output.task), output.joint, rows)
                for column, of_model in zip(columns, predicted, strict=True):
                    yield column, of_model[output.column], labels


def _units(labels: Labels, first: int) -> np.ndarray:
    """Each row's unit, from its group, or else its request, or else its number.

    `first` is the batch's first row number.
    """
    keys = splitmix64((first + labels.rows).astype(np.uint64))
    for within, known in (labels.lists[name] for name in ("request", "group") if name in labels.lists):
        keys = np.where(known, within, keys)
    return (keys % _UNITS).astype(np.int64)
