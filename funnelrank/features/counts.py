"""Which features have counts: for each value, how many rows had it, and the sum of each task's labels on them.

A rare id's embedding learns slowly and then overfits, while its counts tell at once what little is known of it.
"""

from functools import cached_property

import numpy as np
from pydantic import Field

from funnelrank.features.batch import Batch
from funnelrank.features.hashing import splitmix64
from funnelrank.features.keymaps import MISSING, Stored


class Counted(Stored):
    """One feature's table of counts."""

    rows: int
    value: int | None = None
    """A number is counted by its exact value, which has this place among a batch's `values`. Keys are counted by their
    row in the feature's own table."""
    damping: float = 0.0
    """A key that was counted n times has its embedding scaled by n / (n + damping)."""


class Counts(Stored):
    features: dict[str, Counted] = Field(default_factory=dict)
    tasks: list[str] = Field(default_factory=list)
    """Sorted. A row of counts has each task's weight of rows, then each task's sum of labels, then padding."""
    unit: float = 1.0
    """The mean weight of a row, which counts as one."""

    @property
    def width(self) -> int:
        """FBGEMM's kernels work on four floats at a time."""
        return -(-2 * len(self.tasks) // 4) * 4

    @cached_property
    def _numbers(self) -> tuple[list[int], list[int], np.ndarray]:
        found = [(at, each) for at, each in enumerate(self.features.values()) if each.value is not None]
        rows = np.array([each.rows for _, each in found], np.uint64)[:, None]
        return [at for at, _ in found], [each.value or 0 for _, each in found], rows

    def ids(self, batch: Batch) -> np.ndarray:
        """[features, rows]: each one's row of its table, or MISSING."""
        ids = batch.ids[[batch.singles[name] for name in self.features]]
        places, values, rows = self._numbers
        if places:
            hashes = splitmix64((batch.numbers[values] + 0).view(np.uint32).astype(np.uint64))  # -0 becomes 0
            ids[places] = np.where(ids[places] == MISSING, MISSING, (hashes % rows).astype(np.int32))
        return ids
