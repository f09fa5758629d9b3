"""A bounded sample, spread over a whole dataset."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from funnelrank.parquet.manifest import Manifest, Piece
from funnelrank.parquet.reader import Reader

_ROWS = 2**18
_CELLS = 2**25
_DECODED_FOR_EACH_KEPT = 8
_FEWEST_GROUPS = 64
_MOST_GROUPS = 1024


def read_sample(reader: Reader[Any], columns: int, scale: int = 1) -> Iterator[Any]:
    """All of a small dataset; of a large one, evenly spaced rows of evenly spaced row groups.

    `scale` multiplies the bound.
    """
    wanted, total = scale * min(_ROWS, _CELLS // columns), reader.manifest.rows
    pieces = reader.manifest.pieces()
    budget = wanted * _DECODED_FOR_EACH_KEPT
    if total > budget or len(reader.manifest.files) > _MOST_GROUPS:
        pieces = _spread(pieces, budget)
    share = min(wanted / sum(piece.rows for piece in pieces), 1.0)
    random = np.random.default_rng(0)  # at a fixed stride, a log that has a period would show one phase
    for chunk in reader.read(pieces):
        yield chunk if share == 1 else chunk.take(np.flatnonzero(random.random(len(chunk)) < share))


def first_of_each(manifest: Manifest, most: int) -> list[Piece]:
    """All the rows, or about `most` of them from evenly spaced row groups."""
    return _spread(manifest.pieces(), most) if manifest.rows > most else manifest.pieces()


def _spread(pieces: list[Piece], budget: int) -> list[Piece]:
    """About `budget` rows. Each group gives its first ones, since the others cost decoding those too."""
    ends = np.cumsum([piece.rows for piece in pieces])
    points = int(np.clip(budget * len(pieces) // ends[-1], _FEWEST_GROUPS, _MOST_GROUPS))
    hit, hits = np.unique(np.searchsorted(ends, (np.arange(points) + 0.5) * ends[-1] / points), return_counts=True)
    return [
        pieces[at]._replace(stop=min(pieces[at].rows, count * budget // points))
        for at, count in zip(hit.tolist(), hits.tolist(), strict=True)
    ]
