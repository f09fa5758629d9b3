"""The earlier names of `loading`'s functions."""

from collections.abc import Sequence

from funnelrank.checkpoint import loading
from funnelrank.embeddings.shards import Shard
from funnelrank.storage import Location
from funnelrank.workers.team import Team


def load(shards: Sequence[Shard], folder: Location, team: Team | None) -> None:
    loading.load(shards, folder, team) if team else loading.StoredTensors(folder).fill(shards)


def shapes(folder: Location) -> dict[str, tuple[int, ...]]:
    return loading.StoredTensors(folder).shapes
