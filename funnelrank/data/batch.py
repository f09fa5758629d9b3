"""Encoded rows as the flat arrays that the tables and the model take."""

from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa

from funnelrank.data.block import Block
from funnelrank.data.encoding import Encoder
from funnelrank.data.features import Encoded
from funnelrank.data.keymaps import MISSING

_LISTS = (pa.LargeListArray, pa.FixedSizeListArray)


@dataclass(slots=True)
class Bags:
    """One feature's row numbers: `lengths[0]` of them for the first row, and so on."""

    ids: np.ndarray
    lengths: np.ndarray
    """Booleans, for a feature that is not a list."""


@dataclass(slots=True)
class Batch:
    """Its arrays may be views, and those by task lie column by column. Copy one before writing to it."""

    source: pa.RecordBatch
    """The encoded rows, with no padding. From the training stream, only the columns that a `Block` keeps in Arrow."""
    bags: dict[str, Bags]
    singles: np.ndarray | None  # [Encoding.singles, batch]
    """Those features' ids once more, as one matrix, unless some are missing."""
    gaps: dict[str, np.ndarray]
    values: np.ndarray  # [batch, values]
    own: np.ndarray  # [batch, tasks]
    joint: np.ndarray  # [batch, tasks]
    orphan: np.ndarray  # [batch, tasks]
    weight: np.ndarray  # [batch]

    @property
    def rows(self) -> int:
        return len(self.source)

    def padded(self, size: int) -> "Batch":
        """With empty rows added, which look nothing up and weigh nothing."""
        if size == len(self.weight):
            return self

        def pad(array: np.ndarray) -> np.ndarray:
            return np.concatenate([array, np.zeros((size - len(array), *array.shape[1:]), array.dtype)])

        arrays: dict[str, Any] = {
            name: pad(getattr(self, name)) for name in ("values", "own", "joint", "orphan", "weight")
        }
        bags = {name: Bags(bags.ids, pad(bags.lengths)) for name, bags in self.bags.items()}
        return replace(self, bags=bags, singles=None, **arrays)


def collate(runs: list[pa.RecordBatch] | list[Block], encoder: Encoder) -> Batch:
    if not runs:
        runs = [encoder(pa.record_batch({column: pa.nulls(0) for column in encoder.columns}))]
    if isinstance(runs[0], Block):
        block = Block.join(runs)
        return as_batch(block, block.others, encoder)
    rows = runs[0] if len(runs) == 1 else pa.concat_batches(runs)
    return as_batch(rows, rows, encoder)


def as_batch(columns: Encoded | pa.RecordBatch | Block, source: pa.RecordBatch, encoder: Encoder) -> Batch:
    encoding, rows = encoder.encoding, len(source)
    singles = _stacked(columns, encoder.single_columns, rows, np.int32)
    is_full = singles.min(initial=0) != MISSING
    single_bags = map(Bags, singles, repeat(np.ones(rows, bool))) if is_full else map(_present, singles)
    bags = dict(zip(encoding.singles, single_bags, strict=True))
    for name in encoding.lists:
        bags[name] = _listed(columns[f"ids/{name}"])
    values = [_flat(columns[f"values/{name}"]).reshape(rows, width) for name, width in encoding.valued.items()]
    own = _stacked(columns, encoder.own_columns, rows, np.float32).T
    joint, orphan = own.copy("F"), np.zeros(own.shape, np.float32, "F")  # as for a task with no parent
    for at, task in encoder.children.items():
        joint[:, at], orphan[:, at] = _flat(columns[f"joint/{task}"]), _flat(columns[f"orphan/{task}"])
    return Batch(
        source=source,
        bags=bags,
        singles=singles if is_full else None,
        gaps={each.name: _flat(columns[f"gaps/{each.name}"]) for each in encoding.histories if each.timestamps},
        values=np.concatenate(values, axis=1, dtype=np.float32) if values else np.zeros((rows, 0), np.float32),
        own=own,
        joint=joint,
        orphan=orphan,
        weight=_flat(columns["weight"]),
    )


def _flat(column: np.ndarray | pa.Array) -> np.ndarray:
    if isinstance(column, np.ndarray):
        return column
    flat: np.ndarray = (column.flatten() if isinstance(column, _LISTS) else column).to_numpy(False)
    return flat


def _stacked(columns: Encoded | pa.RecordBatch | Block, names: list[str], rows: int, kind: type) -> np.ndarray:
    if isinstance(columns, Block) and names:
        return columns.stacked(names)
    return np.array([_flat(columns[name]) for name in names], kind).reshape(len(names), rows)


def _present(ids: np.ndarray) -> Bags:
    present = ids != MISSING
    return Bags(ids if np.count_nonzero(present) == len(ids) else ids[present], present)


def _listed(column: pa.Array) -> Bags:
    return Bags(_flat(column), np.diff(column.offsets.to_numpy()))
