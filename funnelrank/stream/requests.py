"""Where requests begin and end, so that a listwise loss gets each one whole.

Rows are dealt out by their number, and a request goes wherever its first row does.
"""

from bisect import bisect_left
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from funnelrank.errors import UserError
from funnelrank.features.batch import Batch
from funnelrank.features.encoder import Encoder
from funnelrank.features.encoding import NO_FEATURES
from funnelrank.job.schema import Job
from funnelrank.parquet.columns import is_null
from funnelrank.parquet.manifest import Manifest, Piece, cut
from funnelrank.parquet.sample import choose_sample

MOST_ROWS = 10_000


def listwise_column(job: Job) -> str | None:
    """`data.request`, if a loss needs it."""
    return job.data.request if any(task.listwise for task in job.tasks.values()) else None


def request_edges(keys: pa.Array) -> np.ndarray:
    """The row at which each request begins, and then the number of rows. A row with no key stands alone."""
    values, alone = keys.fill_null(0).to_numpy(), is_null(keys)
    is_edge = np.ones(len(keys) + 1, bool)
    is_edge[1:-1] = (values[1:] != values[:-1]) | alone[1:] | alone[:-1]
    return np.flatnonzero(is_edge)


def first_rows(batch: Batch) -> np.ndarray:
    """For each row, the first of its request. In a batch that has no requests, that is itself."""
    if "request" not in batch.extras:
        return np.arange(len(batch))
    edges = request_edges(batch.extras["request"])
    return np.repeat(edges[:-1], np.diff(edges))


def is_negative(batch: Batch, task: int) -> np.ndarray:
    """The rows that negative sampling may drop. A softmax over a part of a request would bias the predictions."""
    negative = np.asarray(batch.joint[:, task] == 0)
    if "request" not in batch.extras:
        return negative
    firsts = first_rows(batch)
    return np.asarray(np.bincount(firsts, ~negative)[firsts] == 0)


class Requests:
    """Reads the request column alone."""

    def __init__(self, manifest: Manifest, column: str) -> None:
        self._manifest, self._column = manifest, column
        self._reader = Encoder(NO_FEATURES, request=column).reader(manifest)

    def begun_in(self, piece: Piece, groups: list[Piece]) -> tuple[list[Piece], pa.Array]:
        """The rows of the requests that begin in a piece of one of `groups`, which are in the files' order.

        And for each row of the piece, the length of the request that begins there, or 0.
        """
        at = bisect_left(groups, piece[:2])
        near = groups[max(at - 1, 0) : at + 1 + MOST_ROWS]
        start = (groups[at - 1].rows if at else 0) + piece.start
        origin, stop = max(start - 1, 0), start + piece.rows
        chunks = list(self._keys(cut(near, origin, stop)))
        for chunk in self._keys(cut(near, stop, stop + MOST_ROWS)):
            chunks.append(chunk)
            if not chunk[-1].is_valid or chunk[-1] != chunks[-2][-1]:
                break
        edges = origin + self._checked_edges(pa.concat_arrays(chunks), piece)
        first, last = np.searchsorted(edges, [start, stop])
        lengths = np.zeros(piece.rows, np.int16)
        lengths[edges[first:last] - start] = np.diff(edges[first : last + 1])
        return cut(near, int(edges[first]), int(edges[last])), pa.array(lengths)

    def require_adjacent(self) -> None:
        """In whole row groups from all over the data. The stream checks each of the others as it comes to it."""
        pieces, firsts = choose_sample(self._reader).pieces, []
        for piece in pieces:
            keys = pa.concat_arrays(list(self._keys([piece])))
            firsts.append(keys.take(self._checked_edges(keys, piece)[:-1]))
        keys = pa.concat_arrays(firsts)
        self._require_distinct(keys.take(request_edges(keys)[:-1]), "data.train")  # one may span row groups

    def _keys(self, pieces: list[Piece]) -> Iterator[pa.Array]:
        return (chunk.extras["request"] for chunk in self._reader.read(pieces))

    def _checked_edges(self, keys: pa.Array, piece: Piece) -> np.ndarray:
        edges, file = request_edges(keys), self._manifest.files[piece.file].location
        if np.diff(edges).max() > MOST_ROWS:
            raise UserError(
                f'{file}: over {MOST_ROWS:,} rows share one value of "{self._column}", which is the limit for a '
                "listwise loss. Set data.request to a narrower key, or write null where the request is unknown."
            )
        self._require_distinct(keys.take(edges[:-1]), file)
        return edges

    def _require_distinct(self, firsts: pa.Array, where: object) -> None:
        keys = firsts.drop_null()
        if again := len(keys) - len(keys.unique()):
            raise UserError(
                f'{where}: a value of "{self._column}" comes back after other rows, {again:,} time(s), but a listwise '
                f'loss needs the rows of a request next to each other. Write the log with ORDER BY "{self._column}". '
                "If those are different requests, give each a different key."
            )


def negative_share(job: Job, manifest: Manifest, task: int) -> float:
    """The share of rows that are in requests where the task never happened."""
    reader = Encoder(NO_FEATURES, job.graph, request=job.data.request).reader(manifest)
    counts = [(is_negative(chunk, task).sum(), len(chunk)) for chunk in reader.read(choose_sample(reader).pieces)]
    return float(np.divide(*np.sum(counts, axis=0)))
