"""A worker's training batches: streamed, padded to one of a few shapes, and packed, all in the background."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import isqrt

import numpy as np

from funnelrank.embeddings.packing import Hints, Packed, Shape
from funnelrank.features.batch import Batch
from funnelrank.features.encoder import Encoder
from funnelrank.inference.network import Network
from funnelrank.runs.folder import Setup
from funnelrank.stream.pool import streaming
from funnelrank.stream.rows import sampled, training_rows
from funnelrank.stream.schedule import Schedule
from funnelrank.workers.lockstep import Offer, lockstep

_SHORTEST_HISTORY = 16
_DEVIATIONS = 4


class Feeder:
    def __init__(self, setup: Setup, network: Network, hints: Hints | None) -> None:
        job, workers = setup.job, network.team.size
        self._setup, self._network, self._packer, self._hints = setup, network, network.tables.packer, hints
        self._encoder = Encoder(setup.encoding, job.graph, job.data.weight)
        slots = -(-setup.order.span // workers)
        self._most_rows = setup.train.rows if setup.order.request else min(slots, setup.train.rows)
        usual = -(-job.train.batch_size // workers)
        # The size of a sampled batch varies by about its square root. A batch of whole requests gets the same room.
        self._usual_rows = -(-(usual + _DEVIATIONS * isqrt(usual)) // 16) * 16

    @contextmanager
    def batches(
        self, schedule: Schedule, steps: range, is_due: Callable[[], bool]
    ) -> Iterator[Iterator[Offer[Packed]]]:
        """Each batch's counts are its rows, each task's total row weight, and each task's orphans before sampling."""
        team, reader = self._network.team, self._encoder.reader(self._setup.train)
        rows = partial(training_rows, reader, schedule, steps, team.rank, team.size, self._setup.job.thinning)
        with streaming(rows, self._network.threads, self._offer) as offers:
            yield map(self._settled, lockstep(team, offers, self._offer([]), is_due))

    def _offer(self, runs: list[Batch]) -> Offer[Packed]:
        batch = sampled(read := self._encoder.join(runs))
        counts = np.concatenate([[len(batch)], self._network.objective.weights(batch), read.orphan.sum(axis=0)])
        return Offer(self._packer.pack(batch, shape := self._shape(batch), self._hints), shape, counts)

    def _shape(self, batch: Batch) -> Shape:
        """Sizes double, and all the histories' together, so that a run has few shapes, and most have one."""
        rows, *lengths = self._packer.least_shape(batch)
        length = _doubled(_SHORTEST_HISTORY, max(lengths, default=1))
        histories = (min(length, each.max_length) for each in self._packer.histories)
        return min(_doubled(self._usual_rows, rows), self._most_rows), *histories

    def _settled(self, agreed: Offer[Packed]) -> Offer[Packed]:
        if (packed := agreed.batch).shape != agreed.shape:
            packed = self._packer.pack(packed.batch, agreed.shape, self._hints)
        packed.set_totals(agreed.counts[1 : 1 + packed.batch.tasks])
        return agreed._replace(batch=packed)


def _doubled(size: int, needed: int) -> int:
    return size << (-(-needed // size) - 1).bit_length()
