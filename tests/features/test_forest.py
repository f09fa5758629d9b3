import numpy as np
import xgboost

from funnelrank.features.forest import Forest, trees_of


def rows(count, seed, most):
    """Two numbers that often tie with a threshold, and categories of few and of many values."""
    random = np.random.default_rng(seed)
    columns = [
        *random.normal(size=(2, count)).round(1),
        random.integers(3, size=count),
        random.integers(most, size=count),
    ]
    matrix = np.column_stack(columns).astype(np.float32)
    labels = np.sin(3 * matrix).sum(axis=1)
    matrix[random.random(matrix.shape) < 0.1] = np.nan
    return matrix, xgboost.DMatrix(matrix, labels, feature_types=list("qqcc"), enable_categorical=True)


def test_each_row_reaches_the_leaves_that_it_does_in_xgboost():
    booster = xgboost.train({"max_depth": 5, "gamma": 15, "nthread": 1}, rows(3000, 0, most=40)[1], 30)
    forest, (matrix, unseen) = Forest(trees_of(booster.save_raw("json")), nodes=63), rows(5000, 1, most=100)
    expected = booster.predict(unseen, pred_leaf=True) + 63 * np.arange(30)
    assert np.array_equal(forest.leaves(matrix), expected)
    assert forest.leaves(matrix[:0]).shape == (0, 30)


def test_a_row_on_a_ramp_takes_both_branches_and_a_side_value_never_does():
    shape = {"left_children": [1, 3, -1, -1, -1], "right_children": [2, 4, -1, -1, -1], "default_left": [0] * 5}
    tree = shape | {"split_indices": [0, 1, 0, 0, 0], "split_conditions": [8.0, 2.0, 100.0, 1.0, 10.0]}
    matrix = np.array([[6, 0], [7.5, 0], [8, 2], [8.5, 1.99], [10, 0], [np.nan, 0]], np.float32)
    expected = [1, 0.75 + 25, 5 + 50, 0.25 + 75, 100, 100]  # the ramp runs from 7 to 9
    assert Forest([tree], 5, ramps=[0.25, 0]).sums(matrix).tolist() == expected
