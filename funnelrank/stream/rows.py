"""One worker's rows, step by step."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Generic, TypeVar

import numpy as np
import pyarrow as pa

from funnelrank.features.batch import Batch
from funnelrank.parquet.manifest import Piece, cut
from funnelrank.parquet.reader import Reader
from funnelrank.seeds import derive_seed
from funnelrank.stream.pool import Pool
from funnelrank.stream.schedule import Lane, Order, Schedule, Segment, share

Chunk = TypeVar("Chunk", pa.RecordBatch, Batch)
_DROPPED = -1.0
_FEWEST_ROWS_FOR_A_THREAD = 2**15
Thinning = tuple[int, float]
"""For negative sampling: `Job.thinning`."""


class Rows(Generic[Chunk]):
    """Hands out a stream of chunks in runs of any length."""

    def __init__(self, chunks: Iterator[Chunk]) -> None:
        self._chunks: Iterator[Chunk] = chunks
        self._held: Chunk | None = None
        self._start = 0

    def take(self, count: int) -> list[Chunk]:
        runs = []
        while count:
            chunk = next(self._chunks) if self._held is None else self._held
            left = len(chunk) - self._start
            taken = min(count, left)
            runs.append(chunk.slice(self._start, taken))
            self._held, self._start = (chunk, self._start + taken) if taken < left else (None, 0)
            count -= taken
        return runs


def training_rows(
    reader: Reader[Batch],
    schedule: Schedule,
    steps: range,
    worker: int,
    workers: int,
    thinning: Thinning | None,
    pool: Pool,
) -> Iterator[list[Batch]]:
    """For each step, this worker's slice of the global batch, which may be empty, and has yet to be `sampled`.

    A lane holds the window that it is handing out, and the one that the pool is making. Threads that have no lane
    of their own help another with its chunks, within the rows of one more window.
    """
    order, span = schedule.order, schedule.order.span
    slots = share(span, worker, workers)
    for segment, wanted in schedule.segments(steps.start, steps.stop):
        lanes = schedule.lanes(segment, slots)
        at_once = min(-(-pool.threads // max(len(lanes), 1)), order.window // _FEWEST_ROWS_FOR_A_THREAD)

        def read(pieces: list[Piece], at_once: int = at_once) -> Iterator[Batch]:
            return pool.spread(reader.decode(pieces, order.window // max(at_once, 1)), at_once)

        streams = [
            Rows(pool.ahead(_windows(read, order, segment, lane, wanted.start * len(lane.slots), thinning)))
            for lane in lanes
        ]
        whole = [_parts(lane.slots, slots, span) for lane in lanes]
        for step in wanted:
            left = segment.rows - step * span
            parts = whole if left >= span else [_parts(lane.slots, slots, left) for lane in lanes]
            runs = []
            for rows, (before, mine, after) in zip(streams, parts, strict=True):
                rows.take(before)
                runs += rows.take(mine)
                rows.take(after)
            yield runs


def _parts(lane: range, worker: range, filled: int) -> tuple[int, int, int]:
    """How many of a lane's slots, among a batch's first `filled`, are before a worker's, its own, and after them."""
    stop = max(min(lane.stop, filled), lane.start)
    first, last = (min(max(edge, lane.start), stop) for edge in (worker.start, worker.stop))
    return first - lane.start, last - first, stop - last


def _windows(
    read: Callable[[list[Piece]], Iterator[Batch]],
    order: Order,
    segment: Segment,
    lane: Lane,
    start: int,
    thinning: Thinning | None,
) -> Iterator[Batch]:
    """A lane's rows from `start` on, shuffled a window at a time."""
    total = sum(piece.rows for piece in lane.pieces)
    # Each lane's first window has another length, so that the lanes do not all run dry at one step.
    first = max(order.window * (lane.number + 1) // order.lanes, 1) if total > order.window else total
    edges = range(first, total, order.window)
    rows = None
    for number, (low, high) in enumerate(zip(chain([0], edges), chain(edges, [total]), strict=True)):
        if high <= start:
            continue
        rows = rows or Rows(read(cut(lane.pieces, low, total)))
        random = np.random.default_rng(
            derive_seed(order.seed, "window", segment.epoch, segment.number, lane.number, number)
        )
        size, done = high - low, max(start - low, 0)
        window = Batch.join(
            rows.take(size), np.arange(size) if order.kind == "as_written" else random.permutation(size)
        )
        if thinning:  # a kept negative stands in for the dropped ones by its weight, so every task learns its true rate
            task, rate = thinning
            negative = window.joint[:, task] == 0
            window.weight[negative] /= np.float32(rate)
            window.weight[negative & (random.random(size) >= rate)] = _DROPPED
        yield window.slice(done, size - done)


def sampled(batch: Batch) -> Batch:
    """Without the rows that negative sampling has marked."""
    return batch if (kept := batch.weight != _DROPPED).all() else batch.take(np.flatnonzero(kept))


def scoring_rows(
    reader: Reader[Batch], pieces: list[Piece], batch_size: int, worker: int, workers: int, pool: Pool
) -> Iterator[list[Batch]]:
    """This worker's contiguous share of the pieces, in order, and in as many steps as any other's."""
    total = sum(piece.rows for piece in pieces)
    mine = share(total, worker, workers)
    rows = Rows(pool.spread(reader.decode(cut(pieces, mine.start, mine.stop)), pool.threads))
    for done in range(0, -(-total // workers), batch_size):
        yield rows.take(min(batch_size, max(len(mine) - done, 0)))
