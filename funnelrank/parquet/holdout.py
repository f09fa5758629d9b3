"""A share of a dataset's rows, held out for validation.

The rows are numbered through all the files. The held-out ones lie in short runs, one in each equal stretch of the data.
So they come from all parts of it, few requests are cut in two, and validation decodes only some row groups of a large
log. The runs depend on the number of rows and the share alone.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

_FEWEST_RUNS, _MOST_RUNS, _ROWS_IN_A_RUN = 64, 4096, 128
# Each run costs decoding the row group that it lies in.
_LARGE_LOG, _MOST_RUNS_IN_A_LARGE_LOG = 2**26, 256


@dataclass(frozen=True)
class Side:
    """The held-out rows, or else all the others."""

    total: int
    share: float
    is_held_out: bool

    @cached_property
    def _runs(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each of this side's runs starts; and the side's rows before each run, and after the last."""
        held = max(int(self.total * self.share), 1)
        most = _MOST_RUNS_IN_A_LARGE_LOG if self.total > _LARGE_LOG else _MOST_RUNS
        runs = min(max(held // _ROWS_IN_A_RUN, _FEWEST_RUNS), most, held)
        edges = np.arange(runs + 1) * self.total // runs
        lengths = np.diff(np.arange(runs + 1) * held // runs)
        # At one place in every stretch, the runs would meet the same part of each equal file.
        places = np.arange(1, runs + 1) ** 2 * (5**0.5 - 1) / 2 % 1
        starts = edges[:-1] + (places * (np.diff(edges) - lengths + 1)).astype(np.int64)
        stops = starts + lengths
        if not self.is_held_out:
            starts, stops = np.append(0, stops), np.append(starts, self.total)
        return starts, np.append(0, np.cumsum(stops - starts))

    def count_before(self, rows: np.ndarray) -> np.ndarray:
        """How many of this side's rows come before each of these rows of the whole dataset."""
        starts, before = self._runs
        run = np.maximum(np.searchsorted(starts, rows, "right") - 1, 0)
        return np.asarray(np.clip(before[run] + rows - starts[run], before[run], before[run + 1]))

    def row_at(self, place: int) -> int:
        """The row of the whole dataset that has `place` of this side's rows before it."""
        starts, before = self._runs
        run = np.searchsorted(before, place, "right") - 1
        return int(starts[run] + place - before[run])
