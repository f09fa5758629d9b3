"""Walks XGBoost's trees with NumPy, so that a server needs no XGBoost."""

import json
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from funnelrank.errors import UserError

OBJECTIVES = {"binary": "binary:logistic", "rate": "reg:logistic", "amount": "reg:tweedie"}
_CELLS_AT_ONCE = 2**15  # rows times trees, in one walk
_TINY = float(np.finfo(np.float32).tiny)
Tree = dict[str, Any]
"""As in XGBoost's JSON, which keeps a leaf's value as its condition."""


def import_xgboost(needed_by: str) -> Any:
    try:
        return import_module("xgboost")
    except ImportError as error:
        raise UserError(f"{needed_by} needs XGBoost. Install it: pip install xgboost-cpu") from error


def trees_of(booster: str | bytes) -> list[Tree]:
    """Returns the trees of a model that XGBoost saved as JSON."""
    return list(json.loads(booster)["learner"]["gradient_booster"]["model"]["trees"])


def renumbered(booster: str, new_numbers: Mapping[int, np.ndarray]) -> str:
    """Returns the model with other numbers for the categories of some inputs. A negative one removes its category."""
    model = json.loads(booster)
    for tree in model["learner"]["gradient_booster"]["model"]["trees"]:
        categories: list[int] = []
        starts, sizes = [], []
        for node, sent_right in _category_splits(tree):
            numbers = new_numbers.get(tree["split_indices"][node])
            kept = sent_right if numbers is None else [number for number in numbers[sent_right].tolist() if number >= 0]
            starts.append(len(categories))
            sizes.append(len(kept))
            categories += kept
        tree.update(categories=categories, categories_segments=starts, categories_sizes=sizes)
    return json.dumps(model, separators=(",", ":"))


class Forest:
    """Trees in flat arrays: node n of tree t is at `t * nodes + n`. A leaf is both of its own children."""

    def __init__(self, trees: Sequence[Tree], nodes: int, ramps: Sequence[float] = ()) -> None:
        """`ramps` has a share for each input. Within that share of a split's threshold, a row goes both ways."""
        self.trees = len(trees)
        size = len(trees) * nodes
        self._roots = np.arange(0, size, nodes)
        self._children = np.arange(size).repeat(2).reshape(size, 2)
        self._input = np.zeros(size, np.intp)
        self._threshold = np.zeros(size, np.float32)  # or a leaf's value
        self._missing_right = np.zeros(size, bool)
        self._ramp = np.zeros(size)
        self._has_ramps = any(ramps)
        # A split on a category sends a set of values right. Each set is a row of `_category_sets`, whose last column
        # stands for all larger values. The other nodes have set 0, which is empty.
        self._category_set = np.zeros(size, np.intp)
        largest_category = max(max(tree.get("categories", ()), default=0) for tree in trees)
        all_categories = np.arange(largest_category + 2)
        category_sets = [np.zeros(len(all_categories), bool)]
        for root, tree in zip(self._roots.tolist(), trees, strict=True):
            self._add_splits(root, tree, ramps)
            for node, categories in _category_splits(tree):
                self._category_set[root + node] = len(category_sets)
                self._threshold[root + node] = np.inf
                category_sets.append(np.isin(all_categories, categories))
        self._category_sets = np.stack(category_sets)

    def _add_splits(self, root: int, tree: Tree, ramps: Sequence[float]) -> None:
        children = np.column_stack([tree["left_children"], tree["right_children"]])
        splits = np.flatnonzero(children[:, 0] >= 0)
        self._children[root + splits] = root + children[splits]
        self._input[root + splits] = np.take(tree["split_indices"], splits)
        self._threshold[root : root + len(children)] = tree["split_conditions"]
        self._missing_right[root + splits] = np.take(tree["default_left"], splits) == 0
        self._ramp[root + splits] = np.take(ramps, self._input[root + splits]) if ramps else 0

    def leaves(self, matrix: np.ndarray) -> np.ndarray:
        """Returns [rows, trees], for float32 [rows, inputs] with NaN for what is missing. There must be no ramps."""
        leaves = [block_leaves for _, block_leaves, _ in self._walk_in_blocks(matrix)]
        return np.concatenate(leaves).reshape(len(matrix), self.trees)

    def sums(self, matrix: np.ndarray) -> np.ndarray:
        """Returns the sum of the trees' values, for each row."""
        walks = self._walk_in_blocks(matrix)
        sums = [np.bincount(rows, shares * self._threshold.take(leaves)) for rows, leaves, shares in walks]
        return np.concatenate(sums)

    def _walk_in_blocks(self, matrix: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        for block in np.array_split(matrix, len(matrix) * self.trees // _CELLS_AT_ONCE + 1):
            yield self._walk(block)

    def _walk(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns, for each path down a tree: its row, its leaf, and the share of the row that takes it."""
        set_width = self._category_sets.shape[1]
        categories = np.nan_to_num(matrix).clip(0, set_width - 1).astype(np.intp)
        rows = np.arange(len(matrix)).repeat(self.trees)
        nodes = np.tile(self._roots, len(matrix))
        shares = np.ones(len(nodes))
        while True:
            cells = rows * matrix.shape[1] + self._input.take(nodes)
            values = matrix.take(cells)
            thresholds = self._threshold.take(nodes)
            is_in_set = self._category_sets.take(self._category_set.take(nodes) * set_width + categories.take(cells))
            goes_right = np.where(np.isnan(values), self._missing_right.take(nodes), (values >= thresholds) | is_in_set)
            children = self._children.take(2 * nodes + goes_right)
            if np.array_equal(children, nodes):
                return rows, nodes, shares
            if self._has_ramps:  # a path on a ramp forks, and a share of it goes to the other child
                ramps = self._ramp.take(nodes)
                crossing = 0.5 - np.abs(values - thresholds.astype(float)) / (ramps * np.abs(thresholds) + _TINY)
                forks = np.flatnonzero((crossing > 0) & (ramps > 0))
                forked_shares = shares[forks] * crossing[forks]
                shares[forks] -= forked_shares
                rows = np.append(rows, rows[forks])
                shares = np.append(shares, forked_shares)
                children = np.append(children, self._children.take(2 * nodes[forks] + ~goes_right[forks]))
            nodes = children


def _category_splits(tree: Tree) -> Iterator[tuple[int, list[int]]]:
    """Yields each node that splits on a category, with the values that it sends right."""
    nodes = tree.get("categories_nodes", ())
    starts = tree.get("categories_segments", ())
    counts = tree.get("categories_sizes", ())
    for node, start, count in zip(nodes, starts, counts, strict=True):
        yield node, tree["categories"][start : start + count]
