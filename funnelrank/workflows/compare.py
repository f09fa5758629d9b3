"""`compare`: measures two models on the same rows, and judges the new one."""

import logging
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from funnelrank.errors import UserError, listing
from funnelrank.evaluation.comparison import Comparison, Paired
from funnelrank.evaluation.gate import ReleaseGate, reasons
from funnelrank.evaluation.metrics import scored_outputs
from funnelrank.evaluation.slices import Slices
from funnelrank.features.encoder import Encoder
from funnelrank.features.encoding import NO_FEATURES
from funnelrank.job.graph import Output, TaskGraph
from funnelrank.job.score import SCORE
from funnelrank.parquet.manifest import Manifest
from funnelrank.parquet.reader import Reader
from funnelrank.stream.rows import Rows
from funnelrank.workflows.arguments import DataLike, PathLike, accepts_frames, as_names
from funnelrank.workflows.contenders import Contender, contender
from funnelrank.workflows.data import scan_data
from funnelrank.workflows.logged_columns import with_logged_columns

log = logging.getLogger(__name__)


@accepts_frames
def compare(
    old: PathLike,
    new: PathLike,
    data: DataLike,
    *,
    by: str | None = None,
    margin: float | None = None,
    allow_drop: Iterable[str] = (),
) -> dict[str, Any]:
    """Compares two models on rows that neither was trained or fused on.

    `old` and `new` are each a run, a bundle, or a job file for its XGBoost baseline. A difference counts only if it
    exceeds the noise of the test rows and of retraining. `margin` replaces the estimate of the second with a share of
    the old value, but never narrows the margin for calibration. `allow_drop` names output columns or tasks that `new`
    may lack. `by` names a column to slice the results by.

    Returns a dict with these keys:

    - `passed`: whether `new` passes the gate. `reasons` lists each reason to reject it. If a task has too few rows or
      events for a verdict, `passed` is false even with no reason.
    - `tasks`: for each task, its `verdict` and a comparison for each metric. The task's verdict is `"worse"` if any
      deciding metric is worse, else `"better"` if any is better, else `"same"`. It is `None` with too few rows, or
      with fewer than ten `events`: rows of the rarer class, or rows whose rate or amount is not zero.
    - `score`: the same for the ranking score, if `new` has one.
    - `seesaw`: whether one task is better while another is worse.
    - `rows`, `group`, `margin`: the number of rows, the column that they were resampled by, and the `margin` argument.
    - `by`, `slices`, only with `by`: the results for each `value` of that column. Slices never affect `passed`.

    Each metric's comparison has these keys:

    - `old`, `new`, `difference`: the two values, and new minus old.
    - `interval`: the 95% interval of the difference, from its `standard_error` and `degrees_of_freedom`. It is `None`
      with fewer than ten groups, or ten rows if there are no groups. A metric within lists needs ten lists that hold
      different labels.
    - `margin`: how large a change must be to count.
    - `verdict`: `"better"`, `"worse"` or `"same"`.
    - `decides`: whether the gate uses this metric.
    """
    if margin is not None and not 0 <= margin < 1:
        raise UserError(f"--margin: is {margin}, but must be a share from 0 up to 1, such as 0.001 for 0.1%.")
    manifest = scan_data(data)
    old_model = contender(old, "OLD", manifest)
    new_model = contender(new, "NEW", manifest)
    common = _common_outputs(old_model, new_model)
    outputs = common + scored_outputs(common if new_model.fusion else [])
    slices = None if by is None else Slices.find(manifest, by)
    encoder = _label_encoder(old_model, new_model, manifest, slices)
    with tempfile.TemporaryDirectory() as scratch:
        readers = [
            _stored_predictions(old_model, data, outputs, f"{scratch}/0.parquet"),
            _stored_predictions(new_model, data, outputs, f"{scratch}/1.parquet"),
        ]
        read = partial(_paired_batches, encoder, manifest, readers)
        comparison = Comparison(new_model.graph, outputs, read, slices=slices)
    trained_rows = old_model.lineage.rows or new_model.lineage.rows
    gate = ReleaseGate(new_model.graph, trained_rows, old_model.goals | new_model.goals, margin)
    result = gate.judge(comparison.result())
    allowed = set(as_names(allow_drop))
    objections = [*reasons(result, bool(old_model.fusion)), *_dropped_outputs(old_model, new_model, common, allowed)]
    passed = not objections and all(task["verdict"] for task in result["tasks"].values())
    group = encoder.group or encoder.request
    return {"passed": passed, "reasons": objections, "margin": margin, "group": group} | result


def _label_encoder(old: Contender, new: Contender, manifest: Manifest, slices: Slices | None) -> Encoder:
    """Returns an encoder of all that the metrics need besides the predictions. It reads no feature."""
    encoder = Encoder(
        NO_FEATURES,
        new.graph,
        weight=new.weight,
        group=new.group or old.group,
        request=new.request or old.request,
        keep=[slices.field] if slices else (),
    )
    return with_logged_columns(encoder, encoder, manifest, "DATA")


def _dropped_outputs(old: Contender, new: Contender, common: list[Output], allowed: set[str]) -> Iterator[str]:
    """Yields a reason to reject the new model for each column that it no longer serves, unless that is allowed."""
    fix = "If that is intended, pass --allow-drop"
    if old.fusion and not new.fusion and SCORE not in allowed:
        yield f"OLD serves a score, and NEW has none. Run `funnelrank fuse` on NEW. {fix} {SCORE}."
    for output in old.graph.outputs:
        if output in common or output.column in allowed or output.task in allowed:
            continue
        problem = "NEW's column of that name predicts another label" if output in new.graph.outputs else "NEW does not"
        yield f"OLD serves {output.column}, and {problem}. {fix} {output.column}."


def _common_outputs(old: Contender, new: Contender) -> list[Output]:
    """Returns the outputs of tasks with one name and definition in both, so no model is judged on a foreign label."""
    old_tasks = dict.fromkeys(output.task for output in old.graph.outputs)
    new_tasks = dict.fromkeys(output.task for output in new.graph.outputs)
    common = [
        name for name in new_tasks if name in old_tasks and _definition(old.graph, name) == _definition(new.graph, name)
    ]
    if not common:
        raise UserError(
            f"OLD and NEW have no task in common: {old.place} predicts {listing(old_tasks)}, and {new.place} predicts "
            f"{listing(new_tasks)}. A task needs the same name, label, kind, `where` and parents in both."
        )
    for name in new_tasks.keys() - old_tasks.keys():
        log.warning('task "%s" is not compared: only NEW has it.', name)
    return [output for output in new.graph.outputs if output.task in common]


def _definition(graph: TaskGraph, name: str) -> list[object]:
    """Returns what a task predicts: the label, the kind and the filter of each step of its chain."""
    steps = [graph.tasks[step] for step in graph.chains[name]]
    return [(task.label, task.kind, task.where) for task in steps]


def _stored_predictions(model: Contender, data: DataLike, outputs: list[Output], file: str) -> Reader:
    """Writes the model's predictions to the file, and returns a reader of them.

    They are kept on disk, since the rows are read twice and the models need not fit in memory together.
    """

    def require_finite(rows: pa.RecordBatch) -> pa.RecordBatch:
        for name in rows.schema.names:
            if not np.isfinite(rows[name].to_numpy(zero_copy_only=False)).all():
                raise UserError(f"{model.place}: predicts a value of {name} that is not finite. Train the model again.")
        return rows

    model.predict(data, file)
    columns = {output.column for output in outputs if model.fusion or output.column != SCORE}
    return Reader(scan_data(file), columns, require_finite)


def _paired_batches(encoder: Encoder, manifest: Manifest, readers: list[Reader]) -> Iterator[Paired]:
    """Yields each batch of labels, with the old and the new model's predictions for the same rows."""
    if any(reader.manifest.rows != manifest.rows for reader in readers):
        raise UserError("DATA: the files changed while they were being read. Run again when they are complete.")
    old_stream, new_stream = [Rows(reader.read(reader.manifest.pieces())) for reader in readers]
    for batch in encoder.reader(manifest).read(manifest.pieces()):
        old = _take_columns(old_stream, len(batch))
        new = _take_columns(new_stream, len(batch))
        constant_score = {SCORE: np.zeros(len(batch))}  # a first score must at least beat a constant
        yield Paired(batch, constant_score | old, new)


def _take_columns(stream: Rows[pa.RecordBatch], count: int) -> dict[str, np.ndarray]:
    rows = pa.concat_batches(stream.take(count))
    return {name: rows[name].to_numpy() for name in rows.schema.names}
