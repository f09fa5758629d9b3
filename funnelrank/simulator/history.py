"""Histories that follow a passing interest, which nothing else in the row reveals."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from funnelrank.simulator.draws import list_column
from funnelrank.simulator.population import Population

EMPTY = 0.08  # share of rows with no history
ON_TARGET = 0.3  # share of rows whose interest is set to the candidate's group
FOCUS = 0.85  # share of events that follow the interest
DECAY = 0.95  # an event's weight, against that of the event after it


@dataclass(frozen=True)
class Past:
    ids: pa.Array  # lists, oldest first
    times: pa.Array  # lists of Unix seconds, rising, all before the row's time
    group: np.ndarray  # [rows, longest]
    weight: np.ndarray  # [rows, longest]; larger for recent events; a row sums to 1, or to 0 if empty
    idle: np.ndarray  # seconds since the last event; infinite if empty

    def share_in(self, group: np.ndarray) -> np.ndarray:
        """For each row, the share of its history that lies in the group given for it."""
        return (self.weight * (self.group == group[:, None])).sum(axis=1)

    def mean_of(self, effect: np.ndarray) -> np.ndarray:
        """For each row, the mean over its history of an effect that each group has."""
        return (self.weight * effect[self.group]).sum(axis=1)


def draw_history(
    rng: np.random.Generator,
    items: Population,
    candidate: np.ndarray,
    time: np.ndarray,
    *,
    longest: int,
    typical_gap: int,
) -> Past:
    rows = len(candidate)
    length = np.where(rng.random(rows) < EMPTY, 0, rng.integers(1, longest + 1, rows))
    age = np.arange(longest)[::-1]  # the last slot is the newest
    present = age < length[:, None]  # [rows, longest]

    # Both sources of the interest follow popularity, so the history alone cannot tell them apart.
    interest = items.group[np.where(rng.random(rows) < ON_TARGET, candidate, items.draw(rng, rows))]
    stray = items.group[items.draw(rng, present.size)].reshape(present.shape)
    group = np.where(rng.random(present.shape) < FOCUS, interest[:, None], stray)

    gap = 1 + rng.exponential(typical_gap, present.shape).astype(np.int64)  # to the next event
    before = gap[:, ::-1].cumsum(axis=1)[:, ::-1]

    weight = present * DECAY**age
    return Past(
        ids=list_column(items.ids[items.draw_from(rng, group)], present),
        times=list_column(time[:, None] - before, present),
        group=group,
        weight=weight / np.maximum(weight.sum(axis=1, keepdims=True), 1),
        idle=np.where(length > 0, gap[:, -1], np.inf),
    )
