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

    @property
    def is_one_to_a_row(self) -> bool:
        return self.lengths.dtype == bool and len(self.ids) == len(self.lengths)


@dataclass(frozen=True)
class Batch:
    source: pa.RecordBatch
    """The encoded rows, with no padding. From the training stream, only the columns that a `Block` keeps in Arrow."""
    bags: dict[str, Bags]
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
        return replace(
            self, bags={name: Bags(bags.ids, pad(bags.lengths)) for name, bags in self.bags.items()}, **arrays
        )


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

    tasks, every_row = dict.fromkeys(encoder.graph.names if encoder.graph else (), 1), np.ones(rows, bool)
    return Batch(
        source=source,
        bags={each.name: _bags(columns[f"ids/{each.name}"], every_row) for each in encoding.looked_up},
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


def _bags(column: np.ndarray | pa.Array, every_row: np.ndarray) -> Bags:
    ids = _flat(column)
    if isinstance(column, _LISTS):
        return Bags(ids, np.diff(column.offsets.to_numpy()))
    if not len(ids) or ids[ids.argmin()] != MISSING:  # `min` takes longer to start than this does to finish
        return Bags(ids, every_row)
    present = ids != MISSING
    return Bags(ids[present], present)
