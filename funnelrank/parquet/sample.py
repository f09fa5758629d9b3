"""A bounded sample, spread over a whole dataset."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from funnelrank.parquet.manifest import Manifest, Piece
from funnelrank.parquet.reader import Reader

_ROWS = 2**18
_VALUES = 2**25
_DECODED_FOR_EACH_KEPT = 8
_FEWEST_GROUPS, _MOST_GROUPS = 32, 1024
# Row groups are decoded whole. Where they are huge, fewer of them are, so that a sample still takes seconds.
_MOST_DECODED_VALUES, _FEWEST_HUGE_GROUPS = 2**30, 4
_FOOTERS_FOR_A_WIDTH = 8
_MOST_THREADS = 8


@dataclass(frozen=True)
class Sample:
    """A random share of the rows of some row groups. It takes rows from all parts of a group, since a log is sorted."""

    reader: Reader[Any]
    pieces: list[Piece]
    share_within: float

    @property
    def share_of_groups(self) -> float:
        """The share of all rows that lie in the sampled row groups."""
        return sum(piece.rows for piece in self.pieces) / self.reader.manifest.rows

    @property
    def share(self) -> float:
        return self.share_of_groups * self.share_within

    def groups(self) -> Iterator[list[Any]]:
        """The transformed chunks of each row group."""
        threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
        with ThreadPoolExecutor(threads) as pool:
            for start in range(0, len(self.pieces), threads):
                yield from pool.map(self._read, self.pieces[start : start + threads])

    def _read(self, piece: Piece) -> list[Any]:
        random = np.random.default_rng(piece[:2])  # at a fixed stride, a log that has a period would show one phase

        def thin(chunk: pa.RecordBatch) -> pa.RecordBatch:
            return chunk.filter(random.random(len(chunk)) < self.share_within)

        return [each() for each in self.reader.decode([piece], thin=thin if self.share_within < 1 else None)]


def choose_sample(reader: Reader[Any], columns: int = 1, scale: int = 1) -> Sample:
    """All of a small dataset, and of a large one a bounded number of rows and of values. `scale` multiplies the bounds.

    A row counts as `columns` values, or as what the footers say if that is more.
    """
    manifest, pieces = reader.manifest, reader.manifest.pieces()
    stored = max(map(reader.values_in_a_row, _spread(pieces, _FOOTERS_FOR_A_WIDTH)))
    wanted = max(scale * min(_ROWS, _VALUES // max(columns, 2 * stored)), 1)
    group_rows = manifest.rows / len(pieces)
    affordable = np.clip(_MOST_DECODED_VALUES / (group_rows * stored), _FEWEST_HUGE_GROUPS, _FEWEST_GROUPS)
    most = _MOST_GROUPS if len(manifest.files) > _MOST_GROUPS else len(pieces)
    pieces = _spread(pieces, int(min(max(wanted * _DECODED_FOR_EACH_KEPT / group_rows, affordable), most)))
    return Sample(reader, pieces, min(wanted / sum(piece.rows for piece in pieces), 1.0))


def read_sample(reader: Reader[Any], columns: int = 1, scale: int = 1) -> Iterator[Any]:
    """The chunks of `choose_sample`."""
    return chain.from_iterable(choose_sample(reader, columns, scale).groups())


def first_of_each(manifest: Manifest, most: int) -> list[Piece]:
    """All the rows, or about `most` of them: the first ones of evenly spaced row groups, which are cheap to read."""
    if manifest.rows <= most:
        return manifest.pieces()
    pieces = _spread(manifest.pieces(), _MOST_GROUPS)
    share = min(most / sum(piece.rows for piece in pieces), 1)
    return [piece._replace(stop=max(int(piece.rows * share), 1)) for piece in pieces]


def _spread(pieces: list[Piece], count: int) -> list[Piece]:
    """A random piece from each of `count` equal runs of pieces. A fixed stride might always hit one hour of the day."""
    if count >= len(pieces):
        return pieces
    edges = np.arange(count + 1) * len(pieces) // count
    return [pieces[at] for at in np.random.default_rng(0).integers(edges[:-1], edges[1:])]
