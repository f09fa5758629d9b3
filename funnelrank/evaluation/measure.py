"""One prediction against one label: its metrics, and how far each row moves them."""

from dataclasses import dataclass

import numpy as np

from funnelrank.evaluation.auc import MOST_SCORES, ScoreCounts
from funnelrank.evaluation.curves import calibration_curve, roc_curve
from funnelrank.evaluation.gauc import MOST_ROWS, GroupSample
from funnelrank.features.batch import Batch

SLICE_THRIFT = 16
"""There may be many slices, so each holds this many times fewer scores and rows than the whole."""
_EPSILON = float(np.finfo(np.float32).eps)
_TINY = float(np.finfo(np.float32).tiny)


@dataclass(frozen=True)
class Labels:
    """The rows of a batch that count for one label."""

    rows: np.ndarray
    values: np.ndarray
    weights: np.ndarray
    groups: np.ndarray
    grouped: np.ndarray
    """False where the row has no group."""


def read_labels(batch: Batch, task: int, joint: bool, among: np.ndarray) -> Labels:
    values = (batch.joint if joint else batch.own)[:, task]
    rows = among[~np.isnan(values[among]) & (batch.weight[among] > 0)]
    groups, grouped = np.zeros(len(rows), np.uint64), np.zeros(len(rows), bool)
    if "group" in batch.extras:
        column = batch.extras["group"].take(rows)
        groups, grouped = column.fill_null(0).to_numpy(), np.array(column.is_valid(), bool)
    return Labels(rows, values[rows].astype(np.float64), batch.weight[rows].astype(np.float64), groups, grouped)


class Measure:
    """Wherever it takes `predictions`, they are for all the rows of the labels' batch."""

    def __init__(self, kind: str, thrift: int = 1) -> None:
        self._kind = kind
        self._rows = 0
        self._sums = np.zeros(6)
        self._scores = ScoreCounts(MOST_SCORES // thrift)
        self._groups = GroupSample(MOST_ROWS // thrift)

    def add(self, predictions: np.ndarray, labels: Labels) -> None:
        scores, known = predictions[labels.rows].astype(np.float64), labels.grouped
        self._rows += len(scores)
        self._sums += (_terms(scores, labels.values) * labels.weights).sum(axis=1)
        self._scores.add(scores, labels.values, labels.weights)
        if self._kind == "binary" and known.any():
            self._groups.add(labels.groups[known], scores[known], labels.values[known], labels.weights[known])

    def merge(self, other: "Measure") -> None:
        self._rows += other._rows
        self._sums += other._sums
        self._scores.merge(other._scores)
        self._groups.merge(other._groups)

    def result(self) -> dict[str, float | None]:
        weight, predicted, observed, logloss, absolute, squared = self._sums.tolist()
        result: dict[str, float | None] = {"rows": self._rows}
        if self._kind == "binary":
            has_order = np.isfinite(predicted)
            result["auc"] = self._scores.auc() if has_order else None
            result["gauc"], result["gauc_groups"] = self._groups.gauc() if has_order else (None, 0)
        if self._kind != "amount":
            result["logloss"] = _ratio(logloss, weight)
        if self._kind != "binary":
            result["mae"] = _ratio(absolute, weight)
            result["rmse"] = _ratio(squared**0.5, weight**0.5)
        return result | {"calibration": _ratio(predicted, observed), "mean_label": _ratio(observed, weight)}

    def curves(self) -> dict[str, list[list[float]]]:
        roc = {"roc": roc_curve(self._scores)} if self._kind == "binary" else {}
        return roc | {"calibration": calibration_curve(self._scores)}

    def influences(self, predictions: np.ndarray, labels: Labels) -> dict[str, np.ndarray]:
        """Once all rows are added: what each metric would gain, to first order, if a row were there twice."""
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
        return {key: each * labels.weights for key, each in rates.items()}

    def group_influences(self) -> tuple[np.ndarray, np.ndarray]:
        """The groups that GAUC averages over, and the same for each of them."""
        groups, aucs, weights = self._groups.by_group()
        return groups, (aucs - np.average(aucs, weights=weights)) * weights / weights.sum()


def _terms(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    bounded = scores.clip(_TINY, 1 - _EPSILON)
    logloss = -labels * np.log(bounded) - (1 - labels) * np.log1p(-bounded)
    return np.stack([np.ones_like(labels), scores, labels, logloss, np.abs(scores - labels), (scores - labels) ** 2])


def _ratio(top: float, bottom: float) -> float | None:
    return top / bottom if bottom and np.isfinite(top) else None
