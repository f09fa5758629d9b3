"""Measures the numbers in requests against their distributions in training.

A request only leaves its columns here. They are measured when the metrics are flushed, ten times a second, if no later
request has replaced them. The tallies are sums, so they add up over workers, over servers and across a reload.
"""

from collections import deque
from collections.abc import Iterator, Mapping

import numpy as np

from funnelrank.features.batch import Columns
from funnelrank.features.distribution import Distribution
from funnelrank.parquet.columns import as_numbers

DRIFT_METRICS = {
    "number_values_total": ("feature", "Values of the number that were compared with training's."),
    "number_rank_sum_total": ("feature", "The sum of their ranks among training's values, each from 0 to 1."),
    "number_outlying_total": ("feature", "Those that lay far outside training's values."),
    "number_rank_mean": ("feature", "The mean rank since the server started. It is 0.5 in training."),
    "number_outlying_ratio": ("feature", "The share of outlying values, since the server started."),
}


class DriftSampler:
    """Holds a worker's latest request. Any thread may call either method."""

    def __init__(self) -> None:
        self._latest: deque[tuple[Mapping[str, Distribution], Columns]] = deque(maxlen=1)

    def offer(self, distributions: Mapping[str, Distribution], columns: Columns | None) -> None:
        """Keeps a request's columns, with the distributions of the bundle that scored it."""
        if columns is not None:
            self._latest.append((distributions, columns))

    def take_tallies(self) -> Iterator[tuple[str, str, float]]:
        """Yields what the latest request adds to each counter, as the counter, the feature and the amount."""
        try:
            distributions, columns = self._latest.pop()
        except IndexError:
            return
        for feature, distribution in distributions.items():
            numbers = as_numbers(feature, columns[feature])
            numbers = numbers[~np.isnan(numbers)]
            yield "number_values_total", feature, len(numbers)
            yield "number_rank_sum_total", feature, float(distribution.ranks(numbers).sum())
            yield "number_outlying_total", feature, int(distribution.is_outlying(numbers).sum())
