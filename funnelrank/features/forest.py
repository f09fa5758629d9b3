"""Walks XGBoost's trees with numpy, so that a server needs no XGBoost."""

import json

import numpy as np

_CELLS_AT_ONCE = 2**15


class Forest:
    """All the nodes in one row: node n of tree t is at `t * nodes + n`. A leaf is both of its own children."""

    def __init__(self, booster: str, nodes: int) -> None:
        trees = json.loads(booster)["learner"]["gradient_booster"]["model"]["trees"]
        size = len(trees) * nodes
        self._roots = np.arange(0, size, nodes)
        self._children = np.arange(size).repeat(2).reshape(size, 2)
        self._input, self._threshold = np.zeros(size, np.intp), np.zeros(size, np.float32)
        self._missing_right = np.zeros(size, bool)
        # A split on a category sends the listed values right. Its last column stands for all larger values.
        self._listing = np.zeros(size, np.intp)
        largest = max(max(tree["categories"], default=0) for tree in trees)
        listed = [np.zeros(largest + 2, bool)]
        for root, tree in zip(self._roots, trees, strict=True):
            children = np.column_stack([tree["left_children"], tree["right_children"]])
            splits = np.flatnonzero(children[:, 0] >= 0)
            self._children[root + splits] = root + children[splits]
            self._input[root + splits] = np.take(tree["split_indices"], splits)
            self._threshold[root + splits] = np.take(tree["split_conditions"], splits)
            self._missing_right[root + splits] = np.take(tree["default_left"], splits) == 0
            keys = ("categories_nodes", "categories_segments", "categories_sizes")
            for node, start, count in zip(*(tree[key] for key in keys), strict=True):
                self._listing[root + node], self._threshold[root + node] = len(listed), np.inf
                listed.append(np.isin(np.arange(largest + 2), tree["categories"][start : start + count]))
        self._listed = np.stack(listed)

    def leaves(self, matrix: np.ndarray) -> np.ndarray:
        """[rows, trees], for float32 [rows, inputs] with NaN for what is missing."""
        runs = np.array_split(matrix, len(matrix) * len(self._roots) // _CELLS_AT_ONCE + 1)
        return np.concatenate([self._walk(rows) for rows in runs])

    def _walk(self, matrix: np.ndarray) -> np.ndarray:
        width = self._listed.shape[1]
        categories = np.nan_to_num(matrix).clip(0, width - 1).astype(np.intp)
        row_starts = np.arange(len(matrix))[:, None] * matrix.shape[1]
        at = np.tile(self._roots, (len(matrix), 1))
        while True:
            cells = row_starts + self._input.take(at)
            values = matrix.take(cells)
            right = values >= self._threshold.take(at)
            right |= self._listed.take(self._listing.take(at) * width + categories.take(cells))
            below = self._children.take(2 * at + np.where(np.isnan(values), self._missing_right.take(at), right))
            if np.array_equal(below, at):
                return at
            at = below
