"""One prediction against one label: its metrics, and how far each row moves them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from funnelrank.evaluation.auc import MOST_SCORES, ScoreCounts
from funnelrank.evaluation.curves import calibration_curve, roc_curve
from funnelrank.evaluation.groups import MOST_ROWS, GroupSample
from funnelrank.evaluation.intervals import FEWEST_UNITS
from funnelrank.evaluation.ranking import PerList
from funnelrank.features.batch import Batch
from funnelrank.job.metrics import DEFAULT_CUTOFF, ERRORS, ranking_keys

SLICE_MEMORY_DIVISOR = 16
"""There may be many slices, so each slice keeps this many times fewer scores and rows than the whole data does."""
_EPSILON = float(np.finfo(np.float32).eps)
_TINY = float(np.finfo(np.float32).tiny)


@dataclass(frozen=True)
class Labels:
    """The rows of a batch that count for one label."""

    rows: np.ndarray
    values: np.ndarray
    weights: np.ndarray
    lists: dict[str, tuple[np.ndarray, np.ndarray]]
    """For `group` and `request`, where the batch has them: see `read_keys`."""


def read_keys(hashes: pa.Array | pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's key, and whether it has one."""
    return hashes.fill_null(0).to_numpy(), np.array(hashes.is_valid(), bool)


def read_labels(batch: Batch, task: int, joint: bool, among: np.ndarray) -> Labels:
    values = (batch.joint if joint else batch.own)[:, task]
    rows = among[~np.isnan(values[among]) & (batch.weight[among] > 0)]
    lists = {name: read_keys(batch.extras[name].take(rows)) for name in ("group", "request") if name in batch.extras}
    return Labels(rows, values[rows].astype(np.float64), batch.weight[rows].astype(np.float64), lists)


class Measure:
    """The metrics of one prediction column.

    `predictions` always covers the labels' whole batch. Add all rows before reading a result.
    """

    def __init__(
        self, kind: str, memory_divisor: int = 1, cutoffs: Sequence[int] = (DEFAULT_CUTOFF,), order_only: bool = False
    ) -> None:
        """`order_only` is for a score that is not in the label's units."""
        self._kind, self._ranking, self._order_only = kind, ranking_keys(kind, cutoffs), order_only
        self._rows = 0
        self._sums = np.zeros(6)
        self._scores = ScoreCounts(MOST_SCORES // memory_divisor)
        self._samples: dict[str, GroupSample] = defaultdict(partial(GroupSample, MOST_ROWS // memory_divisor))

    def add(self, predictions: np.ndarray, labels: Labels) -> None:
        scores = predictions[labels.rows].astype(np.float64)
        self._rows += len(scores)
        self._sums += (_terms(scores, labels.values) * labels.weights).sum(axis=1)
        self._scores.add(scores, labels.values, labels.weights)
        for name, (keys, known) in labels.lists.items():
            self._samples[name].add(keys[known], scores[known], labels.values[known], labels.weights[known])

    def merge(self, other: "Measure") -> None:
        self._rows += other._rows
        self._sums += other._sums
        self._scores.merge(other._scores)
        for name, sample in other._samples.items():
            self._samples[name].merge(sample)

    def result(self) -> dict[str, float | None]:
        weight, predicted, observed, logloss, absolute, squared = self._sums.tolist()
        result: dict[str, float | None] = {"rows": self._rows}
        means = {key: each.mean for key, (_, each) in self._per_list.items()}
        if self._kind == "binary":
            auc = self._scores.auc() if np.isfinite(predicted) else None
            result |= {"auc": auc, "gauc": means.get("gauc"), "gauc_groups": self.lists("gauc")}
        result |= {key: means.get(key) for key in self._ranking} | {"ranked_lists": self.lists(self._ranking[0])}
        if self._order_only:
            return result
        errors = {"logloss": (logloss, weight), "mae": (absolute, weight), "rmse": (squared**0.5, weight**0.5)}
        result |= {key: _ratio(*errors[key]) for key in ERRORS[self._kind]}
        return result | {"calibration": _ratio(predicted, observed), "mean_label": _ratio(observed, weight)}

    def lists(self, metric: str) -> int:
        """How many groups or requests the metric is a mean of."""
        return len(self._per_list[metric][1].keys) if metric in self._per_list else 0

    def has_few_lists(self, metric: str) -> bool:
        """Whether the metric is a mean over lists, and too few of the lists hold different labels to judge an order."""
        return metric in self._per_list and self._per_list[metric][1].orderable < FEWEST_UNITS

    @cached_property
    def _per_list(self) -> dict[str, tuple[str, PerList]]:
        """Each metric that is defined on at least one list, with the kind of its lists: `group` or `request`."""
        if not (self._samples and np.isfinite(self._sums[1])):
            return {}
        within = dict.fromkeys(self._ranking, "request" if "request" in self._samples else "group")
        within |= {"gauc": "group"} if self._kind == "binary" and "group" in self._samples else {}
        lists = {name: self._samples[name].lists() for name in set(within.values())}
        return {key: (name, each) for key, name in within.items() if len((each := lists[name][key]).keys)}

    def curves(self) -> dict[str, list[list[float]]]:
        roc = {"roc": roc_curve(self._scores)} if self._kind == "binary" else {}
        return roc | {"calibration": calibration_curve(self._scores)}

    def influences(self, predictions: np.ndarray, labels: Labels) -> dict[str, np.ndarray]:
        """What each metric would gain, to first order, if a row were there twice."""
        weight, predicted, observed, *_, squared = self._sums.tolist()
        if not weight:
            return {}
        scores = predictions[labels.rows].astype(np.float64)
        *_, logloss, absolute, square = (_terms(scores, labels.values) - self._sums[:, None] / weight) / weight
        rates = {"logloss": logloss, "mae": absolute, "rmse": square / (2 * (squared / weight) ** 0.5 or 1)}
        if observed:
            rates["calibration"] = (scores - predicted / observed * labels.values) / observed
        if self._kind == "binary":
            rates["auc"] = self._scores.influences(scores, labels.values)
        return {key: each * labels.weights for key, each in rates.items()} | {
            key: each.influences(labels.lists[name][0]) for key, (name, each) in self._per_list.items()
        }


def _terms(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    bounded = scores.clip(_TINY, 1 - _EPSILON)
    logloss = -labels * np.log(bounded) - (1 - labels) * np.log1p(-bounded)
    return np.stack([np.ones_like(labels), scores, labels, logloss, np.abs(scores - labels), (scores - labels) ** 2])


def _ratio(top: float, bottom: float) -> float | None:
    return top / bottom if bottom and np.isfinite(top) else None
