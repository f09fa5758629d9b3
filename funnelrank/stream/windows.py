"""A window: the rows of a lane that are shuffled together."""

from dataclasses import dataclass

import numpy as np

from funnelrank.features.batch import Batch
from funnelrank.stream.requests import request_edges


@dataclass(slots=True)
class Window:
    """Rows that fill `slots` slots of batches: one each, unless requests are kept whole.

    Then a slot gets all the rows of the requests that begin in it, and most slots get none.
    """

    rows: Batch | None
    slots: int
    edges: np.ndarray | None = None  # [slots + 1]: the row at which each slot begins

    def __len__(self) -> int:
        return self.slots

    def slice(self, start: int, count: int) -> "Window":
        if self.rows is None or self.edges is None:
            return Window(None if self.rows is None else self.rows.slice(start, count), count)
        edges = self.edges[start : start + count + 1]
        return Window(self.rows.slice(edges[0], edges[-1] - edges[0]), count, edges - edges[0])


def shuffled(runs: list[Batch], slots: int, random: np.random.Generator | None) -> Window:
    """Rows that have a request move with it. With no `random`, they keep their order."""
    permutation = random.permutation if random else np.arange
    if not runs:
        return Window(None, slots)
    if "request" not in runs[0].extras:
        return Window(Batch.join(runs, permutation(slots)), slots)
    batch = Batch.join(runs)
    before = request_edges(batch.extras["request"])
    order = permutation(len(before) - 1)
    lengths = np.diff(before)[order]
    after = np.concatenate([[0], np.cumsum(lengths)])
    rows = np.repeat(before[order] - after[:-1], lengths) + np.arange(len(batch))
    # Whole requests have a few rows more or fewer than the window has slots.
    return Window(batch.take(rows), slots, after[np.searchsorted(after * slots // len(batch), np.arange(slots + 1))])
