"""One worker's rows, step by step."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise, tee
from math import ceil
from typing import Generic, TypeVar

import numpy as np
import pyarrow as pa

from funnelrank.features.batch import Batch
from funnelrank.features.keymaps import MISSING
from funnelrank.parquet.manifest import Piece, slice_pieces
from funnelrank.parquet.reader import Reader
from funnelrank.seeds import derive_seed
from funnelrank.stream.disk import shuffle_on_disk
from funnelrank.stream.pool import Pool
from funnelrank.stream.requests import Requests, first_rows, is_negative
from funnelrank.stream.schedule import Lane, Order, Schedule, Segment, share
from funnelrank.stream.windows import Window, shuffled_window

Chunk = TypeVar("Chunk", pa.RecordBatch, pa.Array, Batch, Window)
Read = Callable[[Iterable[Piece]], Iterator[Batch]]
_DROPPED = -1.0
_FEWEST_ROWS_FOR_A_THREAD = 2**15
NegativeSampling = tuple[int, float]
"""The index of the task whose negatives are sampled, and the share of them that is kept."""


class Rows(Generic[Chunk]):
    """Hands out a stream of chunks in runs of any length."""

    def __init__(self, chunks: Iterator[Chunk]) -> None:
        self._chunks: Iterator[Chunk] = chunks
        self._held: Chunk | None = None
        self._start = 0

    def take(self, count: int) -> list[Chunk]:
        runs = []
        while count:
            if self._held is None:
                self._held, self._start = next(self._chunks), 0
            taken = min(count, len(self._held) - self._start)
            runs.append(self._held.slice(self._start, taken))
            self._start += taken
            if self._start == len(self._held):
                self._held = None
            count -= taken
        return runs


def training_rows(
    reader: Reader[Batch],
    schedule: Schedule,
    steps: range,
    rank: int,
    world_size: int,
    negative_sampling: NegativeSampling | None,
    pool: Pool,
    keeps_hidden_ids: bool = False,
) -> Iterator[list[Batch]]:
    """Yields for each step this worker's slice of the global batch. It may be empty, and has yet to be `sampled`.

    A lane holds the window that it is handing out, and the one that the pool is making. Threads that have no lane
    of their own help another with its chunks, within the rows of one more window. `logged_ids` needs
    `keeps_hidden_ids`.
    """
    order = schedule.order
    own_slots = share(order.span, rank, world_size)
    requests = Requests(reader.manifest, order.request) if order.request else None
    for segment, segment_steps in schedule.segments(steps.start, steps.stop):
        lanes = schedule.lanes(segment, own_slots)
        threads_for_a_lane = min(ceil(pool.threads / max(len(lanes), 1)), order.window // _FEWEST_ROWS_FOR_A_THREAD)
        read = partial(_read_in_parallel, reader, pool, threads_for_a_lane, order.window)
        lane_readers = [
            _LaneReader(read, requests, order, segment, lane, negative_sampling, keeps_hidden_ids) for lane in lanes
        ]
        streams = [Rows(pool.prefetch(lane_reader.windows(segment_steps.start))) for lane_reader in lane_readers]

        full_batch = [_split_slots(order, lane.slots, own_slots, order.span) for lane in lanes]
        for step in segment_steps:
            rows_left = segment.rows - step * order.span
            splits = full_batch
            if rows_left < order.span:
                splits = [_split_slots(order, lane.slots, own_slots, rows_left) for lane in lanes]
            runs = []
            for stream, (before, own, after) in zip(streams, splits, strict=True):
                stream.take(before)
                runs += [window.rows for window in stream.take(own) if window.rows]
                stream.take(after)
            yield runs


def _read_in_parallel(
    reader: Reader[Batch], pool: Pool, threads: int, window: int, pieces: Iterable[Piece]
) -> Iterator[Batch]:
    """Reads the pieces in order, while up to `threads` threads encode chunks that together fill one window."""
    chunk_rows = window // max(threads, 1)
    calls = (call for piece in pieces for call in reader.decode([piece], chunk_rows))
    return pool.run_in_order(calls, threads)


def _split_slots(order: Order, lane: range, worker: range, rows_left: int) -> tuple[int, int, int]:
    """Returns how many of a lane's filled slots come before the worker's slots, among them, and after them."""
    edges = (lane.start, max(worker.start, lane.start), min(worker.stop, lane.stop), lane.stop)
    start, first, last, stop = (order.filled_slots_before(edge, rows_left) for edge in edges)
    return first - start, last - first, stop - last


@dataclass(frozen=True)
class _LaneReader:
    read: Read
    requests: Requests | None
    order: Order
    segment: Segment
    lane: Lane
    negative_sampling: NegativeSampling | None
    keeps_hidden_ids: bool

    def windows(self, step: int) -> Iterator[Window]:
        """Returns the lane's shuffled rows, from a step of the segment on."""
        start = step * len(self.lane.slots)
        total = sum(piece.rows for piece in self.lane.pieces)
        count = ceil(total / self.order.window)
        if self.order.on_disk and count > 1:
            return shuffle_on_disk(self._windows(0, total), count, start, partial(self._random, "mixed window"))
        return self._windows(start, total)

    def _windows(self, start: int, total: int) -> Iterator[Window]:
        """Yields the windows that are shuffled in memory, from row `start` of the lane's `total` on."""
        order = self.order
        # Each lane's first window has another length, so that the lanes do not all run dry at one step.
        first = max(order.window * (self.lane.number + 1) // order.lanes, 1) if total > order.window else total
        edges = chain([0], range(first, total, order.window), [total])
        take = None
        for number, (low, high) in enumerate(pairwise(edges)):
            if high <= start:
                continue
            take = take or self._open(low, total)
            random = self._random("window", number)
            size = high - low
            window = shuffled_window(take(size), size, None if order.kind == "as_written" else random)
            if self.negative_sampling and window.rows:
                _mark_dropped_negatives(window.rows, self.negative_sampling, random)
            if order.hidden_ids and window.rows:
                if self.keeps_hidden_ids:
                    _keep_ids(window.rows, order.hidden_ids)
                _hide_ids(window.rows, order.hidden_ids, self._random("hidden ids", number))
            already_used = max(start - low, 0)
            yield window.slice(already_used, size - already_used)

    def _open(self, start: int, stop: int) -> Callable[[int], list[Batch]]:
        """Returns a call that gives the lane's next so many rows, or the whole requests that begin in them."""
        pieces = slice_pieces(self.lane.pieces, start, stop)
        requests = self.requests
        if not requests:
            return Rows(self.read(pieces)).take
        for_rows, for_lengths = tee(requests.begun_in(piece, self.segment.pieces) for piece in pieces)
        rows = Rows(self.read(piece for whole_requests, _ in for_rows for piece in whole_requests))
        request_lengths = Rows(lengths for _, lengths in for_lengths)
        next_number = self.lane.number * self.segment.rows + start

        def take(count: int) -> list[Batch]:
            """Each request gets the number of its first row, which no other request of the segment has."""
            nonlocal next_number
            numbers = np.arange(next_number, next_number + count).repeat(pa.concat_arrays(request_lengths.take(count)))
            next_number += count
            if not len(numbers):
                return []
            batch = Batch.join(rows.take(len(numbers)))
            return [replace(batch, extras={**batch.extras, "request": pa.array(numbers)})]

        return take

    def _random(self, purpose: str, window: int) -> np.random.Generator:
        place = (self.segment.epoch, self.segment.number, self.lane.number, window)
        return np.random.default_rng(derive_seed(self.order.seed, purpose, *place))


def _mark_dropped_negatives(batch: Batch, negative_sampling: NegativeSampling, random: np.random.Generator) -> None:
    """Marks the negatives to drop. The others stand in for them by their weight, so every task learns its true rate."""
    task, rate = negative_sampling
    negative = is_negative(batch, task)
    is_drawn = random.random(len(batch))[first_rows(batch)] < rate
    batch.weight[negative] /= np.float32(rate)
    batch.weight[negative & ~is_drawn] = _DROPPED


def _keep_ids(batch: Batch, features: Iterable[str]) -> None:
    """Copies these features' ids into the batch's extras, where hiding does not reach them."""
    copies = {f"logged/{name}": pa.array(batch.ids[batch.singles[name]].copy()) for name in features}
    batch.extras = {**batch.extras, **copies}


def logged_ids(batch: Batch, feature: str) -> np.ndarray:
    """Returns a feature's ids as they were before any was hidden. Some may be MISSING."""
    if f"logged/{feature}" in batch.extras:
        return np.asarray(batch.extras[f"logged/{feature}"])
    return batch.lists[feature].ids if feature in batch.lists else batch.ids[batch.singles[feature]]


def _hide_ids(batch: Batch, shares: Mapping[str, float], random: np.random.Generator) -> None:
    """Makes each of these features missing on a random share of the rows."""
    for name, hidden_share in shares.items():
        batch.ids[batch.singles[name], random.random(len(batch), np.float32) < hidden_share] = MISSING


def sampled(batch: Batch) -> Batch:
    """Returns the batch without the rows that negative sampling has marked."""
    kept = batch.weight != _DROPPED
    return batch if kept.all() else batch.take(np.flatnonzero(kept))


def scoring_rows(
    reader: Reader[Batch], pieces: list[Piece], batch_size: int, rank: int, world_size: int, pool: Pool
) -> Iterator[list[Batch]]:
    """Yields this worker's contiguous share of the pieces, in order, and in as many steps as any other worker's."""
    total = sum(piece.rows for piece in pieces)
    own = share(total, rank, world_size)
    rows = Rows(pool.run_in_order(reader.decode(slice_pieces(pieces, own.start, own.stop)), pool.threads))
    for done in range(0, ceil(total / world_size), batch_size):
        yield rows.take(min(batch_size, max(len(own) - done, 0)))
