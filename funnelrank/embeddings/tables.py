"""The embedding layer. While one batch is computed, the next is copied to the device and its ids are exchanged."""

from collections.abc import Container, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from funnelrank.embeddings.collections import COUNTS, POOLED, Collections
from funnelrank.embeddings.lookup import Lookup
from funnelrank.embeddings.packing import Packed, Packer
from funnelrank.embeddings.sharded import ShardedTables
from funnelrank.embeddings.shards import Shard, fill
from funnelrank.embeddings.whole import WholeTables
from funnelrank.features.encoding import Encoding
from funnelrank.job.schema import Job
from funnelrank.stream.requests import listwise_column
from funnelrank.workers.team import Team


class Request(NamedTuple):
    """One batch whose ids are being exchanged. The lists have an entry for each collection."""

    packed: Packed
    words: Tensor
    places: list[Tensor]
    exchanges: list[Iterator[tuple[Any, ...]]]
    """Each yields three times. The last value is the arguments of `look_up`."""


class Tables:
    """Every worker makes the same calls, in the same order, with batches of the same shape."""

    def __init__(
        self, job: Job, encoding: Encoding, plan: Any, team: Team, device: torch.device, by_item: bool
    ) -> None:
        """`device` is where the tables are, which need not be the team's."""
        self.encoding, self._seed, self._rate = encoding, job.run.seed, job.embeddings.lr
        self._team, self._device, is_on_gpu = team, device, team.device.type == "cuda"
        collections = Collections(job, encoding, by_item)
        self._collections = list(collections.features)
        self.packer = Packer(encoding, collections, is_pinned=is_on_gpu, has_requests=bool(listwise_column(job)))
        group = team.group if device.type == "cuda" else team.host_group
        self._backend = (
            WholeTables(job, collections, device)
            if is_whole(job, team)
            else ShardedTables(job, collections, plan, group, device)
        )
        self._stream = torch.cuda.Stream(team.device) if is_on_gpu else None

    def initialise(self, but: Container[str] = ()) -> None:
        for shard in self.weights():
            if (table := shard.name.removeprefix("table/")) not in but:
                fill(shard, table, self._seed)
        for shard in self.counts():
            shard.tensor.zero_()

    def weights(self) -> list[Shard]:
        return [each for each in self._backend.weights() if each.name.startswith("table/")]

    def counts(self) -> list[Shard]:
        return [each for each in self._backend.weights() if each.name.startswith(f"{COUNTS}/")]

    def optimizer_state(self) -> list[Shard]:
        """Adagrad's sums of squares. SGD has none."""
        return list(self._backend.optimizer_state())

    def set_learning_rate(self, rate: float) -> None:
        if rate != self._rate:
            self._backend.set_learning_rate(rate)
            self._rate = rate

    def request(self, packed: Packed) -> Request:
        """Starts copying a batch and exchanging its ids.

        That does not depend on the weights, so it can be a step ahead.
        """
        with self._on_copy_stream():
            words, *parts = packed.buffer.to(self._device, non_blocking=True).split_with_sizes(packed.sizes)
            jagged = zip(self._collections, parts[::3], parts[1::3], strict=True)
            sent = [self._backend.send(collection, ids, lengths, packed.counts) for collection, ids, lengths in jagged]
            request = Request(packed, words.to(self._team.device, non_blocking=True), parts[2::3], sent)
        self.advance(request)
        return request

    def advance(self, request: Request) -> None:
        """Starts the exchanges' next round.

        The second round blocks the host, so call this once the GPU has work queued.
        """
        with self._on_copy_stream():
            for exchange in request.exchanges:
                next(exchange)

    def lookup(self, request: Request) -> Lookup:
        team, shape = self._team, request.packed.shape
        arrived = zip(self._collections, self._arrived(request), strict=True)
        coming = [self._backend.look_up(collection, *ids) for collection, ids in arrived]
        team.clock.charge("lookup")
        results = [wait() for wait in coming]
        team.clock.charge("exchange" if team.size > 1 else "lookup")
        order, vectors = {}, {}
        for collection, (names, found), places in zip(self._collections, results, request.places, strict=True):
            if collection in POOLED:
                order[collection] = names
            else:
                slots = shape[0] * sum(self.packer.slots(collection, shape).values())
                found = found.new_zeros(slots, found.shape[1]).index_add_(0, places, found)
            vectors[collection] = found.to(team.device)
        return Lookup(shape, request.packed.batch.tasks, order, request.words, vectors)

    def _arrived(self, request: Request) -> list[tuple[Any, ...]]:
        with self._on_copy_stream():
            arrived = [list(exchange)[-1] for exchange in request.exchanges]
        if self._stream:
            main = torch.cuda.current_stream()
            main.wait_stream(self._stream)
            on_gpu = [each for ids in arrived for each in ids] if self._device.type == "cuda" else []
            for each in (request.words, *on_gpu):  # or the allocator would reuse their memory too soon
                each.record_stream(main)
        return arrived

    def _on_copy_stream(self) -> Any:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()


def is_whole(job: Job, team: Team) -> bool:
    """Whether the tables can bypass TorchRec. Even one worker needs it to manage the cache of `uvm` tables."""
    return team.size == 1 and not (job.embeddings.placement == "uvm" and team.device.type == "cuda")
