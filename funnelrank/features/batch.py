"""Encoded rows as the flat arrays that the tables and the model take."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from funnelrank.features.block import Block
from funnelrank.features.encoding import Encoder
from funnelrank.features.keymaps import MISSING
from funnelrank.features.types import Encoded

_LISTS = (pa.LargeListArray, pa.FixedSizeListArray)


@dataclass(slots=True)
class Bags:
    """One feature's row numbers: `lengths[0]` of them for the first row, and so on."""

    ids: np.ndarray
    lengths: np.ndarray
    """Booleans, for a feature that is not a list."""


@dataclass(slots=True)
class _FullBags(Mapping[str, Bags]):
    """Features with one id in every row. The tables take them as a matrix, so few are asked for one by one."""

    ids: np.ndarray  # [features, batch]
    places: Mapping[str, int]
    present: np.ndarray

    def __getitem__(self, name: str) -> Bags:
        return Bags(self.ids[self.places[name]], self.present)

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)


@dataclass(slots=True)
class Batch:
    """Its arrays may be views or shared, and those by task lie column by column. Copy one before writing to it."""

    rows: int
    """With no padding."""
    source: pa.RecordBatch
    """The encoded rows, with no padding. In training and serving it has only some columns, and with none, no rows."""
    bags: Mapping[str, Bags]
    singles: np.ndarray | None  # [Encoding.singles, batch]
    """Those features' ids once more, as one matrix, unless some are missing."""
    gaps: dict[str, np.ndarray]
    values: np.ndarray  # [batch, values]
    own: np.ndarray  # [batch, tasks]
    joint: np.ndarray  # [batch, tasks]
    orphan: np.ndarray  # [batch, tasks]
    weight: np.ndarray  # [batch]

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
        return as_batch(block, len(block), block.others, encoder)
    rows = runs[0] if len(runs) == 1 else pa.concat_batches(runs)
    return as_batch(rows, len(rows), rows, encoder)


def as_batch(columns: Encoded | pa.RecordBatch | Block, rows: int, source: pa.RecordBatch, encoder: Encoder) -> Batch:
    encoding = encoder.encoding
    present, weight, orphan = _defaults(rows, len(encoder.own_columns))
    singles = _stacked(columns, encoder.single_columns, rows, np.int32)
    is_full = not singles.size or singles.item(singles.argmin()) != MISSING  # a cheaper call than min
    bags: Mapping[str, Bags] = (
        _FullBags(singles, encoding.singles, present)
        if is_full
        else dict(zip(encoding.singles, map(_present, singles), strict=True))
    )
    if encoding.lists:
        bags = {**bags, **{name: _listed(columns[f"ids/{name}"]) for name in encoding.lists}}
    values = [_flat(columns[f"values/{name}"]).reshape(rows, width) for name, width in encoding.valued.items()]
    own = joint = _stacked(columns, encoder.own_columns, rows, np.float32).T  # as for a task with no parent
    if encoder.children:
        joint, orphan = joint.copy("F"), orphan.copy("F")
    for at, task in encoder.children.items():
        joint[:, at], orphan[:, at] = _flat(columns[f"joint/{task}"]), _flat(columns[f"orphan/{task}"])
    return Batch(
        rows=rows,
        source=source,
        bags=bags,
        singles=singles if is_full else None,
        gaps={each.name: _flat(columns[f"gaps/{each.name}"]) for each in encoding.histories if each.timestamps},
        values=np.concatenate(values, axis=1, dtype=np.float32) if values else np.zeros((rows, 0), np.float32),
        own=own,
        joint=joint,
        orphan=orphan,
        weight=_flat(columns["weight"]) if encoder.weight or encoder.always_weighs else weight,
    )


@lru_cache(maxsize=2)
def _defaults(rows: int, tasks: int) -> tuple[np.ndarray, ...]:
    """Every id is present, every weight is 1, and no event is an orphan. Batch after batch shares these."""
    arrays = np.ones(rows, bool), np.ones(rows, np.float32), np.zeros((rows, tasks), np.float32, "F")
    for each in arrays:
        each.flags.writeable = False
    return arrays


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
