"""One worker's rows, step by step."""

from collections.abc import Generator, Iterator
from itertools import chain
from typing import Generic, TypeVar

import numpy as np
import pyarrow as pa

from funnelrank.features.block import Block
from funnelrank.features.labels import joint_column
from funnelrank.job.sources import NegativeSampling
from funnelrank.parquet.manifest import Piece, cut
from funnelrank.parquet.reader import Reader
from funnelrank.seeds import derive_seed
from funnelrank.stream.schedule import Lane, Schedule, Segment, share

Chunk = TypeVar("Chunk", pa.RecordBatch, Block)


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
    reader: Reader,
    schedule: Schedule,
    steps: range,
    worker: int,
    workers: int,
    sampling: NegativeSampling | None = None,
) -> Generator[list[Block], None, None]:
    """For each step, this worker's slice of the global batch, which may be empty. `sampling` needs weights."""
    span = schedule.order.span
    slots = share(span, worker, workers)
    for segment, wanted in schedule.segments(steps.start, steps.stop):
        lanes = schedule.lanes(segment, slots)
        streams = [
            Rows(_windows(reader, schedule, segment, lane, wanted.start * len(lane.slots), sampling)) for lane in lanes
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
            yield [each.filter("sampled") for each in runs] if sampling else runs


def _parts(lane: range, worker: range, filled: int) -> tuple[int, int, int]:
    """How many of a lane's slots, among a batch's first `filled`, are before a worker's, its own, and after them."""
    stop = max(min(lane.stop, filled), lane.start)
    first, last = (min(max(edge, lane.start), stop) for edge in (worker.start, worker.stop))
    return first - lane.start, last - first, stop - last


def _windows(
    reader: Reader,
    schedule: Schedule,
    segment: Segment,
    lane: Lane,
    start: int,
    sampling: NegativeSampling | None,
) -> Iterator[Block]:
    """A lane's rows from `start` on, shuffled a window at a time."""
    order, total = schedule.order, sum(piece.rows for piece in lane.pieces)
    # Each lane's first window has another length, so that the lanes do not all run dry at one step.
    first = max(order.window * (lane.number + 1) // order.lanes, 1) if total > order.window else total
    edges = range(first, total, order.window)
    rows = None
    for number, (low, high) in enumerate(zip(chain([0], edges), chain(edges, [total]), strict=True)):
        if high <= start:
            continue
        rows = rows or Rows(reader.read(cut(lane.pieces, low, total), order.window))
        random = np.random.default_rng(
            derive_seed(order.seed, "window", segment.epoch, segment.number, lane.number, number)
        )
        size, done = high - low, max(start - low, 0)
        window = Block.of(rows.take(size), np.arange(size) if order.kind == "as_written" else random.permutation(size))
        if sampling:
            _sample_negatives(window, sampling, random)
        yield window.slice(done, size - done)


def _sample_negatives(rows: Block, sampling: NegativeSampling, random: np.random.Generator) -> None:
    """A kept negative stands in for the dropped ones by its weight, so every task learns its true rate."""
    negative = rows[joint_column(sampling.task, rows.places)] == 0
    rows["weight"][negative] /= np.float32(sampling.rate)
    sampled = ~negative | (random.random(len(rows)) < sampling.rate)
    rows.append("sampled", pa.array(sampled))


def scoring_rows(
    reader: Reader, pieces: list[Piece], batch_size: int, worker: int, workers: int
) -> Generator[list[pa.RecordBatch], None, None]:
    """This worker's contiguous share of the pieces, in order, and in as many steps as any other's."""
    total = sum(piece.rows for piece in pieces)
    mine = share(total, worker, workers)
    rows = Rows(reader.read(cut(pieces, mine.start, mine.stop)))
    for done in range(0, -(-total // workers), batch_size):
        yield rows.take(min(batch_size, max(len(mine) - done, 0)))
