"""Fits a fusion to some held-out rows, and measures it on the others."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations_with_replacement
from math import comb
from typing import Any

import numpy as np
import pyarrow as pa

from funnelrank.errors import UserError
from funnelrank.evaluation.auc import weighted_auc
from funnelrank.job.graph import TaskGraph
from funnelrank.job.score import SCORE, Score
from funnelrank.seeds import derive_seed
from funnelrank.serving.calibration import Calibration, fit_calibration
from funnelrank.serving.fusion import Columns, Fusion, Weighted, prediction_columns, served_tasks
from funnelrank.serving.trees import Trees, fit_trees

log = logging.getLogger(__name__)
_MEASURED_SHARE = 0.3
_FINEST_GRID = 100
_MOST_POINTS = 500
_FEWEST_ROWS_FOR_TREES = 50


@dataclass(frozen=True)
class _Rows:
    graph: TaskGraph
    table: pa.Table

    def __getitem__(self, column: str) -> np.ndarray:
        return np.asarray(self.table[column].to_numpy())

    def predictions(self, calibration: dict[str, Calibration]) -> dict[str, np.ndarray]:
        own = {name: self[f"predicted/{name}"] for name in served_tasks(self.graph)}
        return prediction_columns(self.graph, own, calibration)

    def side(self, score: Score) -> Columns:
        return {name: self[f"side/{name}"] for name in score.side or ()}

    def aucs(self, scores: np.ndarray, metrics: list[str]) -> dict[str, Any]:
        ranks = np.unique(scores, return_inverse=True)[1]  # a score may be negative, which ScoreCounts cannot take
        aucs = {}
        for metric in metrics:
            task, _, key = metric.rpartition(".")
            labels = self[f"own/{task}" if key == "auc" else f"joint/{task}"]
            aucs[metric] = weighted_auc(ranks, labels, self["weight"], len(ranks) + 1)
        return aucs

    def calibration(self, task: str, predicted: np.ndarray) -> float | None:
        labels = self[f"own/{task}"]
        weights = np.where(np.isnan(labels), 0, self["weight"]).astype(np.float64)
        return float(weights @ predicted / observed) if (observed := weights @ np.nan_to_num(labels)) else None


def fit_fusion(score: Score, graph: TaskGraph, rows: pa.Table, seed: int) -> tuple[Fusion, dict[str, Any]]:
    """`rows` has the encoder's labels, weights and side columns, and `predicted/<task>`."""
    aside = np.random.default_rng(derive_seed(seed, "fuse")).random(len(rows)) < _MEASURED_SHARE
    fitting, measuring = (_Rows(graph, rows.filter(at).combine_chunks()) for at in (~aside, aside))
    calibration = dict(_calibrations(fitting)) if score.calibrate else {}
    formula: Weighted | Trees
    curve: list[dict[str, Any]] = []
    if score.kind == "model":
        formula = _fit_model(score, fitting, fitting.predictions(calibration))
    elif score.powers:
        formula = Weighted(kind="product", weights=score.powers)
    else:
        curve = list(_curve(score, fitting, fitting.predictions(calibration)))
        formula = Weighted(kind=score.kind, weights=max(curve, key=lambda point: point["mean"])["weights"])
    columns = measuring.predictions(calibration)
    columns = {SCORE: formula(columns, measuring.side(score)).astype(np.float32), **columns}
    raw = {name: measuring[f"predicted/{name}"].astype(np.float64) for name in calibration}
    return Fusion(calibration=calibration, formula=formula), {
        "score": score.model_dump(exclude_none=True),
        "fitted_rows": len(fitting.table),
        "measured_rows": len(measuring.table),
        "weights": formula.weights if isinstance(formula, Weighted) else None,
        "curve": curve,
        "measured": {name: measuring.aucs(each, score.metrics or []) for name, each in columns.items()},
        "calibration": {
            name: {
                "before": measuring.calibration(name, raw[name]),
                "after": measuring.calibration(name, each(raw[name], graph.tasks[name].kind)),
            }
            for name, each in calibration.items()
        },
    }


def _calibrations(rows: _Rows) -> Iterator[tuple[str, Calibration]]:
    for name in served_tasks(rows.graph):
        kind = rows.graph.tasks[name].kind
        if fitted := fit_calibration(rows[f"predicted/{name}"], rows[f"own/{name}"], rows["weight"], kind):
            yield name, fitted
        else:
            log.warning('task "%s" has fewer than two different labels in DATA, so it is not calibrated.', name)


def _curve(score: Score, rows: _Rows, predictions: Columns) -> Iterator[dict[str, Any]]:
    """Every way to share a whole among the predictions. Scaling all weights, or all powers, changes no order."""
    assert score.predictions and score.metrics and score.kind != "model"
    count = len(score.predictions)
    fine_enough = (each for each in range(1, _FINEST_GRID + 1) if comb(count + each - 1, each) <= _MOST_POINTS)
    parts = max(fine_enough, default=1)
    for takers in reversed(list(combinations_with_replacement(range(count), parts))):
        shares = np.bincount(takers, minlength=count)
        scaled = shares / (parts if score.kind == "blend" else shares.max())
        weights = dict(zip(score.predictions, scaled.tolist(), strict=True))
        aucs = rows.aucs(Weighted(kind=score.kind, weights=weights)(predictions, {}), score.metrics)
        for metric, auc in aucs.items():
            if auc is None:
                raise UserError(
                    f"DATA: {metric} is undefined on the {len(rows.table):,} rows that the score is fitted on: they "
                    "lack one of its classes. Give more rows, or choose other score.metrics."
                )
        yield {"weights": weights, "metrics": aucs, "mean": sum(aucs.values()) / len(aucs)}


def _fit_model(score: Score, rows: _Rows, predictions: Columns) -> Trees:
    assert score.label and score.predictions
    labels = np.sum([grade * rows[f"joint/{task}"].astype(np.float64) for task, grade in score.label.items()], axis=0)
    counted = ~np.isnan(labels) & (rows["weight"] > 0)
    if counted.sum() < _FEWEST_ROWS_FOR_TREES or len(np.unique(labels[counted])) < 2:
        raise UserError(
            f"DATA: score.label is known on {counted.sum():,} of the rows that the score is fitted on. It needs "
            f"{_FEWEST_ROWS_FOR_TREES}, and more than one value. Give more rows, or leave out a seldom known task."
        )
    side = {name: each[counted] for name, each in rows.side(score).items()}
    chosen = {name: predictions[name][counted] for name in score.predictions}
    return fit_trees(chosen, side, labels[counted], rows["weight"][counted])
