"""Keeps the workers' batches in step. One small exchange before each settles what they must agree on."""

from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from funnelrank.errors import Error
from funnelrank.features.batch import Batch, collate
from funnelrank.features.block import Block
from funnelrank.features.encoding import Encoder
from funnelrank.stream.prefetch import read_ahead
from funnelrank.workers.team import Team

_BATCHES_AHEAD = 8


@dataclass(frozen=True)
class Turn:
    batch: Batch
    """Padded to the size of the largest worker's."""
    rows: int
    """On all workers."""
    totals: np.ndarray
    """What `count` gave, summed over the workers."""
    stop: bool


def batches_ahead(
    stream: Generator[list[pa.RecordBatch] | list[Block], None, None], encoder: Encoder
) -> AbstractContextManager[Iterator[Batch]]:
    def collated() -> Generator[Batch, None, None]:
        with closing(stream):
            yield from (collate(runs, encoder) for runs in stream)

    return read_ahead(collated(), _BATCHES_AHEAD)


def lockstep(
    team: Team,
    batches: Iterator[Batch],
    encoder: Encoder,
    count: Callable[[Batch], np.ndarray] = lambda _: np.zeros(0),
) -> Iterator[Turn]:
    """Every worker must have as many batches. If one fails, all raise its error."""
    while True:
        failure = None
        try:
            batch = next(batches)
        except StopIteration:
            return
        except Error as error:
            batch, failure = collate([], encoder), error
        mine = np.array([failure is not None, team.stop.is_set(), batch.rows, *count(batch)], np.float64)
        team.clock.charge("data")
        everyone = team.gather(mine)
        failed, stop, rows = everyone[:, :3].T
        if failed.any():
            team.agree_on(failure)
        size = max(int(rows.max()), 1)
        yield Turn(batch.padded(size), int(rows.sum()), everyone[:, 3:].sum(axis=0), bool(stop.any()))
