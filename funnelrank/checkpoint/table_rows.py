"""Carries a table's rows into a warm start's table, which may have grown, or have forgotten some of its keys.

The same goes for every tensor that has a row for each of the table's: its optimizer's state, counts and idle times.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from funnelrank.checkpoint.index import CHUNK_BYTES, FILES_AT_ONCE
from funnelrank.checkpoint.loading import StoredTensors
from funnelrank.embeddings.shards import Shard
from funnelrank.features.encoding import Encoding
from funnelrank.features.keymaps import MISSING, UNKNOWN, Hashed, Vocabulary
from funnelrank.planning.plan import WarmStart
from funnelrank.runs.idle_times import IDLE


class TableRows(NamedTuple):
    """A shard to fill, and the table whose keys its rows belong to. A number's counts have no such table."""

    shard: Shard
    table: str | None


def carry_rows(source: WarmStart, encoding: Encoding, targets: Sequence[TableRows]) -> None:
    """Gives each row what the source's checkpoint has for its key. A row that inherits nothing is left as it is."""
    stored = StoredTensors(source.checkpoint.folder)

    @cache
    def vocabulary_rows(name: str) -> Tensor:
        old, new = source.encoding.tables[name], encoding.tables[name]
        assert isinstance(old, Vocabulary) and isinstance(new, Vocabulary)
        return _stored_rows_of_values(old, new)

    def carry(target: TableRows) -> None:
        shard, name = target
        table = encoding.tables[name] if name else None
        if isinstance(table, Vocabulary):
            _carry_vocabulary(stored, shard, vocabulary_rows(table.name))
        elif isinstance(table, Hashed) and source.forget_after and f"{IDLE}/{name}" in stored.shapes:
            _carry_unless_idle(stored, shard, f"{IDLE}/{name}", source.forget_after)
        else:
            stored.fill(list(_repeated_parts(stored, shard)))

    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        list(pool.map(carry, targets))


def _stored_rows_of_values(old: Vocabulary, new: Vocabulary) -> Tensor:
    """Returns the stored row of the unknown value, and then that of each of the new vocabulary's, or MISSING."""
    rows = {str(value): row for row, value in enumerate(old.values, UNKNOWN + 1)}  # integers may have become text
    return torch.tensor([UNKNOWN, *(rows.get(str(value), MISSING) for value in new.values)])


def _carry_vocabulary(stored: StoredTensors, shard: Shard, all_stored_rows: Tensor) -> None:
    """Moves each value's row. A new value's embedding is the unknown row, so the model predicts the same as before."""
    first_row = shard.offsets[0]
    stored_rows = all_stored_rows[first_row : first_row + len(shard.tensor)]
    if shard.name.startswith("table/"):
        stored_rows = stored_rows.masked_fill(stored_rows == MISSING, UNKNOWN)
    stored_shape = stored.shapes[shard.name]
    block_rows = _rows_in_a_block(shard)
    for start in range(0, stored_shape[0], block_rows):
        (rows,) = torch.where((stored_rows >= start) & (stored_rows < start + block_rows))
        if len(rows):
            rows_in_block = stored_rows[rows] - start
            block = shard.tensor.new_empty((int(rows_in_block.max()) + 1, *shard.tensor.shape[1:]), device="cpu")
            stored.fill([Shard(shard.name, stored_shape, (start, *shard.offsets[1:]), block)])
            shard.tensor[rows] = block[rows_in_block].to(shard.tensor.device)


def _carry_unless_idle(stored: StoredTensors, shard: Shard, idle_name: str, limit: int) -> None:
    """Fills a hashed table's shard, except the rows that have been idle for `limit` seconds."""
    block_rows = _rows_in_a_block(shard)
    for start in range(0, len(shard.tensor), block_rows):
        live = shard.tensor[start : start + block_rows]
        first_row = shard.offsets[0] + start
        block = shard._replace(offsets=(first_row, *shard.offsets[1:]), tensor=torch.empty_like(live, device="cpu"))
        idle = Shard(idle_name, shard.shape[:1], (first_row,), torch.empty(len(live), dtype=torch.int32))
        stored.fill([*_repeated_parts(stored, block), *_repeated_parts(stored, idle)])
        (rows,) = torch.where(idle.tensor.long() < limit)
        live[rows] = block.tensor[rows].to(live.device)


def _rows_in_a_block(shard: Shard) -> int:
    return max(CHUNK_BYTES // (shard.tensor.itemsize * prod(shard.shape[1:])), 1)


def _repeated_parts(stored: StoredTensors, shard: Shard) -> Iterator[Shard]:
    """Yields the parts of a shard as shards of the stored tensor.

    A hashed table that has grown is its old rows repeated, so each id keeps its row's contents.
    """
    stored_shape = stored.shapes[shard.name]
    stored_rows = stored_shape[0]
    for copy_start in range(0, shard.shape[0], stored_rows):
        first_row = shard.offsets[0] - copy_start  # of the shard, counted from the start of this copy
        rows = shard.tensor[max(-first_row, 0) : max(stored_rows - first_row, 0)]
        if len(rows):
            yield Shard(shard.name, stored_shape, (max(first_row, 0), *shard.offsets[1:]), rows)
