"""What a sample of one column says: how many values the data has, and whether it gives a label away.

A column is first reduced to codes: a small whole number for each row, equal where the values are alike.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from funnelrank.evaluation.auc import ScoreCounts
from funnelrank.features.types.number import fit_edges
from funnelrank.parquet.columns import owners

_GIVES_AWAY = 0.99
_BINS = 256
_FEWEST_ROWS = 10
_FEWEST_TELLING_ROWS = 50


@dataclass(frozen=True)
class Leak:
    task: str
    certain: bool
    evidence: str


def key_codes(keys: np.ndarray) -> np.ndarray:
    return np.unique(keys, return_inverse=True)[1]


def number_codes(numbers: np.ndarray) -> np.ndarray:
    """Fine quantile bins, with one for what is missing, and one for zero, which often stands for that."""
    bins = np.searchsorted(fit_edges(numbers[np.isfinite(numbers)], _BINS), numbers)
    return np.where(np.isnan(numbers), 0, np.where(numbers == 0, 1, bins + 2))


def holds_candidate(lengths: np.ndarray, items: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """1 where a history holds the row's own item, as it does if it was joined after the event."""
    rows = owners(lengths)
    return (np.bincount(rows[items == candidates[rows]], minlength=len(lengths)) > 0).astype(np.int64)


def distinct_in_all(counts: np.ndarray, share: float) -> int:
    """Chao and Lin's estimate of the data's distinct values, from each one's count in a `share` of its rows."""
    once, twice = int((counts == 1).sum()), int((counts == 2).sum())
    unseen = once**2 / (2 * twice + once * share / (1 - share)) if once and share < 1 else 0
    return round(len(counts) + unseen)


class Leaks:
    """Finds the columns that alone predict a label too well."""

    def __init__(self, labels: Mapping[str, np.ndarray], later_amounts: Collection[str]) -> None:
        """NaN marks a row that does not count. A label that is not binary is cut at its median.

        `later_amounts` are the amounts that have a parent. An honest feature may settle one, as a price does a spend.
        """
        self._later_amounts = later_amounts
        self._cells: dict[str, np.ndarray] = {}
        for task, values in labels.items():
            if not (counted := ~np.isnan(values)).any():
                continue
            median = np.median(values[counted])
            high = values >= median if median == values[counted].max() else values > median
            if min((high & counted).sum(), (~high & counted).sum()) >= _FEWEST_ROWS:
                half = np.random.default_rng(0).integers(2, size=len(values))
                self._cells[task] = np.where(counted, 2 * half + high, 4)

    def find(self, codes: np.ndarray) -> Leak | None:
        """The clearest leak, if there is one."""
        size, leaks = int(codes.max(initial=0)) + 1, []
        for task, cells in self._cells.items():
            counts = np.bincount(cells * size + codes, minlength=5 * size)[: 4 * size].reshape(2, 2, size)
            if (auc := _held_out_auc(counts)) >= _GIVES_AWAY:
                leaks.append((auc, Leak(task, task not in self._later_amounts, f"alone it has an AUC of {auc:.3f}")))
            elif told := _rows_that_tell(counts.sum(axis=0)):
                evidence = f"it leaves its usual value on {told:,} sampled rows, and only where that label is high"
                leaks.append((auc, Leak(task, False, evidence)))
        return max(leaks, key=lambda each: (each[1].certain, each[0]))[1] if leaks else None


def _held_out_auc(counts: np.ndarray) -> float:  # [half, label, code]
    """Each half of the rows is scored by the other's rate for its code, or else any id would seem perfect."""
    rates = (counts[:, 1] + counts[:, 1].sum() / counts.sum()) / (counts.sum(axis=1) + 1)
    scores = ScoreCounts()
    for label in (0, 1):
        scores.add(rates[::-1].ravel(), np.full(rates.size, label), counts[:, label].ravel().astype(np.float64))
    return scores.auc() or 0.5


def _rows_that_tell(counts: np.ndarray) -> int:  # [label, code]
    """A later step of the funnel is blank on every negative row, and filled on some positive ones."""
    negative, positive = counts
    usual = negative.argmax()
    told = int(positive.sum() - positive[usual])
    by_chance = told * negative.sum() / positive.sum()  # the negatives that would be filled too
    return told if negative[usual] == negative.sum() and min(told, by_chance) >= _FEWEST_TELLING_ROWS else 0
