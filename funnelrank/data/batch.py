"""Encoded rows as the flat arrays that the tables and the model take."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from funnelrank.data.block import Block
from funnelrank.data.encoding import Encoder
from funnelrank.data.features import Encoded
from funnelrank.data.keymaps import MISSING

_LISTS = (pa.LargeListArray, pa.FixedSizeListArray)


@dataclass(frozen=True)
class Bags:
    """One feature's row numbers: `lengths[0]` of them for the first row, and so on."""

    ids: np.ndarray
    lengths: np.ndarray
    """Booleans, for a feature that is not a list."""


@dataclass(frozen=True)
class Batch:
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

    def side_by_side(part: str, widths: dict[str, int]) -> np.ndarray:
        blocks = [_flat(columns[f"{part}/{name}"]).reshape(rows, width) for name, width in widths.items()]
        return np.concatenate(blocks, axis=1, dtype=np.float32) if blocks else np.zeros((rows, 0), np.float32)

    tasks = dict.fromkeys(encoder.graph.names if encoder.graph else (), 1)
    names = encoding.singles
    singles = _stacked(columns, [f"ids/{name}" for name in names], rows)
    is_full, every_row = singles.min(initial=0) != MISSING, np.ones(rows, bool)
    bags = {name: Bags(ids, every_row) if is_full else _present(ids) for name, ids in zip(names, singles, strict=True)}
    return Batch(
        source=source,
        bags={each.name: bags.get(each.name) or _listed(columns[f"ids/{each.name}"]) for each in encoding.looked_up},
        singles=singles if is_full else None,
        gaps={each.name: _flat(columns[f"gaps/{each.name}"]) for each in encoding.histories if each.timestamps},
        values=side_by_side("values", encoding.valued),
        own=side_by_side("own", tasks),
        joint=side_by_side("joint", tasks),
        orphan=side_by_side("orphan", tasks),
        weight=np.array(columns["weight"]),
    )


def _flat(column: np.ndarray | pa.Array) -> np.ndarray:
    if isinstance(column, np.ndarray):
        return column
    flat: np.ndarray = (column.flatten() if isinstance(column, _LISTS) else column).to_numpy(False)
    return flat


def _stacked(columns: Encoded | pa.RecordBatch | Block, names: list[str], rows: int) -> np.ndarray:
    if isinstance(columns, Block):
        return columns.stacked(names)
    return np.array([_flat(columns[name]) for name in names], np.int32).reshape(len(names), rows)


def _present(ids: np.ndarray) -> Bags:
    present = ids != MISSING
    return Bags(ids if np.count_nonzero(present) == len(ids) else ids[present], present)


def _listed(column: pa.Array) -> Bags:
    return Bags(_flat(column), np.diff(column.offsets.to_numpy()))
