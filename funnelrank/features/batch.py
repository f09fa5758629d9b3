"""Encoded rows. This one type goes from the reader, through the shuffle, to the tables, the metrics and the server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from funnelrank.features.kernels.rows import take_rows
from funnelrank.features.keymaps import MISSING
from funnelrank.parquet.columns import BadColumn, parent_indices

_CELLS_IN_CACHE = 2**16  # how many cells of a matrix stay in the processor's cache while rows are taken from them
_MAX_REPEATED_BYTES = 2**26  # of a context's column, once it is repeated for every candidate


class Columns:
    """Rows that are about to be encoded. It is read like a record batch, which would take longer to build than a
    request's features take to encode. A `shared` column has one row, and a column that is in neither place is null."""

    def __init__(self, arrays: Mapping[str, pa.Array], size: int, shared: Mapping[str, pa.Array] | None = None) -> None:
        self._arrays = arrays
        self._size = size
        self._shared = shared or {}

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, name: str) -> pa.Array:
        if name in self._arrays:
            return self._arrays[name]
        if name not in self._shared:
            return pa.nulls(self._size)
        if self._shared[name].nbytes * self._size > _MAX_REPEATED_BYTES:
            raise BadColumn(
                f'column "{name}" of the context is too long to repeat for each candidate. Shorten it, or put all the '
                "columns of its feature in the context."
            )
        return self._shared[name].take(np.zeros(self._size, np.intp))


@dataclass(frozen=True)
class Bags:
    """One feature's rows of its table: `lengths[0]` of them for the batch's first row, and so on."""

    ids: np.ndarray
    lengths: np.ndarray
    """Booleans, for a feature that is not a list."""
    gaps: np.ndarray | None = None
    """For each id of a history with timestamps, the bucket of its age."""

    @property
    def rows(self) -> np.ndarray:
        """The row that each id belongs to."""
        return parent_indices(self.lengths)

    @property
    def firsts(self) -> np.ndarray:
        """Each row's first id, which is a history's newest, or MISSING."""
        return np.where(self.lengths, np.append(self.ids, MISSING)[self.offsets[:-1]], MISSING)

    @cached_property
    def offsets(self) -> np.ndarray:
        """Where each row's ids start, and then where the last row's end."""
        return np.concatenate([[0], np.cumsum(self.lengths)])

    def slice(self, start: int, stop: int) -> "Bags":
        return self._select(slice(self.offsets[start], self.offsets[stop]), self.lengths[start:stop])

    def take(self, rows: np.ndarray) -> "Bags":
        lengths = self.lengths[rows]
        new_offsets = np.cumsum(lengths) - lengths
        shifts = np.repeat(self.offsets[rows] - new_offsets, lengths)  # from each id's new index to its old one
        return self._select(shifts + np.arange(len(shifts)), lengths)

    def _select(self, items: Any, lengths: np.ndarray) -> "Bags":
        """Returns bags of these `lengths`, with the ids that `items` indexes."""
        return Bags(self.ids[items], lengths, None if self.gaps is None else self.gaps[items])

    @staticmethod
    def join(runs: Sequence["Bags"]) -> "Bags":
        """Returns the bags end to end."""
        ids = np.concatenate([bags.ids for bags in runs])
        lengths = np.concatenate([bags.lengths for bags in runs])
        gaps = [bags.gaps for bags in runs if bags.gaps is not None]
        return Bags(ids, lengths, np.concatenate(gaps) if gaps else None)


@dataclass
class Batch:
    """Encoded rows, with their labels and weights. Its arrays may be views: copy one before writing to it.

    A batch is cut from every lane at every step. So what has one number in a row lies in two matrices, and the cost of
    a cut does not grow with the columns.
    """

    singles: Mapping[str, int]
    """The features that look up one id at most, each with its place in `ids`."""
    tasks: int
    ids: np.ndarray  # [singles, rows], int32
    numbers: np.ndarray  # [values + 3 * tasks + 1, rows], float32: `values`, `own`, `joint`, `orphan`, `weight`
    lists: Mapping[str, Bags]
    """A list from a request's context has one row, which stands for all. Such a batch is scored, and never cut."""
    extras: Mapping[str, pa.Array]
    """Columns that no model reads: `group`, `request`, `key/COLUMN`, `keep/COLUMN`, `side/COLUMN` and
    `logged/FEATURE`."""
    source: Columns | None = None
    """When serving, the columns that it was encoded from. A batch that was cut or joined has none."""

    def __len__(self) -> int:
        return int(self.numbers.shape[1])

    @property
    def values(self) -> np.ndarray:  # [rows, values]
        return self.numbers[: -1 - 3 * self.tasks].T

    @property
    def own(self) -> np.ndarray:  # [rows, tasks], as are the next two: see `Targets`
        return self._labels(3)

    @property
    def joint(self) -> np.ndarray:
        return self._labels(2)

    @property
    def orphan(self) -> np.ndarray:
        return self._labels(1)

    @property
    def weight(self) -> np.ndarray:  # [rows]
        return np.asarray(self.numbers[-1])

    def _labels(self, from_last: int) -> np.ndarray:
        """Returns one of the three blocks of labels, counted back from the weight."""
        return self.numbers[-1 - from_last * self.tasks : -1 - (from_last - 1) * self.tasks].T

    @cached_property
    def bags(self) -> dict[str, Bags]:
        """The bags of every feature that looks ids up."""
        return {name: self.bags_of(name) for name in (*self.singles, *self.lists)}

    def bags_of(self, feature: str) -> Bags:
        if feature in self.lists:
            return self.lists[feature]
        ids = self.ids[self.singles[feature]]
        present = ids != MISSING
        return Bags(ids[present], present)

    def slice(self, start: int, count: int) -> "Batch":
        stop = min(start + count, self.numbers.shape[1])
        lists = self.lists and {name: bags.slice(start, stop) for name, bags in self.lists.items()}
        extras = self.extras and {name: column[start:stop] for name, column in self.extras.items()}
        return Batch(self.singles, self.tasks, self.ids[:, start:stop], self.numbers[:, start:stop], lists, extras)

    def take(self, rows: np.ndarray) -> "Batch":
        return Batch.join([self], rows)

    @staticmethod
    def join(runs: Sequence["Batch"], rows: np.ndarray | None = None) -> "Batch":
        """Returns the batches end to end; or of those, the `rows` that are named."""
        if len(runs) == 1 and rows is None:
            return runs[0]
        size = sum(map(len, runs)) if rows is None else len(rows)
        ids = np.empty((len(runs[0].ids), size), np.int32)
        numbers = np.empty((len(runs[0].numbers), size), np.float32)
        return Batch.join_into(runs, ids, numbers, rows)

    @staticmethod
    def join_into(
        runs: Sequence["Batch"], ids: np.ndarray, numbers: np.ndarray, rows: np.ndarray | None = None
    ) -> "Batch":
        """Does what `join` does, with these as the new batch's matrices."""
        _join_matrices([run.ids for run in runs], rows, ids)
        _join_matrices([run.numbers for run in runs], rows, numbers)
        lists, extras = {}, {}
        for name in runs[0].lists:
            lists[name] = Bags.join([run.lists[name] for run in runs])
        for name in runs[0].extras:
            extras[name] = pa.concat_arrays([run.extras[name] for run in runs])
        if rows is not None:
            lists = {name: bags.take(rows) for name, bags in lists.items()}
            extras = {name: column.take(rows) for name, column in extras.items()}
        return Batch(runs[0].singles, runs[0].tasks, ids, numbers, lists, extras)


def _join_matrices(matrices: list[np.ndarray], rows: np.ndarray | None, joined: np.ndarray) -> None:
    """Fills `joined` with the [columns, rows] matrices end to end; or of those, with the `rows` that are named."""
    if rows is None:
        np.concatenate(matrices, 1, out=joined)
        return
    size = sum(matrix.shape[1] for matrix in matrices)
    if len(rows) and not 0 <= rows.min() <= rows.max() < size:
        raise IndexError(f"the rows must be from 0 to {size - 1}")
    rows = rows.astype(np.uint32)  # half the size, so that they stay in the cache
    columns_at_once = _CELLS_IN_CACHE // (size + 1) + 1
    for start in range(0, len(joined), columns_at_once):
        # Joining a few columns brings them into the cache, where they are read at random.
        columns = slice(start, start + columns_at_once)
        block = np.empty((len(joined[columns]), size), joined.dtype)
        np.concatenate([matrix[columns] for matrix in matrices], 1, out=block)
        take_rows(block.view(np.int32), rows, joined[columns].view(np.int32))
