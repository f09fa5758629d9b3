"""`compare`."""

import logging
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from funnelrank.errors import UserError, listing
from funnelrank.evaluation.comparison import Paired, compare_rows
from funnelrank.evaluation.slices import Slices
from funnelrank.features.encoding import NO_FEATURES, Encoder
from funnelrank.job.graph import Output, TaskGraph
from funnelrank.parquet.manifest import Manifest
from funnelrank.parquet.reader import Reader
from funnelrank.stream.rows import Rows
from funnelrank.workflows.contenders import Contender, contender
from funnelrank.workflows.held_out import DataLike, PathLike, if_present, scan_data

log = logging.getLogger(__name__)


def compare(
    old: PathLike, new: PathLike, data: DataLike, *, by: str | None = None, margin: float = 0.001
) -> dict[str, Any]:
    """Measures two models on the same rows. Each is a run, a bundle, or a job file, which stands for its baseline.

    Returns `{"passed", "rows", "seesaw", "tasks": {task: {"verdict", metric: {"old", "new", "difference",
    "interval", "verdict"}}}}`. A difference counts once it is beyond its 95% interval, and beyond `margin`,
    a share of the old value. `by` names a column, and adds `"slices"`: the same for each of its values.
    """
    if not 0 <= margin < 1:
        raise UserError(f"--margin: is {margin}, but must be a share from 0 up to 1, such as 0.001 for 0.1%.")
    manifest = scan_data(data)
    before, after = contender(old, "OLD", manifest), contender(new, "NEW", manifest)
    outputs = _common_outputs(before, after)
    slices = None if by is None else Slices.find(manifest, by)
    weight = if_present(after.weight, manifest, "DATA", "(data.weight), so each of its rows counts once")
    group = if_present(
        after.group or before.group, manifest, "DATA", "(data.group), so the intervals take its rows as independent"
    )
    encoder = Encoder(NO_FEATURES, after.graph, weight, group, keep=[slices.field] if slices else ())
    encoder.check(manifest)
    with tempfile.TemporaryDirectory() as scratch:
        predicted = [
            _predictions(model, data, outputs, f"{scratch}/{at}.parquet") for at, model in enumerate((before, after))
        ]
        result = compare_rows(after.graph, outputs, partial(_paired, encoder, manifest, predicted), margin, slices)
    passed = all(task["verdict"] in ("same", "better") for task in result["tasks"].values())
    return {"passed": passed, "margin": margin, "group": group} | result


def _common_outputs(old: Contender, new: Contender) -> list[Output]:
    """A name is not enough: a model must not be judged on a label that it was never meant to predict."""
    before, after = (dict.fromkeys(each.task for each in model.graph.outputs) for model in (old, new))
    common = [name for name in after if name in before and _meaning(old.graph, name) == _meaning(new.graph, name)]
    if not common:
        raise UserError(
            f"OLD and NEW have no task in common: {old.place} predicts {listing(before)}, and {new.place} predicts "
            f"{listing(after)}. A task needs the same name, label, kind, `where` and parents in both."
        )
    for name in before | after:
        if name not in common:
            side = "NEW" if name not in before else "OLD" if name not in after else None
            log.warning('task "%s" is not compared: %s.', name, f"only {side} has it" if side else "its label differs")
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
    return Reader(scan_data(file), [each.column for each in outputs], finite)


def _paired(encoder: Encoder, manifest: Manifest, predicted: list[Reader]) -> Iterator[Paired]:
    if any(each.manifest.rows != manifest.rows for each in predicted):
        raise UserError("DATA: changed while it was being read. Use data that is complete.")
    streams = [Rows(each.read(each.manifest.pieces())) for each in predicted]
    for chunk in encoder.reader(manifest).read(manifest.pieces()):
        tables = (pa.concat_batches(stream.take(len(chunk))) for stream in streams)
        old, new = ({name: table[name].to_numpy() for name in table.schema.names} for table in tables)
        yield Paired(chunk, old, new)
