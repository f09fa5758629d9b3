"""AUC in bounded memory."""

import numpy as np

MOST_SCORES = 2**18
_SIGN = np.uint32(2**31)


def weighted_auc(scores: np.ndarray, labels: np.ndarray, weights: np.ndarray, most: int = MOST_SCORES) -> float | None:
    """The AUC of rows that are all in memory. A row with a NaN label is ignored."""
    counts, known = ScoreCounts(most), ~np.isnan(labels)
    counts.add(scores[known], labels[known], weights[known].astype(np.float64))
    return counts.auc()


class ScoreCounts:
    """The weight of positives and of negatives at each distinct score.

    It is exact up to `most` distinct scores. Past that, the scores lose as few of their lowest bits as necessary. So
    tiny or close scores are still told apart, and the result does not depend on the order of the rows or on how the
    workers shared them.
    """

    def __init__(self, most: int = MOST_SCORES) -> None:
        self._most = most
        self._dropped_bits = 0
        self._keys: list[np.ndarray] = [np.zeros(0, np.uint32)]
        self._weights = [np.zeros((2, 0))]
        self._size = 0

    def add(self, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        self._append(_sortable(scores), np.stack([weights * labels, weights * (1 - labels)]))

    def merge(self, other: "ScoreCounts") -> None:
        self._dropped_bits = max(self._dropped_bits, other._dropped_bits)
        self._append(np.concatenate(other._keys), np.concatenate(other._weights, axis=1))

    def auc(self) -> float | None:
        self._compact()
        positive, negative = self._weights[0]
        pairs = positive.sum() * negative.sum()
        return float(positive @ (np.cumsum(negative) - negative / 2) / pairs) if pairs else None

    def distinct(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The scores in rising order, and the weights of positives and of negatives at each."""
        self._compact()
        positive, negative = self._weights[0]
        keys = self._keys[0]
        return np.where(keys >= _SIGN, keys ^ _SIGN, ~keys).view(np.float32), positive, negative

    def influences(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """For rows that were added, the derivative of the AUC in each row's weight (DeLong's placement values)."""
        if (auc := self.auc()) is None:
            return np.zeros(len(scores))
        distinct, positive, negative = self.distinct()
        at = np.searchsorted(distinct, scores.astype(np.float32), side="right") - 1
        beaten = (np.cumsum(negative) - negative / 2)[at] / negative.sum()
        beating = 1 - (np.cumsum(positive) - positive / 2)[at] / positive.sum()
        return np.where(labels > 0, (beaten - auc) / positive.sum(), (beating - auc) / negative.sum())

    def _append(self, keys: np.ndarray, weights: np.ndarray) -> None:
        self._keys.append(keys)
        self._weights.append(weights)
        self._size += len(keys)
        if self._size > 2 * self._most:
            self._compact()

    def _compact(self) -> None:
        if len(self._keys) == 1:
            return
        keys = np.concatenate(self._keys)
        order = np.argsort(keys)
        keys = keys[order]
        while np.count_nonzero(np.diff(keys >> self._dropped_bits)) >= self._most:
            self._dropped_bits += 1
        distinct, starts = np.unique(keys >> self._dropped_bits << self._dropped_bits, return_index=True)
        weights = np.add.reduceat(np.concatenate(self._weights, axis=1)[:, order], starts, axis=1)
        self._keys, self._weights, self._size = [distinct], [weights], len(distinct)


def _sortable(scores: np.ndarray) -> np.ndarray:
    """Integers that sort as the floats do. Adding zero turns -0.0 into 0.0, with which it ties."""
    bits = (scores.astype(np.float32) + np.float32(0)).view(np.uint32)
    return np.where(bits >= _SIGN, ~bits, bits ^ _SIGN)
