"""Fills a new run's weights and optimizer state from another run's checkpoint, matching by name."""

import logging
import re
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from funnelrank.checkpoint import loading
from funnelrank.checkpoint.table_rows import TableRows, carry_rows
from funnelrank.distributed.workers import Workers
from funnelrank.embeddings.shards import Shard, whole_shard
from funnelrank.embeddings.tables import EmbeddingTables
from funnelrank.errors import UserError, listing
from funnelrank.features.encoding import Encoding
from funnelrank.features.keymaps import Vocabulary
from funnelrank.models.ranker import Ranker
from funnelrank.planning.plan import WarmStart
from funnelrank.runs.idle_times import IDLE

log = logging.getLogger(__name__)
_Positions = dict[tuple[str, int], int]
"""Along one axis of a matrix, the position of the nth row or column that belongs to each name."""
_Shapes = dict[str, tuple[int, ...]]
_UNREPORTED_PREFIXES = ("dense_optimizer/", "tally/", "running_", "carried_", f"{IDLE}/")


def named_axes(ranker: Ranker) -> dict[str, Any]:
    """Returns what a checkpoint's marker says of the matrices whose rows or columns have names."""
    output_rows = {}
    for path, module in ranker.named_modules():
        for parameter, names in getattr(module, "row_names", {}).items():
            output_rows[f"{path}.{parameter}"] = {name: [row, row + 1] for row, name in enumerate(names)}
    return {"output_rows": output_rows, "input_columns": ranker.input_columns()}


def load_warm_start(
    source: WarmStart, tables: EmbeddingTables, ranker: Ranker, state: list[Shard], workers: Workers
) -> None:
    """Fills `state` from the source's checkpoint.

    A tensor that the checkpoint lacks keeps its initial value. New rows or columns of a stored matrix are zero. A
    feature that was fitted again counts as new.
    """
    folder = source.checkpoint.folder
    stored_shapes, old_layout = workers.on_rank0(
        lambda: (loading.StoredTensors(folder).shapes, source.checkpoint.marker())
    )
    new_layout = named_axes(ranker)
    old_layout = _without_features(old_layout, source.refitted, tables.encoding)
    reset_tables = {feature.table for feature in tables.encoding.looked_up if feature.name in source.refitted}
    kept_tables = source.encoding.tables.keys() - reset_tables
    overwritten = {name for name in kept_tables if not isinstance(source.encoding.tables[name], Vocabulary)}
    tables.initialise(skip=() if source.forget_after else overwritten)
    loaded_in_place: list[Shard] = []
    rearranged: list[tuple[Shard, Shard]] = []  # a buffer for the stored tensor, and the live shard that it goes to
    table_rows: list[TableRows] = []
    for shard in state:
        kind, _, path = shard.name.partition("/")
        stored_shape = stored_shapes.get(shard.name)
        if stored_shape is None or kind in ("tally", "counts", "carried_counts"):
            continue
        if kind in ("table", "table_optimizer", IDLE):
            # Under another optimizer, a table's state has another shape and is reset.
            if path in kept_tables and stored_shape[1:] == shard.shape[1:]:
                table_rows.append(TableRows(shard, path))
        elif kind in ("dense", "dense_optimizer") and stored_shape and shard.shape:
            rearranged.append((whole_shard(shard.name, shard.tensor.new_empty(stored_shape)), shard))
        elif stored_shape == shard.shape:
            loaded_in_place.append(shard)
    buffers = [buffer for buffer, _ in rearranged]
    loading.load([*loaded_in_place, *buffers], folder, workers)
    for buffer, shard in rearranged:
        shard.tensor.copy_(_rearranged(buffer.tensor, shard, old_layout, new_layout))
    workers.on_every_rank(lambda: carry_rows(source, tables.encoding, table_rows))
    _carry_counts(source, tables, workers)
    live_shapes: _Shapes = {}
    for worker_shapes in workers.all_gather(lambda: {shard.name: shard.shape for shard in state}):
        live_shapes |= worker_shapes  # a worker holds only some of the tables
    if workers.is_rank0:
        _log_unmatched_tensors(stored_shapes, live_shapes)


def _without_features(layout: dict[str, Any], features: Collection[str], encoding: Encoding) -> dict[str, Any]:
    """Returns the layout without these features' rows and columns, whose names are `PART/FEATURE[/INDEX]`."""
    known = {feature.name for feature in encoding.features}

    def is_kept(name: str) -> bool:
        feature = name.partition("/")[2]
        if feature not in known:
            feature = re.sub(r"/\d+$", "", feature)
        return feature not in features

    kept: dict[str, Any] = {"output_rows": {}, "input_columns": {}}
    for axis, parameters in kept.items():
        for parameter, ranges in layout[axis].items():
            parameters[parameter] = {name: span for name, span in ranges.items() if is_kept(name)}
    return kept


def _positions(ranges: dict[str, list[int]]) -> _Positions:
    positions = {}
    for name, (start, stop) in ranges.items():
        for position in range(start, stop):
            positions[name, position - start] = position
    return positions


def _rearranged(old: Tensor, new: Shard, old_layout: dict[str, Any], new_layout: dict[str, Any]) -> Tensor:
    """Returns a stored tensor in a live one's shape. Along an axis with names, rows go to those of the same name."""
    parameter = new.name.split("/")[1]
    moved = old
    for axis, key in enumerate(("output_rows", "input_columns")):
        if parameter not in old_layout[key] or parameter not in new_layout[key]:
            continue
        old_positions = _positions(old_layout[key][parameter])
        new_positions = _positions(new_layout[key][parameter])
        names_in_both = {name for name, _ in old_positions} & {name for name, _ in new_positions}
        names_that_differ = {name for name, _ in old_positions.keys() ^ new_positions.keys()}
        resized = sorted(names_that_differ & names_in_both)
        if resized:
            raise _refusal(f"{new.name} reads {listing(resized)} at another width than before")
        kept = [row for row in new_positions if row in old_positions]
        sources = old.new_tensor([old_positions[row] for row in kept], dtype=torch.int64)
        targets = old.new_tensor([new_positions[row] for row in kept], dtype=torch.int64)
        zeros = moved.new_zeros((*moved.shape[:axis], new.shape[axis], *moved.shape[axis + 1 :]))
        moved = zeros.index_copy_(axis, targets, moved.index_select(axis, sources))
    if moved.shape != new.shape:
        raise _refusal(f"{new.name} had the shape {list(old.shape)}, and now has {list(new.shape)}")
    return moved


def _refusal(what: str) -> UserError:
    return UserError(
        f"run.warm_start: {what}, so its weights cannot be kept. Undo the change to the model's widths or to the "
        "sequence's settings, or train without run.warm_start."
    )


def _carry_counts(source: WarmStart, tables: EmbeddingTables, workers: Workers) -> None:
    """Loads the earlier counts, decayed, into each task's new columns. A new value of a vocabulary starts with none."""
    encoding = tables.encoding
    old = source.encoding.counts
    keyed_tables = {feature.name: feature.table for feature in encoding.looked_up if feature.is_keyed}
    live_tensors: list[Tensor] = []
    buffers: list[TableRows] = []
    for shard in tables.counts():
        feature_name = shard.name.partition("/")[2]
        if source.counts_kept and feature_name in old.features and feature_name not in source.refitted:
            buffer = shard._replace(shape=(shard.shape[0], old.width), tensor=torch.zeros(len(shard.tensor), old.width))
            buffers.append(TableRows(buffer, keyed_tables.get(feature_name)))
            live_tensors.append(shard.tensor)
    workers.on_every_rank(lambda: carry_rows(source, encoding, buffers))
    for live, stored in zip(live_tensors, buffers, strict=True):
        for old_column, new_column in _count_columns(old.tasks, encoding.counts.tasks):
            live[:, new_column] = stored.shard.tensor[:, old_column] * source.counts_kept


def _count_columns(old_tasks: list[str], new_tasks: list[str]) -> Iterator[tuple[int, int]]:
    """Yields the old and the new column of each kept task's weight of rows, and of its sum of labels."""
    for new_index, task in enumerate(new_tasks):
        if task in old_tasks:
            old_index = old_tasks.index(task)
            yield old_index, new_index
            yield len(old_tasks) + old_index, len(new_tasks) + new_index


def _log_unmatched_tensors(stored: _Shapes, live: _Shapes) -> None:
    """Tells the user which tensors the checkpoint did not fill, and which of its tensors were not used."""
    reshaped = {
        name for name in live.keys() & stored if name.startswith("table") and stored[name][1:] != live[name][1:]
    }
    outcomes = {"start from scratch": (live.keys() - stored) | reshaped, "are left out": stored.keys() - live}
    for outcome, names in outcomes.items():
        shown = sorted(name for name in names if not name.startswith(_UNREPORTED_PREFIXES))
        if shown:
            log.info("Warm start: these tensors %s: %s.", outcome, listing(shown, most=50))
