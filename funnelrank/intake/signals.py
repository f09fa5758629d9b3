"""How many values a column has, from a sample."""

import numpy as np


def distinct_in_all(counts: np.ndarray, share: float) -> int:
    """Chao and Lin's estimate of the data's distinct values, from each one's count in a `share` of its rows."""
    once, twice = int((counts == 1).sum()), int((counts == 2).sum())
    unseen = once**2 / (2 * twice + once * share / (1 - share)) if once and share < 1 else 0
    return round(len(counts) + unseen)
