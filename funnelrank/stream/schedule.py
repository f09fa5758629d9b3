"""Which rows make up which batch: a function of the manifest, the seed and the step alone.

An epoch is one segment, or one for each partition. A segment's row groups are permuted, laid end
to end and cut into lanes. A batch has `span` slots, and each lane fills a fixed run of them, step
after step; the segment's last batch fills only some of them.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from funnelrank.errors import UserError
from funnelrank.features.encoding import Encoding
from funnelrank.features.keymaps import Stored
from funnelrank.job.schema import Job
from funnelrank.job.sources import MAX_LANES
from funnelrank.parquet.manifest import Manifest, Piece, cut
from funnelrank.seeds import derive_seed
from funnelrank.stream.requests import Requests, listwise_column, negative_share
from funnelrank.stream.sorting import row_cells, sorted_by

log = logging.getLogger(__name__)
# A cut inside a row group costs decoding half of it twice, on average.
_GROUPS_IN_A_LANE = 4
# An open lane costs a reader's buffers, so only a job that may have many workers gets many.
_LANES_FOR_ANY_JOB = 8
_ROWS_IN_A_LANE = 2**20
_SLOTS_IN_A_LANE = 64
_SHUFFLE_ROWS = 2**18
_SHUFFLE_CELLS = 2**24
_SHUFFLE_BATCHES = 16


class Order(Stored):
    """What fixes the order of the rows. It is stored with the run."""

    kind: Literal["shuffled", "by_partition", "as_written"]
    seed: int
    span: int
    """The rows read for a step. With negative sampling, about a batch of them are kept."""
    lanes: int
    window: int
    """The rows of one lane that are shuffled together."""
    on_disk: bool = False
    """Each lane's windows are then mixed with one another."""
    request: str | None = None
    """The column whose runs of one value stay whole."""
    even_last_batch: bool = False
    """A short batch takes its rows from all the lanes, and not from the first ones, which may be unlike the rest."""

    def filled(self, slot: int, rows: int) -> int:
        """How many of the slots before this one are filled, when a segment has `rows` left."""
        return min(slot, slot * rows // self.span if self.even_last_batch else rows)


@dataclass(frozen=True)
class Lane:
    number: int
    slots: range
    pieces: list[Piece]


@dataclass(frozen=True)
class Segment:
    epoch: int
    number: int
    rows: int
    steps: int
    pieces: list[Piece]


def share(total: int, part: int, parts: int) -> range:
    """One of `parts` contiguous, near-equal shares of `total`."""
    return range(total * part // parts, total * (part + 1) // parts)


class Schedule:
    def __init__(self, manifest: Manifest, order: Order) -> None:
        self.order = order
        self._segments = _segments(manifest, order.kind)
        self._rows = [sum(piece.rows for piece in pieces) for pieces in self._segments]
        self._steps = [-(-rows // order.span) for rows in self._rows]
        self.steps_per_epoch = sum(self._steps)

    def segments(self, start: int, stop: int) -> Iterator[tuple[Segment, range]]:
        """The segments that steps `start` to `stop` fall in, each with those of its own steps."""
        epoch = start // self.steps_per_epoch
        first = epoch * self.steps_per_epoch
        while first < stop:
            for number, (pieces, rows, steps) in enumerate(zip(self._segments, self._rows, self._steps, strict=True)):
                if wanted := range(max(start - first, 0), min(stop - first, steps)):
                    yield Segment(epoch, number, rows, steps, pieces), wanted
                first += steps
            epoch += 1

    def lanes(self, segment: Segment, slots: range) -> list[Lane]:
        """The lanes that fill any of these slots."""
        order, pieces = self.order, segment.pieces
        if order.kind != "as_written":
            random = np.random.default_rng(derive_seed(order.seed, "groups", segment.epoch, segment.number))
            pieces = [pieces[at] for at in random.permutation(len(pieces))]
        whole_steps, last_batch = divmod(segment.rows, order.span)

        def rows_before(slot: int) -> int:
            return whole_steps * slot + order.filled(slot, last_batch)

        runs = (share(order.span, number, order.lanes) for number in range(order.lanes))
        return [
            Lane(number, run, cut(pieces, rows_before(run.start), rows_before(run.stop)))
            for number, run in enumerate(runs)
            if max(run.start, slots.start) < min(run.stop, slots.stop)
        ]


def choose_order(job: Job, manifest: Manifest, encoding: Encoding) -> Order:
    data, span = job.data, job.train.batch_size
    if data.order == "by_partition" and not manifest.partition_types:
        raise UserError("data.order: by_partition needs Hive partitions, which are folders such as dt=2026-05-01.")
    lanes = 1 if data.order == "as_written" else data.lanes or default_lanes(manifest, data.order, span)
    if request := listwise_column(job):
        Requests(manifest, request).require_adjacent()
    if job.thinning:
        task, rate = job.thinning
        negatives = negative_share(job, manifest, task) if request else encoding.negative_shares[job.graph.names[task]]
        span = round(span / (1 - negatives * (1 - rate)))
    rows = max(_SHUFFLE_ROWS, _SHUFFLE_BATCHES * job.train.batch_size)
    shuffled = data.shuffle_rows or min(rows, _SHUFFLE_CELLS * rows // _SHUFFLE_ROWS // row_cells(encoding))
    window = max(shuffled // lanes, 1)
    return Order(
        kind=data.order,
        seed=job.run.seed,
        span=span,
        lanes=lanes,
        window=window,
        on_disk=_needs_disk(job, manifest, encoding, lanes, window),
        request=request,
        even_last_batch=True,
    )


def _needs_disk(job: Job, manifest: Manifest, encoding: Encoding, lanes: int, window: int) -> bool:
    rows, largest = max((sum(piece.rows for piece in each), each) for each in _segments(manifest, job.data.order))
    if job.data.order == "as_written" or rows <= lanes * window:
        return False
    if job.data.shuffle_on_disk is not None:
        return job.data.shuffle_on_disk
    if column := sorted_by(job, encoding, manifest, largest, lanes, window):
        log.info('data.train is sorted or grouped by "%s", so its rows are shuffled on disk.', column)
    return column is not None


def default_lanes(manifest: Manifest, kind: str, batch_size: int) -> int:
    """A power of two, so that the usual numbers of workers share no lane."""
    sizes = np.array([piece.rows for piece in manifest.pieces()], np.float64)
    typical_group = (sizes**2).sum() / sizes.sum()  # the size of the group that a random row is in
    segment_rows = manifest.rows / len(_segments(manifest, kind))
    most = min(
        MAX_LANES,
        batch_size,
        segment_rows / typical_group / _GROUPS_IN_A_LANE,
        max(_LANES_FOR_ANY_JOB, min(manifest.rows / _ROWS_IN_A_LANE, batch_size / _SLOTS_IN_A_LANE)),
    )
    return 1 << (max(int(most), 1).bit_length() - 1)


def _segments(manifest: Manifest, kind: str) -> list[list[Piece]]:
    return manifest.partitions() if kind == "by_partition" else [manifest.pieces()]
