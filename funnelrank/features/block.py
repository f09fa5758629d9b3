"""Rows as the training stream holds them, between the shuffle and the batch.

Arrow's cost to cut or join rows grows with the columns, and a batch is cut from every lane at every step. So the
columns that have one 32-bit cell in a row, which most do, lie in one matrix.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_CELLS: dict[pa.DataType, type] = {pa.int32(): np.int32, pa.float32(): np.float32}
_NO_COLUMNS = pa.record_batch({})


@dataclass(slots=True)
class Block:
    places: dict[str, tuple[int, type]]
    """For each column in `cells`, its place there and what its bits are."""
    cells: np.ndarray  # [columns, rows], int32
    others: pa.RecordBatch
    """If it has no column, it has no rows either."""

    @staticmethod
    def of(chunks: Sequence[pa.RecordBatch], order: np.ndarray) -> "Block":
        """The rows of `chunks` that `order` names. A 32-bit column must hold no null."""
        kinds = {each.name: bits for kind, bits in _CELLS.items() for each in chunks[0].schema if each.type == kind}
        cells, column = np.empty((len(kinds), len(order)), np.int32), np.empty(len(order), np.int32)
        for name, shuffled in zip(kinds, cells, strict=True):
            # Joining a column brings it into the cache, where it is then read at random. "wrap" skips a copy.
            np.concatenate([each[name].to_numpy().view(np.int32) for each in chunks], out=column)
            column.take(order, out=shuffled, mode="wrap")
        others = _NO_COLUMNS
        if rest := [name for name in chunks[0].schema.names if name not in kinds]:
            others = pc.take(pa.concat_batches([each.select(rest) for each in chunks]), order, boundscheck=False)
        return Block({name: (at, kind) for at, (name, kind) in enumerate(kinds.items())}, cells, others)

    @staticmethod
    def join(runs: Sequence["Block"]) -> "Block":
        """A copy, so that a batch does not keep a window alive."""
        first = runs[0]
        others = pa.concat_batches([each.others for each in runs]) if first.others.num_columns else first.others
        return Block(first.places, np.concatenate([each.cells for each in runs], axis=1), others)

    def __len__(self) -> int:
        return int(self.cells.shape[1])

    def __getitem__(self, name: str) -> np.ndarray | pa.Array:
        """A column in `cells` is a view, which can be written to."""
        if place := self.places.get(name):
            return self.cells[place[0]].view(place[1])
        return self.others[name]

    def stacked(self, names: list[str]) -> np.ndarray:
        """[columns, rows], with no copy. These must be neighbours among the columns of their type, in order."""
        first, kind = self.places[names[0]]
        assert list(self.places)[first : first + len(names)] == names
        return self.cells[first : first + len(names)].view(kind)

    def slice(self, start: int, count: int) -> "Block":
        others = self.others.slice(start, count) if self.others.num_columns else self.others
        return Block(self.places, self.cells[:, start : start + count], others)

    def append(self, name: str, column: pa.Array) -> None:
        self.others = pa.record_batch([*self.others.columns, column], [*self.others.schema.names, name])

    def filter(self, by: str) -> "Block":
        """The rows in which one of `others` is true."""
        kept = self.others[by]
        return Block(self.places, self.cells.compress(kept.to_numpy(False), axis=1), self.others.filter(kept))
