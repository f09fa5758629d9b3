"""The second-stage model. XGBoost fits it, and numpy runs it, so that a server needs no XGBoost.

A tree is a step function, and two runtimes differ in a prediction's last bit: now and then a row
would land on the other side of a split, and its score would jump. So a split on a prediction is a
short ramp, over which a row passes from one branch to the other.
"""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

import numpy as np

from funnelrank.features.keymaps import Stored
from funnelrank.features.leaves import import_xgboost

_DEPTH = 3
_SETTINGS = {"eta": 0.05, "max_depth": _DEPTH, "min_child_weight": 20, "lambda": 10, "nthread": 1}
_MOST_TREES = 200
_PATIENCE = 20
_CHOOSING_EVERY = 5
_RAMP = 0.04
_ROWS_AT_ONCE = 256
_LARGEST = float(np.finfo(np.float32).max)
_TINY = float(np.finfo(np.float32).tiny)


class Trees(Stored):
    """Full trees, level by level: node n's children are 2n + 1 and 2n + 2."""

    kind: Literal["model"] = "model"
    predictions: list[str]
    side: list[str]
    base: float
    ramp: float
    """A ramp's width, as a share of its threshold."""
    inputs: list[list[int]]  # [trees, splits]: a place in `predictions` and then `side`
    thresholds: list[list[float]]  # [trees, splits]
    missing_right: list[list[bool]]  # [trees, splits]
    leaves: list[list[float]]  # [trees, splits + 1]

    @cached_property
    def _arrays(self) -> list[np.ndarray]:
        return [np.array(each).T for each in (self.inputs, self.thresholds, self.missing_right, self.leaves)]

    def __call__(self, predictions: Mapping[str, np.ndarray], side: Mapping[str, np.ndarray]) -> np.ndarray:
        matrix = _matrix([predictions[name] for name in self.predictions], [side[name] for name in self.side])
        runs = np.array_split(matrix, len(matrix) // _ROWS_AT_ONCE + 1)
        return np.concatenate([self._score(rows) for rows in runs])

    def _score(self, matrix: np.ndarray) -> np.ndarray:
        inputs, thresholds, missing_right, below = self._arrays
        values = matrix[:, inputs]  # [rows, splits, trees]
        ramps = (0.5 + (values - thresholds) / (self.ramp * np.abs(thresholds) + _TINY)).clip(0, 1)
        right = np.where(inputs < len(self.predictions), ramps, values >= thresholds)
        right = np.where(np.isnan(values), missing_right, right)
        below = below[None]
        while (nodes := below.shape[1] // 2) >= 1:
            below = below[:, ::2] + right[:, nodes - 1 : 2 * nodes - 1] * (below[:, 1::2] - below[:, ::2])
        return np.asarray(self.base + below[:, 0].sum(axis=1))


def _matrix(predictions: list[np.ndarray], side: list[np.ndarray]) -> np.ndarray:
    """XGBoost splits float32 values, and refuses infinite ones."""
    return np.column_stack([*predictions, *side]).clip(-_LARGEST, _LARGEST).astype(np.float32)


def boost(matrix: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> tuple[Any, float]:
    """The booster and its starting value. A fifth of the rows choose the number of trees."""
    xgboost, weights = import_xgboost("score.kind: model"), weights / weights.mean(dtype=np.float64)
    choosing = np.arange(len(labels)) % _CHOOSING_EVERY == 0
    learned, watched = (xgboost.DMatrix(matrix[at], labels[at], weight=weights[at]) for at in (~choosing, choosing))
    base = float(np.average(labels, weights=weights))
    stopping = xgboost.callback.EarlyStopping(rounds=_PATIENCE, save_best=True)
    options = {"evals": [(watched, "choosing")], "callbacks": [stopping], "verbose_eval": False}
    return xgboost.train(_SETTINGS | {"base_score": base}, learned, _MOST_TREES, **options), base


def fit_trees(
    predictions: Mapping[str, np.ndarray], side: Mapping[str, np.ndarray], labels: np.ndarray, weights: np.ndarray
) -> Trees:
    booster, base = boost(_matrix(list(predictions.values()), list(side.values())), labels, weights)
    model = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]
    parts = [_filled_out(tree) for tree in model["trees"]]
    arrays: dict[str, Any] = {key: [tree[key] for tree in parts] for key in parts[0]}
    return Trees(predictions=list(predictions), side=list(side), base=base, ramp=_RAMP, **arrays)


def _filled_out(tree: dict[str, Any]) -> dict[str, list[Any]]:
    """An early leaf becomes a split with that leaf on both sides. XGBoost keeps a leaf's value as its condition."""
    nodes, splits = [0], 2**_DEPTH - 1
    for at in range(splits):
        node = nodes[at]
        is_leaf = tree["left_children"][node] < 0
        nodes += [node, node] if is_leaf else [tree["left_children"][node], tree["right_children"][node]]
    conditions = np.array(tree["split_conditions"], np.float32)[nodes].tolist()
    return {
        "inputs": [tree["split_indices"][node] for node in nodes[:splits]],
        "thresholds": conditions[:splits],
        "missing_right": [not tree["default_left"][node] for node in nodes[:splits]],
        "leaves": conditions[splits:],
    }
