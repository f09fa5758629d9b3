"""Encoded rows. This one type goes from the reader, through the shuffle, to the tables, the metrics and the server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from funnelrank.features.keymaps import MISSING
from funnelrank.parquet.columns import BadColumn, owners

_CELLS_IN_CACHE = 2**16
_MOST_REPEATED_BYTES = 2**26


class Columns:
    """Rows that are about to be encoded. It is read like a record batch, which would take longer to build than a
    request's features take to encode. A `shared` column has one row, and a column that is in neither place is null."""

    def __init__(self, arrays: Mapping[str, pa.Array], size: int, shared: Mapping[str, pa.Array] | None = None) -> None:
        self._arrays, self._size, self._shared = arrays, size, shared or {}

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, name: str) -> pa.Array:
        if name in self._arrays:
            return self._arrays[name]
        if name not in self._shared:
            return pa.nulls(self._size)
        if self._shared[name].nbytes * self._size > _MOST_REPEATED_BYTES:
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
        return owners(self.lengths)

    @property
    def firsts(self) -> np.ndarray:
        """Each row's first id, which is a history's newest, or MISSING."""
        return np.where(self.lengths, np.append(self.ids, MISSING)[self.offsets[:-1]], MISSING)

    @cached_property
    def offsets(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(self.lengths)])

    def slice(self, start: int, stop: int) -> "Bags":
        return self._of(slice(self.offsets[start], self.offsets[stop]), self.lengths[start:stop])

    def take(self, rows: np.ndarray) -> "Bags":
        lengths = self.lengths[rows]
        items = np.repeat(self.offsets[rows] - np.cumsum(lengths) + lengths, lengths)
        return self._of(items + np.arange(len(items)), lengths)

    def _of(self, items: Any, lengths: np.ndarray) -> "Bags":
        return Bags(self.ids[items], lengths, None if self.gaps is None else self.gaps[items])

    @staticmethod
    def join(runs: Sequence["Bags"]) -> "Bags":
        ids, lengths, gaps = zip(*((each.ids, each.lengths, each.gaps) for each in runs), strict=True)
        return Bags(np.concatenate(ids), np.concatenate(lengths), None if gaps[0] is None else np.concatenate(gaps))


@dataclass
class Batch:
    """A batch is cut from every lane at every step. So what has one number in a row lies in two matrices, and the
    cost of a cut does not grow with the columns. Its arrays may be views: copy one before writing to it."""

    singles: Mapping[str, int]
    """The features that look up one id at most, each with its place in `ids`."""
    tasks: int
    ids: np.ndarray  # [singles, rows], int32
    numbers: np.ndarray  # [values + 3 * tasks + 1, rows], float32: `values`, `own`, `joint`, `orphan`, `weight`
    lists: Mapping[str, Bags]
    """A list from a request's context has one row, which stands for all. Such a batch is scored, and never cut."""
    extras: Mapping[str, pa.Array]
    """Columns that no model reads: `group`, `request`, `key/COLUMN`, `keep/COLUMN` and `side/COLUMN`."""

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
        return self.numbers[-1 - from_last * self.tasks : -1 - (from_last - 1) * self.tasks].T

    @cached_property
    def bags(self) -> dict[str, Bags]:
        """Of every feature that looks ids up."""
        present = self.ids != MISSING
        singles = {name: Bags(self.ids[at][present[at]], present[at]) for name, at in self.singles.items()}
        return {**singles, **self.lists}

    def slice(self, start: int, count: int) -> "Batch":
        stop = min(start + count, self.numbers.shape[1])
        lists = self.lists and {name: each.slice(start, stop) for name, each in self.lists.items()}
        extras = self.extras and {name: each[start:stop] for name, each in self.extras.items()}
        return Batch(self.singles, self.tasks, self.ids[:, start:stop], self.numbers[:, start:stop], lists, extras)

    def take(self, rows: np.ndarray) -> "Batch":
        return Batch.join([self], rows)

    @staticmethod
    def join(runs: Sequence["Batch"], rows: np.ndarray | None = None) -> "Batch":
        """The runs end to end; or of those, the `rows` that are named."""
        if len(runs) == 1 and rows is None:
            return runs[0]
        ids, numbers = _joined([each.ids for each in runs], rows), _joined([each.numbers for each in runs], rows)
        lists = {name: Bags.join([each.lists[name] for each in runs]) for name in runs[0].lists}
        extras = {name: pa.concat_arrays([each.extras[name] for each in runs]) for name in runs[0].extras}
        if rows is not None:
            lists, extras = ({name: each.take(rows) for name, each in named.items()} for named in (lists, extras))
        return Batch(runs[0].singles, runs[0].tasks, ids, numbers, lists, extras)


def _joined(matrices: list[np.ndarray], rows: np.ndarray | None) -> np.ndarray:
    if rows is None:
        return np.concatenate(matrices, 1)
    taken = np.empty((len(matrices[0]), len(rows)), matrices[0].dtype)
    at_once = _CELLS_IN_CACHE // (sum(each.shape[1] for each in matrices) + 1) + 1
    for some in (slice(start, start + at_once) for start in range(0, len(taken), at_once)):
        # Joining a few columns brings them into the cache, where they are read at random. "wrap" skips a copy.
        np.concatenate([each[some] for each in matrices], 1).take(rows, 1, taken[some], "wrap")
    return taken
