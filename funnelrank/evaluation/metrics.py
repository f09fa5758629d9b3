"""Every task's metrics, each on the rows that the task graph says."""

from typing import Any

import numpy as np

from funnelrank.evaluation.measure import SLICE_THRIFT, Measure, read_labels
from funnelrank.evaluation.slices import Slices
from funnelrank.features.batch import Batch
from funnelrank.job.graph import TaskGraph


class Metrics:
    def __init__(self, graph: TaskGraph, slices: Slices | None = None, thrift: int = 1) -> None:
        self._rows = 0
        self._orphans = np.zeros(len(graph.names), np.int64)
        self._own = {name: Measure(task.kind, thrift) for name, task in graph.tasks.items()}
        self._joint = {name: Measure(task.kind, thrift) for name, task in graph.tasks.items() if task.given}
        self._slices = slices
        self._parts = [Metrics(graph, thrift=SLICE_THRIFT) for _ in (slices.values if slices else ())]

    def add(self, batch: Batch, own: np.ndarray, joint: np.ndarray) -> None:
        """`own` and `joint` are the predictions, [rows, tasks], with no padding."""
        self._add(batch, own, joint, np.arange(len(batch)))
        for at, rows in self._slices.split(batch) if self._slices else ():
            self._parts[at]._add(batch, own, joint, rows)

    def _add(self, batch: Batch, own: np.ndarray, joint: np.ndarray, rows: np.ndarray) -> None:
        self._rows += len(rows)
        self._orphans += batch.orphan[rows].sum(axis=0).astype(np.int64)
        for at, (name, measure) in enumerate(self._own.items()):
            measure.add(own[:, at], read_labels(batch, at, False, rows))
            if name in self._joint:
                self._joint[name].add(joint[:, at], read_labels(batch, at, True, rows))

    def merge(self, other: "Metrics") -> None:
        self._rows += other._rows
        self._orphans += other._orphans
        for ours, theirs in ((self._own, other._own), (self._joint, other._joint)):
            for name, measure in ours.items():
                measure.merge(theirs[name])
        for part, other_part in zip(self._parts, other._parts, strict=True):
            part.merge(other_part)

    def result(self) -> dict[str, Any]:
        tasks = {name: measure.result() for name, measure in self._own.items()}
        for name, orphans in zip(tasks, self._orphans.tolist(), strict=True):
            if name in self._joint:
                tasks[name] |= {f"joint_{key}": value for key, value in self._joint[name].result().items()}
                tasks[name]["orphans"] = orphans
        by_slice = self._slices.result([part.result() for part in self._parts]) if self._slices else {}
        return {"rows": self._rows, "tasks": tasks} | by_slice

    def curves(self) -> dict[str, dict[str, list[list[float]]]]:
        """For each task, on the rows where its parent happened."""
        return {name: measure.curves() for name, measure in self._own.items()}


def one_class_warnings(result: dict[str, Any]) -> list[str]:
    return [
        f'task "{name}" has {"one class in its" if metrics["rows"] else "no"} rows, so its AUC is undefined.'
        for name, metrics in result["tasks"].items()
        if "auc" in metrics and metrics["auc"] is None and metrics["mean_label"] in (None, 0, 1)
    ]
