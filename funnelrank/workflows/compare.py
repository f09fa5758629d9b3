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
from funnelrank.features.encoding import NO_FEATURES, Encoder
from funnelrank.job.graph import Output, TaskGraph
from funnelrank.job.score import SCORE
from funnelrank.parquet.manifest import Manifest
from funnelrank.parquet.reader import Reader
from funnelrank.stream.rows import Rows
from funnelrank.workflows.contenders import Contender, contender
from funnelrank.workflows.held_out import DataLike, PathLike, scan_data, with_logged_columns

log = logging.getLogger(__name__)


def compare(
    old: PathLike,
    new: PathLike,
    data: DataLike,
    *,
    by: str | None = None,
    margin: float | None = None,
    allow_drop: Iterable[str] = (),
) -> dict[str, Any]:
    """Measures two models on rows that neither has used. Each is a run, a bundle, or a job file for its baseline.

    Returns `{"passed", "reasons", "rows", "seesaw", "tasks": {task: {"verdict", metric: {"old", "new", "difference",
    "interval", "margin", "verdict", "decides"}}}}`, and the like under `"score"` if `new` has one. A difference counts
    once it is beyond the noise of the rows and of retraining. `margin`, a share of the old value, replaces the latter.
    `allow_drop` names columns, or tasks, that `new` may lack. `by` names a column, and adds `"slices"`: the same for
    each of its values.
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
    cure = "If that is meant, say --allow-drop"
    if old.fusion and not new.fusion and SCORE not in allowed:
        yield f"OLD serves a score, and NEW has none. Run `funnelrank fuse` on it. {cure} {SCORE}."
    for each in old.graph.outputs:
        if each not in common and not {each.column, each.task} & allowed:
            loss = "NEW's is for another label" if each in new.graph.outputs else "NEW does not"
            yield f"OLD serves {each.column}, and {loss}. {cure} {each.column}."


def _common_outputs(old: Contender, new: Contender) -> list[Output]:
    """A name is not enough: a model must not be judged on a label that it was never meant to predict."""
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
    """They wait on disk, since the rows are read twice and the models need not fit in memory together."""

    def finite(rows: pa.RecordBatch) -> pa.RecordBatch:
        for name in rows.schema.names:
            if not np.isfinite(rows[name].to_numpy(zero_copy_only=False)).all():
                raise UserError(f"{model.place}: gives a {name} that is not finite. Train it again.")
        return rows

    model.predict(data, file)
    return Reader(scan_data(file), {each.column for each in outputs if model.fusion or each.column != SCORE}, finite)


def _paired(encoder: Encoder, manifest: Manifest, predicted: list[Reader]) -> Iterator[Paired]:
    if any(each.manifest.rows != manifest.rows for each in predicted):
        raise UserError("DATA: changed while it was being read. Use data that is complete.")
    streams = [Rows(each.read(each.manifest.pieces())) for each in predicted]
    for chunk in encoder.reader(manifest).read(manifest.pieces()):
        tables = (pa.concat_batches(stream.take(len(chunk))) for stream in streams)
        old, new = ({name: table[name].to_numpy() for name in table.schema.names} for table in tables)
        yield Paired(chunk, {SCORE: np.zeros(len(chunk))} | old, new)  # a first score must at least beat a constant
