"""Walks XGBoost's trees with NumPy, so that a server needs no XGBoost."""

import json
from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from funnelrank.errors import UserError

OBJECTIVES = {"binary": "binary:logistic", "rate": "reg:logistic", "amount": "reg:tweedie"}
_CELLS_AT_ONCE = 2**15
_TINY = float(np.finfo(np.float32).tiny)
Tree = dict[str, Any]
"""As in XGBoost's JSON, which keeps a leaf's value as its condition."""


def import_xgboost(needed_by: str) -> Any:
    try:
        return import_module("xgboost")
    except ImportError as error:
        raise UserError(f"{needed_by} needs XGBoost. Install it: pip install xgboost-cpu") from error


def trees_of(booster: str | bytes) -> list[Tree]:
    return list(json.loads(booster)["learner"]["gradient_booster"]["model"]["trees"])


class Forest:
    """All the nodes in one row: node n of tree t is at `t * nodes + n`. A leaf is both of its own children."""

    def __init__(self, trees: Sequence[Tree], nodes: int, ramps: Sequence[float] = ()) -> None:
        """`ramps` has a share for each input. Within that share of a split's threshold, a row goes both ways."""
        self.trees, size = len(trees), len(trees) * nodes
        self._roots = np.arange(0, size, nodes)
        self._children = np.arange(size).repeat(2).reshape(size, 2)
        self._input, self._threshold = np.zeros(size, np.intp), np.zeros(size, np.float32)
        self._missing_right, self._ramp = np.zeros(size, bool), np.zeros(size)
        # A split on a category sends the listed values right. Its last column stands for all larger values.
        self._listing = np.zeros(size, np.intp)
        largest = max(max(tree.get("categories", ()), default=0) for tree in trees)
        listed = [np.zeros(largest + 2, bool)]
        for root, tree in zip(self._roots, trees, strict=True):
            children = np.column_stack([tree["left_children"], tree["right_children"]])
            splits = np.flatnonzero(children[:, 0] >= 0)
            self._children[root + splits] = root + children[splits]
            self._input[root + splits] = np.take(tree["split_indices"], splits)
            self._threshold[root : root + len(children)] = tree["split_conditions"]
            self._missing_right[root + splits] = np.take(tree["default_left"], splits) == 0
            self._ramp[root + splits] = np.take(ramps, self._input[root + splits]) if ramps else 0
            keys = ("categories_nodes", "categories_segments", "categories_sizes")
            for node, start, count in zip(*(tree.get(key, ()) for key in keys), strict=True):
                self._listing[root + node], self._threshold[root + node] = len(listed), np.inf
                listed.append(np.isin(np.arange(largest + 2), tree["categories"][start : start + count]))
        self._listed, self._has_ramps = np.stack(listed), any(ramps)

    def leaves(self, matrix: np.ndarray) -> np.ndarray:
        """[rows, trees], for float32 [rows, inputs] with NaN for what is missing. There must be no ramps."""
        return np.concatenate([at for _, at, _ in self._walks(matrix)]).reshape(len(matrix), self.trees)

    def sums(self, matrix: np.ndarray) -> np.ndarray:
        """[rows]: the sum of the trees' values."""
        walks = self._walks(matrix)
        return np.concatenate([np.bincount(rows, shares * self._threshold.take(at)) for rows, at, shares in walks])

    def _walks(self, matrix: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        return map(self._walk, np.array_split(matrix, len(matrix) * self.trees // _CELLS_AT_ONCE + 1))

    def _walk(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each way down a tree: its row, its leaf, and the share of the row that takes it."""
        width = self._listed.shape[1]
        categories = np.nan_to_num(matrix).clip(0, width - 1).astype(np.intp)
        rows, at = np.arange(len(matrix)).repeat(self.trees), np.tile(self._roots, len(matrix))
        shares = np.ones(len(at))
        while True:
            cells = rows * matrix.shape[1] + self._input.take(at)
            values, thresholds = matrix.take(cells), self._threshold.take(at)
            right = (values >= thresholds) | self._listed.take(self._listing.take(at) * width + categories.take(cells))
            right = np.where(np.isnan(values), self._missing_right.take(at), right)
            below = self._children.take(2 * at + right)
            if np.array_equal(below, at):
                return rows, at, shares
            if self._has_ramps:
                ramps = self._ramp.take(at)
                strays = 0.5 - np.abs(values - thresholds.astype(float)) / (ramps * np.abs(thresholds) + _TINY)
                forks = np.flatnonzero((strays > 0) & (ramps > 0))
                strays = shares[forks] * strays[forks]
                shares[forks] -= strays
                rows, shares = np.append(rows, rows[forks]), np.append(shares, strays)
                below = np.append(below, self._children.take(2 * at[forks] + ~right[forks]))
            at = below
