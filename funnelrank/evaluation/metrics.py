"""Every task's metrics, and the score's. The task graph decides which rows each is measured on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from funnelrank.evaluation.measure import SLICE_MEMORY_DIVISOR, Measure, read_labels
from funnelrank.features.batch import Batch
from funnelrank.job.graph import Output, TaskGraph
from funnelrank.job.metrics import DEFAULT_CUTOFF
from funnelrank.job.score import SCORE


class Split(Protocol):
    """Parts of the rows, each of which is measured by itself."""

    @property
    def parts(self) -> int: ...

    def split(self, batch: Batch) -> Iterator[tuple[int, np.ndarray]]:
        """Each part that the batch has: its number, and its rows."""

    def result(self, results: list[dict[str, Any]]) -> dict[str, Any]:
        """The parts' results, as keys to add to those of the whole."""


def scored_outputs(outputs: Sequence[Output]) -> list[Output]:
    """The score, paired with the label of each of these outputs."""
    return [replace(each, column=SCORE) for each in outputs]


def by_task(results: Mapping[Output, Mapping[str, Any]]) -> dict[str, Any]:
    """Under `tasks` and `score`, with a task's joint metrics beside its own."""
    found: dict[str, Any] = {"tasks": {}}
    for output, result in results.items():
        task = found.setdefault(SCORE if output.column == SCORE else "tasks", {}).setdefault(output.task, {})
        task.update({"joint_" * output.joint + key: value for key, value in result.items()})
    return found


class Metrics:
    def __init__(
        self,
        graph: TaskGraph,
        splits: Sequence[Split] = (),
        *,
        cutoffs: Sequence[int] = (DEFAULT_CUTOFF,),
        scored: bool = False,
        auxiliary: bool = True,
        memory_divisor: int = 1,
    ) -> None:
        """`scored` measures a fused score too. Without `auxiliary`, only the tasks that are served are measured."""
        self._graph, self._rows = graph, 0
        self._orphans = np.zeros(len(graph.names), np.int64)
        outputs = [
            Output(f"pred_{name}{'_joint' * joint}", name, joint)
            for name, task in graph.tasks.items()
            if auxiliary or not task.auxiliary
            for joint in ((False, True) if task.given else (False,))
        ]
        self._measures = {
            each: Measure(graph.tasks[each.task].kind, memory_divisor, cutoffs, order_only=each.column == SCORE)
            for each in [*outputs, *scored_outputs(graph.outputs if scored else [])]
        }

        def part() -> Metrics:
            return Metrics(
                graph, cutoffs=cutoffs, scored=scored, auxiliary=auxiliary, memory_divisor=SLICE_MEMORY_DIVISOR
            )

        self._splits = [(split, [part() for _ in range(split.parts)]) for split in splits]

    def add(self, batch: Batch, own: np.ndarray, joint: np.ndarray, score: np.ndarray | None = None) -> None:
        """`own` and `joint` are the predictions, [rows, tasks], with no padding."""
        tasks = [each for each in self._measures if each.column != SCORE]
        predicted = {each: (joint if each.joint else own)[:, self._graph.index(each.task)] for each in tasks}
        self._add(batch, predicted | ({} if score is None else self._named({SCORE: score})))

    def add_columns(self, batch: Batch, columns: Mapping[str, np.ndarray]) -> None:
        """Adds output columns, as `predict` writes them. The score may be added in a separate call from the others."""
        self._add(batch, self._named(columns))

    def _named(self, columns: Mapping[str, np.ndarray]) -> dict[Output, np.ndarray]:
        return {each: columns[each.column] for each in self._measures if each.column in columns}

    def _add(self, batch: Batch, predicted: dict[Output, np.ndarray], among: np.ndarray | None = None) -> None:
        rows = np.arange(len(batch)) if among is None else among
        if any(each.column != SCORE for each in predicted):
            self._rows += len(rows)
            self._orphans += batch.orphan[rows].sum(axis=0).astype(np.int64)
        for output, values in predicted.items():
            self._measures[output].add(values, read_labels(batch, self._graph.index(output.task), output.joint, rows))
        for split, parts in self._splits:
            for at, some in split.split(batch):
                parts[at]._add(batch, predicted, some)

    def merge(self, other: "Metrics") -> None:
        self._rows += other._rows
        self._orphans += other._orphans
        for output, measure in self._measures.items():
            measure.merge(other._measures[output])
        for (_, ours), (_, theirs) in zip(self._splits, other._splits, strict=True):
            for part, their_part in zip(ours, theirs, strict=True):
                part.merge(their_part)

    def result(self) -> dict[str, Any]:
        result: dict[str, Any] = {"rows": self._rows}
        result |= by_task({output: each.result() for output, each in self._measures.items()})
        for name, metrics in result["tasks"].items():
            if self._graph.tasks[name].given:
                metrics["orphans"] = int(self._orphans[self._graph.index(name)])
        for split, parts in self._splits:
            result |= split.result([part.result() for part in parts])
        return result

    def curves(self) -> dict[str, dict[str, list[list[float]]]]:
        """For each task, on the rows where its parent happened."""
        own = [each for each in self._measures if not each.joint and each.column != SCORE]
        return {each.task: self._measures[each].curves() for each in own}


def one_class_warnings(result: dict[str, Any]) -> list[str]:
    return [
        f'task "{name}" has {"only one class in its" if metrics["rows"] else "no"} rows, so its AUC is undefined.'
        for name, metrics in result["tasks"].items()
        if "auc" in metrics and metrics["auc"] is None and metrics["mean_label"] in (None, 0, 1)
    ]
