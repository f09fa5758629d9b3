"""From label columns to what each task learns from and is measured on."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from funnelrank.features.batch import Batch
from funnelrank.job.graph import TaskGraph
from funnelrank.job.labels import Label
from funnelrank.job.tasks import Task
from funnelrank.parquet.columns import BadColumn, KeyKind, as_keys, as_numbers, is_null, key_kind, plain

_LARGEST_AMOUNT = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Targets:
    """One task's labels. NaN marks a row that does not count."""

    own: np.ndarray
    """On the rows where the parent happened."""
    joint: np.ndarray
    """On all rows: zero wherever an ancestor is known not to have happened."""
    orphan: np.ndarray
    """1 for an event whose parent did not happen, and 0 elsewhere."""


def labels_of(graph: TaskGraph) -> dict[str, Label]:
    """Each label and condition, under its key in the job."""
    return {
        f"tasks.{name}.{key}": label
        for name, task in graph.tasks.items()
        for key, label in (("label", task.label), ("where", task.where))
        if label
    }


def read_targets(graph: TaskGraph, rows: pa.RecordBatch) -> dict[str, Targets]:
    labels = {name: observed(name, task, rows) for name, task in graph.tasks.items()}
    inside = {name: _condition(name, task.where, rows) for name, task in graph.tasks.items() if task.where}
    for name in reversed(graph.parents_first):  # so that an implied parent can imply its own
        if name in inside:
            labels[name] = np.where(inside[name], labels[name], np.nan)
        if (task := graph.tasks[name]).given and task.orphans == "imply":
            labels[task.given] = np.where(labels[name] > 0, 1.0, labels[task.given])
    targets = {}
    for name, task in graph.tasks.items():
        reached, cut_off, unknown = position_in_funnel(graph, name, labels)
        orphan = cut_off & (labels[name] > 0)
        if task.orphans == "error" and orphan.any():
            raise BadColumn(
                f'label "{task.label.column}" holds an event of task "{name}" where "{task.given}" did not happen. '
                f"Fix the log, or set tasks.{name}.orphans to ignore or imply."
            )
        own = np.where(reached, labels[name], np.nan).astype(np.float32)
        joint = np.where(cut_off & ~unknown & inside.get(name, True), np.float32(0), own)
        targets[name] = Targets(own, joint, orphan.astype(np.float32))
    return targets


def task_weights(graph: TaskGraph, batch: Batch) -> np.ndarray:
    """[tasks]: the weight of the rows that count for each task. Its loss is a mean over those."""
    weights = np.empty(len(graph.tasks))
    for at, task in enumerate(graph.tasks.values()):
        labels = (batch.joint if task.learns_from_product else batch.own)[:, at]
        weights[at] = (batch.weight * ~np.isnan(labels)).sum(dtype=np.float64)
    return weights


def position_in_funnel(
    graph: TaskGraph, name: str, labels: dict[str, np.ndarray]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows where all ancestors happened; where one did not; and where a label of the chain is not known yet."""
    reached, cut_off, unknown = np.ones(len(labels[name]), bool), *np.zeros((2, len(labels[name])), bool)
    for step in graph.chains[name]:
        if step != name:
            reached &= labels[step] == 1
            cut_off |= labels[step] == 0
        if graph.tasks[step].nulls == "skip":
            unknown |= np.isnan(labels[step])
    return reached, cut_off, unknown


def observed(name: str, task: Task, rows: pa.RecordBatch) -> np.ndarray:
    """One task's label as it was logged, whatever its parent did."""
    values, column = _evaluate(task.label, rows), task.label.column
    if task.kind == "binary":
        fits, need = (values == 0) | (values == 1), "binary"
        cure = ""
    elif task.kind == "rate":
        fits, need = (values >= 0) & (values <= 1), "a rate, from 0 to 1"
        cure = "Add clip: [0, 1] to the label."
    else:
        fits, need = (values >= 0) & (values <= _LARGEST_AMOUNT), "an amount, finite and not negative"
        cure = "Add clip: [0, HIGHEST] to the label, or write null where it is unknown."
    if not fits.all() and (bad := ~fits & ~np.isnan(values)).any():
        cure = cure or _binary_cure(column, np.nanmin(values), np.nanmax(values))
        raise BadColumn(f'label "{column}" holds {values[bad][0]:g}, but task "{name}" is {need}. {cure}')
    return values


def _binary_cure(column: str, low: float, high: float) -> str:
    """Suggests a label setting that separates the values that were found."""
    if low >= 0 and high <= 1:
        return f"Use kind: rate, or label: {{column: {column}, at_least: 0.5}}."
    if high - low <= 1 or (low, high) == (-1, 1):
        return f"If {high:g} marks the event, use label: {{column: {column}, equals: {high:g}}}."
    least = 1 if low <= 0 < high else np.floor((low + high) / 2) + 1
    return (
        f"Its values go from {low:g} to {high:g}. Choose the values that mark the event, as in label: "
        f"{{column: {column}, at_least: {least:g}}}, or use another kind of task."
    )


def _condition(name: str, where: Label, rows: pa.RecordBatch) -> np.ndarray:
    values = _evaluate(where, rows)
    if (bad := (values != 0) & (values != 1) & ~np.isnan(values)).any():
        raise BadColumn(
            f'column "{where.column}" holds {values[bad][0]:g}, but tasks.{name}.where must be true or false. '
            "Add equals, one_of or at_least."
        )
    return np.asarray(values == 1)


def _evaluate(label: Label, rows: pa.RecordBatch) -> np.ndarray:
    values = _of_column(label, column := plain(rows[label.column]), rows)
    if label.missing is None:
        return values
    return np.where(column.is_null(nan_is_null=True).to_numpy(zero_copy_only=False), label.missing, values)


def _of_column(label: Label, column: pa.Array, rows: pa.RecordBatch) -> np.ndarray:
    if label.choices:
        return _is_among(label, column)
    if column.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        raise BadColumn(
            f'column "{label.column}" holds text. Name the text that marks the event, as in '
            f"{{column: {label.column}, equals: TEXT}}."
        )
    values = as_numbers(label.column, column)
    if label.over:
        divisor = as_numbers(label.over, rows[label.over])
        with np.errstate(all="ignore"):
            values = np.where(divisor == 0, np.nan, values / divisor)
    if label.at_least is not None:
        return np.where(np.isnan(values), np.nan, values >= _as_stored(label.at_least, label, column))
    return np.clip(values, label.clip[0], label.clip[1]) if label.clip else values


def _as_stored(number: float, label: Label, column: pa.Array) -> float:
    """0.7 in a float32 column is not the job file's 0.7, so the job's is rounded as the column's was."""
    if pa.types.is_floating(column.type) and not label.over:
        return float(np.array(number, np.dtype(f"float{column.type.bit_width}")))
    return number


def _is_among(label: Label, column: pa.Array) -> np.ndarray:
    name, choices = label.column, label.choices
    wanted: KeyKind = "text" if isinstance(choices[0], str) else "integers"
    if key_kind(name, column.type) not in (None, wanted):
        cure = "Remove the quotes" if wanted == "text" else "Put the value in quotes"
        raise BadColumn(f'column "{name}" holds {column.type}, which never equals {choices[0]!r}. {cure} in the job.')
    if wanted == "text":
        keys, among = as_keys(name, column, wanted), pa.array(choices, pa.large_binary())
    elif any(
        type(each) is int and 2**53 <= abs(each) < 2**64 for each in choices
    ):  # floats would lose an id's low bits
        bits = np.array([int(each) % 2**64 for each in choices if type(each) is int], np.uint64)
        keys, among = as_keys(name, column, wanted), pa.array(bits.view(np.int64))
    else:
        values = as_numbers(name, column)
        found = np.isin(values, [_as_stored(float(each), label, column) for each in choices])
        return np.where(np.isnan(values), np.nan, found)
    found = pc.is_in(keys, among).to_numpy(zero_copy_only=False)
    return np.where(is_null(keys), np.nan, found)
