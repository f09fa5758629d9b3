"""A number's distribution in training, and where other values lie in it. A server measures its requests against it.

Any ten minutes of traffic have one hour of the day, and one level of each counter, so their distribution is never
training's. What marks a fault, such as another unit, is that values lie far outside training's.
"""

from typing import Self

import numpy as np

from funnelrank.features.stored import Stored

_PERCENTILES = np.arange(1, 100, 2)
_MARGIN = 2.0  # a factor, as a change of unit is
# The rarest of so few values, such as an hour of the night, is still all of the traffic when its time comes.
_FEW_VALUES = 32


class Distribution(Stored):
    """Of a number's sampled values, as they were logged."""

    quantiles: list[float]
    """The percentiles 1, 3, … 99, each of which stands for an equal share of the values."""
    usual: tuple[float, float]
    """The lowest and the highest value that is not rare."""

    @classmethod
    def of(cls, numbers: np.ndarray, whole_range: tuple[float, float]) -> Self:
        """Fits to finite numbers. `whole_range` also has what the earlier runs of a chain of warm starts saw."""
        quantiles = np.percentile(numbers, _PERCENTILES, method="nearest").tolist()
        has_few_values = len(np.unique(numbers)) <= _FEW_VALUES
        return cls(quantiles=quantiles, usual=whole_range if has_few_values else (quantiles[0], quantiles[-1]))

    def ranks(self, numbers: np.ndarray) -> np.ndarray:
        """Returns the share of training's values below each number. A tie counts half, so training's mean is 0.5."""
        quantiles = np.array(self.quantiles)
        below = quantiles.searchsorted(numbers, "left")
        not_above = quantiles.searchsorted(numbers, "right")
        return np.asarray((below + not_above) / (2 * len(quantiles)))

    def is_outlying(self, numbers: np.ndarray) -> np.ndarray:
        """Returns whether each number lies beyond the usual values by more than the margin."""
        low, high = self.usual
        return (numbers < min(low / _MARGIN, low * _MARGIN)) | (numbers > max(high / _MARGIN, high * _MARGIN))
