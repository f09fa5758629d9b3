"""Metrics of the order within each list: GAUC, NDCG, MRR, recall and hit rate.

A list is the rows of one group or one request. Tied scores count as their average over all orders.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np


class PerList(NamedTuple):
    """One metric, for each list in which it is defined, in the order of their keys."""

    keys: np.ndarray
    sizes: np.ndarray
    values: np.ndarray
    weights: np.ndarray
    orderable: int
    """How many lists hold different labels. In the other lists, such as those of one row, all orders are equal."""

    @property
    def mean(self) -> float | None:
        return float(np.average(self.values, weights=self.weights)) if len(self.keys) else None

    def influences(self, keys: np.ndarray) -> np.ndarray:
        """For rows with these keys, each one's share of what the mean would gain if its list were there twice."""
        gains = (self.values - (self.mean or 0)) * self.weights / self.weights.sum() / self.sizes
        at = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[at] == keys, gains[at], 0)


class Lists:
    """The rows by list, and within each by falling score. A tie is a run of them with one list and one score."""

    def __init__(self, keys: np.ndarray, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        order = np.lexsort((-scores, keys))
        keys, scores = keys[order], scores[order]
        self._labels, self._weights = labels[order].astype(np.float64), weights[order].astype(np.float64)
        begins_list = _changes(keys)
        begins_tie = begins_list | _changes(scores)
        self._list, self._tie = np.cumsum(begins_list) - 1, np.cumsum(begins_tie) - 1  # [rows]
        self._keys, self._sizes = keys[begins_list], np.bincount(self._list)  # [lists]
        self._rank = np.arange(len(keys)) - np.flatnonzero(begins_list)[self._list]  # [rows], from 0
        self._tie_list, self._tie_rank = self._list[begins_tie], self._rank[begins_tie]  # [ties]
        self._tie_size, self._tie_gain = np.bincount(self._tie), np.bincount(self._tie, self._labels)
        self._gain = self._sum(self._labels)

    def __getitem__(self, metric: str) -> PerList:
        """GAUC is for the lists that have both classes, and weighs each by the sum of its rows' weights.

        The others are for the lists that have a positive label, and weigh each by the mean of its rows' weights.
        """
        name, _, cutoff = metric.partition("@")
        weights = self._sum(self._weights)
        if name == "gauc":
            top, bottom = self._pairs()
        else:
            weights = weights / self._sizes
            fractions = {"ndcg": self._ndcg, "recall": self._recall, "hit": self._hit, "mrr": self._reciprocal_rank}
            top, bottom = fractions[name](int(cutoff or len(self._rank)))
        kept = bottom > 0
        return PerList(self._keys[kept], self._sizes[kept], top[kept] / bottom[kept], weights[kept], self._orderable)

    @cached_property
    def _orderable(self) -> int:
        return int(np.count_nonzero(self._sum(_changes(self._labels) & (self._rank > 0))))

    def _sum(self, by_row: np.ndarray) -> np.ndarray:
        return np.bincount(self._list, by_row)

    def _pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The weight of the pairs of a positive and a negative that are in order, and of all such pairs."""
        positive, negative = self._weights * self._labels, self._weights * (1 - self._labels)
        tied = np.bincount(self._tie, positive)
        above = (self._before(tied) + tied / 2)[self._tie]
        return self._sum(negative * above), self._sum(positive) * self._sum(negative)

    def _ndcg(self, cutoff: int) -> tuple[np.ndarray, np.ndarray]:
        discount = (self._rank < cutoff) / np.log2(self._rank + 2)
        return self._sum(self._expected * discount), self._sum(self._ideal * discount)

    def _recall(self, cutoff: int) -> tuple[np.ndarray, np.ndarray]:
        return self._sum(self._expected * (self._rank < cutoff)), self._gain

    def _hit(self, cutoff: int) -> tuple[np.ndarray, np.ndarray]:
        return self._sum(self._first * (self._rank < cutoff)), self._sum(self._first)

    def _reciprocal_rank(self, _: int) -> tuple[np.ndarray, np.ndarray]:
        return self._sum(self._first / (self._rank + 1)), self._sum(self._first)

    @cached_property
    def _expected(self) -> np.ndarray:
        """The label at each rank, averaged over the orders of its tie."""
        return np.asarray((self._tie_gain / self._tie_size)[self._tie])

    @cached_property
    def _ideal(self) -> np.ndarray:
        return np.asarray(self._labels[np.lexsort((-self._labels, self._list))])

    @cached_property
    def _first(self) -> np.ndarray:
        """The chance that the list's first positive is at each rank.

        It lies in the first tie that has any. With p positives among n rows, it is the first of the last m rows in
        C(m - 1, p - 1) of the C(n, p) arrangements.
        """
        gain = self._tie_gain.astype(np.int64)
        n, p = self._tie_size[self._tie], (gain * (self._before(gain) == 0))[self._tie]
        m = n - (self._rank - self._tie_rank[self._tie])
        log_factorial = np.r_[0, np.cumsum(np.log(np.arange(1, n.max(initial=0) + 1)))]

        def log_choices(among: np.ndarray, chosen: np.ndarray) -> np.ndarray:
            return np.asarray(log_factorial[among] - log_factorial[chosen] - log_factorial[among - chosen])

        chances, at = np.zeros(len(n)), np.flatnonzero((p > 0) & (m >= p))
        chances[at] = np.exp(log_choices(m[at] - 1, p[at] - 1) - log_choices(n[at], p[at]))
        return chances

    def _before(self, by_tie: np.ndarray) -> np.ndarray:
        """For each tie, the sum over the earlier ties of its list."""
        before = np.cumsum(by_tie) - by_tie
        return np.asarray(before - before[self._tie_rank == 0][self._tie_list])


def _changes(values: np.ndarray) -> np.ndarray:
    changes = np.ones(len(values), bool)
    changes[1:] = values[1:] != values[:-1]
    return changes
