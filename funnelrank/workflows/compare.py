"""`compare`."""

import logging
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from funnelrank.errors import UserError, listing
from funnelrank.evaluation.comparison import Comparison, Paired
from funnelrank.evaluation.gate import Gate, reasons
from funnelrank.evaluation.metrics import scored_outputs
from funnelrank.evaluation.slices import Slices
from funnelrank.features.encoder import Encoder
from funnelrank.features.encoding import NO_FEATURES
from funnelrank.job.graph import Output, TaskGraph
from funnelrank.job.score import SCORE
from funnelrank.parquet.manifest import Manifest
from funnelrank.parquet.reader import Reader
from funnelrank.stream.rows import Rows
from funnelrank.workflows.arguments import taking_frames
from funnelrank.workflows.contenders import Contender, contender
from funnelrank.workflows.held_out import DataLike, PathLike, scan_data, with_logged_columns

log = logging.getLogger(__name__)


@taking_frames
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

    - `passed`: whether `new` passes the gate. `reasons` lists each reason to reject it. If a task has too few rows for
      a verdict, `passed` is false even with no reason.
    - `tasks`: for each task, its `verdict` and a comparison for each metric. The task's verdict is `"worse"` if any
      deciding metric is worse, else `"better"` if any is better, else `"same"`. It is `None` with too few rows.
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
    before, after = contender(old, "OLD", manifest), contender(new, "NEW", manifest)
    common = _common_outputs(before, after)
    outputs = common + scored_outputs(common if after.fusion else [])
    slices = None if by is None else Slices.find(manifest, by)
    named = Encoder(NO_FEATURES, after.graph, after.weight, after.group or before.group)
    named = replace(named, request=after.request or before.request, keep=[slices.field] if slices else ())
    encoder = with_logged_columns(named, named, manifest, "DATA")
    with tempfile.TemporaryDirectory() as scratch:
        predicted = [
            _predictions(model, data, outputs, f"{scratch}/{at}.parquet") for at, model in enumerate((before, after))
        ]
        compared = Comparison(after.graph, outputs, partial(_paired, encoder, manifest, predicted), slices=slices)
    gate = Gate(after.graph, before.lineage.rows or after.lineage.rows, before.goals | after.goals, margin)
    result = gate.judge(compared.result())
    allowed = {allow_drop} if isinstance(allow_drop, str) else set(allow_drop)
    found = [*reasons(result, bool(before.fusion)), *_dropped(before, after, common, allowed)]
    passed = not found and all(task["verdict"] for task in result["tasks"].values())
    return {"passed": passed, "reasons": found, "margin": margin, "group": encoder.group or encoder.request} | result


def _dropped(old: Contender, new: Contender, common: list[Output], allowed: set[str]) -> Iterator[str]:
    fix = "If that is intended, pass --allow-drop"
    if old.fusion and not new.fusion and SCORE not in allowed:
        yield f"OLD serves a score, and NEW has none. Run `funnelrank fuse` on NEW. {fix} {SCORE}."
    for each in old.graph.outputs:
        if each not in common and not {each.column, each.task} & allowed:
            loss = "NEW's column of that name predicts another label" if each in new.graph.outputs else "NEW does not"
            yield f"OLD serves {each.column}, and {loss}. {fix} {each.column}."


def _common_outputs(old: Contender, new: Contender) -> list[Output]:
    """The outputs of tasks with the same name and definition in both, so no model is judged on a foreign label."""
    before, after = (dict.fromkeys(each.task for each in model.graph.outputs) for model in (old, new))
    common = [name for name in after if name in before and _meaning(old.graph, name) == _meaning(new.graph, name)]
    if not common:
        raise UserError(
            f"OLD and NEW have no task in common: {old.place} predicts {listing(before)}, and {new.place} predicts "
            f"{listing(after)}. A task needs the same name, label, kind, `where` and parents in both."
        )
    for name in after.keys() - before.keys():
        log.warning('task "%s" is not compared: only NEW has it.', name)
    return [each for each in new.graph.outputs if each.task in common]


def _meaning(graph: TaskGraph, name: str) -> list[object]:
    return [(task.label, task.kind, task.where) for task in map(graph.tasks.__getitem__, graph.chains[name])]


def _predictions(model: Contender, data: DataLike, outputs: list[Output], file: str) -> Reader:
    """Predictions are kept on disk, since the rows are read twice and the models need not fit in memory together."""

    def finite(rows: pa.RecordBatch) -> pa.RecordBatch:
        for name in rows.schema.names:
            if not np.isfinite(rows[name].to_numpy(zero_copy_only=False)).all():
                raise UserError(f"{model.place}: predicts a value of {name} that is not finite. Train the model again.")
        return rows

    model.predict(data, file)
    return Reader(scan_data(file), {each.column for each in outputs if model.fusion or each.column != SCORE}, finite)


def _paired(encoder: Encoder, manifest: Manifest, predicted: list[Reader]) -> Iterator[Paired]:
    if any(each.manifest.rows != manifest.rows for each in predicted):
        raise UserError("DATA: the files changed while they were being read. Run again when they are complete.")
    streams = [Rows(each.read(each.manifest.pieces())) for each in predicted]
    for chunk in encoder.reader(manifest).read(manifest.pieces()):
        tables = (pa.concat_batches(stream.take(len(chunk))) for stream in streams)
        old, new = ({name: table[name].to_numpy() for name in table.schema.names} for table in tables)
        yield Paired(chunk, {SCORE: np.zeros(len(chunk))} | old, new)  # a first score must at least beat a constant
