"""From label columns to what each task learns from and is measured on."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from funnelrank.features.batch import Batch
from funnelrank.job.graph import TaskGraph
from funnelrank.job.labels import Label
from funnelrank.job.tasks import Task
from funnelrank.parquet.columns import BadColumn, KeyKind, as_keys, as_numbers, decoded, is_null, key_kind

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
    """Returns each label and condition, under its key in the job."""
    labels = {}
    for name, task in graph.tasks.items():
        labels[f"tasks.{name}.label"] = task.label
        if task.where:
            labels[f"tasks.{name}.where"] = task.where
    return labels


def read_targets(graph: TaskGraph, rows: pa.RecordBatch, skipped: Collection[str] = ()) -> dict[str, Targets]:
    """Returns each task's targets: its logged label, once `where`, `given`, `orphans` and `nulls` are applied.

    No row counts for a `skipped` task.
    """
    unneeded = graph.unneeded(skipped)
    tasks = {name: graph.tasks[name] for name in graph.parents_first if name not in unneeded}
    labels = {name: logged_label(name, task, rows) for name, task in tasks.items()}
    meets_where = {name: _read_condition(name, task.where, rows) for name, task in tasks.items() if task.where}
    for name, task in reversed(tasks.items()):  # so that an implied parent can imply its own
        if name in meets_where:
            labels[name] = np.where(meets_where[name], labels[name], np.nan)
        if task.given and task.orphans == "imply":
            labels[task.given] = np.where(labels[name] > 0, 1.0, labels[task.given])
    targets = {}
    for name, task in graph.tasks.items():
        if name in skipped:
            no_labels = np.full(len(rows), np.nan, np.float32)
            targets[name] = Targets(no_labels, no_labels, np.zeros(len(rows), np.float32))
            continue
        reached, cut_off, unknown = position_in_funnel(graph, name, labels)
        orphan = cut_off & (labels[name] > 0)
        if task.orphans == "error" and orphan.any():
            raise BadColumn(
                f'label "{task.label.column}" holds an event of task "{name}" where "{task.given}" did not happen. '
                f"Fix the log, or set tasks.{name}.orphans to ignore or imply."
            )
        own = np.where(reached, labels[name], np.nan).astype(np.float32)
        joint = np.where(cut_off & ~unknown & meets_where.get(name, True), np.float32(0), own)
        targets[name] = Targets(own, joint, orphan.astype(np.float32))
    return targets


def task_weights(graph: TaskGraph, batch: Batch) -> np.ndarray:
    """Returns the weight of the rows that count for each task. Its loss is a mean over those."""
    weights = np.empty(len(graph.tasks))
    for task_index, task in enumerate(graph.tasks.values()):
        labels = batch.joint if task.learns_from_product else batch.own
        weights[task_index] = (batch.weight * ~np.isnan(labels[:, task_index])).sum(dtype=np.float64)
    return weights


def position_in_funnel(
    graph: TaskGraph, name: str, labels: dict[str, np.ndarray]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns masks of the rows where all ancestors happened, where one did not, and where a label is not known yet."""
    row_count = len(labels[name])
    reached = np.ones(row_count, bool)
    cut_off = np.zeros(row_count, bool)
    unknown = np.zeros(row_count, bool)
    for link in graph.chains[name]:
        if link != name:
            reached &= labels[link] == 1
            cut_off |= labels[link] == 0
        if graph.tasks[link].nulls == "skip":
            unknown |= np.isnan(labels[link])
    return reached, cut_off, unknown


def logged_label(name: str, task: Task, rows: pa.RecordBatch) -> np.ndarray:
    """Returns a task's label as it was logged, whatever its parent did. Raises `BadColumn` if it is out of range."""
    values = _read_label(task.label, rows)
    if task.kind == "binary":
        in_range = (values == 0) | (values == 1)
    else:
        in_range = (values >= 0) & (values <= (1 if task.kind == "rate" else _LARGEST_AMOUNT))
    if not in_range.all():
        bad_values = values[~in_range & ~np.isnan(values)]
        if len(bad_values):
            raise _out_of_range(name, task, values, bad_values[0])
    return values


def _out_of_range(name: str, task: Task, values: np.ndarray, bad_value: float) -> BadColumn:
    column = task.label.column
    if task.kind == "binary":
        expected = "binary"
        cure = _binary_cure(column, np.nanmin(values), np.nanmax(values))
    elif task.kind == "rate":
        expected = "a rate, from 0 to 1"
        cure = "Add clip: [0, 1] to the label."
    else:
        expected = "an amount, finite and not negative"
        cure = "Add clip: [0, HIGHEST] to the label, or write null where it is unknown."
    return BadColumn(f'label "{column}" holds {bad_value:g}, but task "{name}" is {expected}. {cure}')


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


def _read_condition(name: str, where: Label, rows: pa.RecordBatch) -> np.ndarray:
    """Returns which rows meet a task's `where`. A null does not."""
    values = _read_label(where, rows)
    bad = (values != 0) & (values != 1) & ~np.isnan(values)
    if bad.any():
        raise BadColumn(
            f'column "{where.column}" holds {values[bad][0]:g}, but tasks.{name}.where must be true or false. '
            "Add equals, one_of or at_least."
        )
    return np.asarray(values == 1)


def _read_label(label: Label, rows: pa.RecordBatch) -> np.ndarray:
    """Returns a label's value on each row. A null gives the label's `missing`, or else NaN."""
    column = decoded(rows[label.column])
    values = _transform(label, column, rows)
    if label.missing is None:
        return values
    return np.where(column.is_null(nan_is_null=True).to_numpy(zero_copy_only=False), label.missing, values)


def _transform(label: Label, column: pa.Array, rows: pa.RecordBatch) -> np.ndarray:
    """Applies a label's `equals`, `one_of`, `over`, `at_least` and `clip` to its column."""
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
    """Returns a job's number, rounded as the column's were. 0.7 in a float32 column is not the job file's 0.7."""
    if pa.types.is_floating(column.type) and not label.over:
        return float(np.array(number, np.dtype(f"float{column.type.bit_width}")))
    return number


def _is_among(label: Label, column: pa.Array) -> np.ndarray:
    """Returns 1 where the column holds one of the label's choices, 0 where it holds another value, and NaN for null."""
    name = label.column
    choices = label.choices
    wanted: KeyKind = "text" if isinstance(choices[0], str) else "integers"
    if key_kind(name, column.type) not in (None, wanted):
        cure = "Remove the quotes" if wanted == "text" else "Put the value in quotes"
        raise BadColumn(f'column "{name}" holds {column.type}, which never equals {choices[0]!r}. {cure} in the job.')
    integers = [choice for choice in choices if type(choice) is int]
    if wanted == "text":
        chosen_keys = pa.array(choices, pa.large_binary())
    elif any(2**53 <= abs(integer) < 2**64 for integer in integers):  # floats would lose an id's low bits
        bits = np.array([integer % 2**64 for integer in integers], np.uint64)
        chosen_keys = pa.array(bits.view(np.int64))
    else:
        values = as_numbers(name, column)
        is_chosen = np.isin(values, [_as_stored(float(choice), label, column) for choice in choices])
        return np.where(np.isnan(values), np.nan, is_chosen)
    keys = as_keys(name, column, wanted)
    is_chosen = pc.is_in(keys, chosen_keys).to_numpy(zero_copy_only=False)
    return np.where(is_null(keys), np.nan, is_chosen)
