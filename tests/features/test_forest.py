import numpy as np
import xgboost

from funnelrank.features.forest import Forest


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
    forest, (matrix, unseen) = Forest(booster.save_raw("json").decode(), nodes=63), rows(5000, 1, most=100)
    expected = booster.predict(unseen, pred_leaf=True) + 63 * np.arange(30)
    assert np.array_equal(forest.leaves(matrix), expected)
    assert forest.leaves(matrix[:0]).shape == (0, 30)
