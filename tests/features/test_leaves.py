import shutil
import sys

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score

import funnelrank
from funnelrank.errors import UserError
from funnelrank.features.encoder import Encoder
from funnelrank.runs.folder import RunFolder
from funnelrank.storage import locate
from tests.logs import columns, funnel, set_up, small_job, write


def job(folder, tasks=None, **leaves):
    made = small_job(folder, **({"tasks": tasks} if tasks else {}))
    made["features"]["tree"] = {"type": "leaves", "task": "buy", "trees": 3, "depth": 2, **leaves}
    return made


def fitted(folder, table, **keys):
    write(table, folder / "train/part.parquet")
    return set_up(job(folder, **keys)).encoding


def reached(encoding, table):
    """[rows, trees]"""
    return Encoder(encoding)(table := pa.table(table)).bags["tree"].ids.reshape(len(table), -1)


def test_each_tree_has_rows_of_its_own_in_the_table(tmp_path):
    encoding = fitted(tmp_path, funnel(2000), trees=5, depth=3)
    ids = reached(encoding, funnel(500, seed=1))
    by_tree = [set(each) for each in ids.T]
    assert len(by_tree) == 5
    assert all(2 <= len(each) <= 2**3 for each in by_tree)
    assert sum(map(len, by_tree)) == len(np.unique(ids))
    assert 0 <= ids.min() < ids.max() < encoding.tables["tree"].rows


def test_trees_are_fitted_on_the_rows_where_the_parent_happened(tmp_path):
    """Over all rows `buy` follows the colour, since `click` does. Among clicks it follows the price."""
    rows = columns(write(funnel(2000), tmp_path / "plain.parquet"))
    rows["click"] = rows["colour"] == "red"
    rows["buy"] = rows["click"] & (rows["price"] < 0.9)
    ids = reached(fitted(tmp_path, rows, trees=1, depth=1), rows)[:, 0]
    assert max(np.mean((ids == leaf) == (rows["price"] < 0.9)) for leaf in np.unique(ids)) > 0.99


def test_one_split_can_part_any_category_from_the_rest(tmp_path):
    rows = columns(write(funnel(600), tmp_path / "plain.parquet"))
    for colour in ("red", "green", "blue"):
        rows["click"], rows["buy"] = np.arange(600) > 0, rows["colour"] == colour
        ids = reached(fitted(tmp_path, rows, trees=1, depth=1), rows)[:, 0]
        assert roc_auc_score(rows["buy"], ids) in (0, 1)


def test_trees_split_only_on_the_features_named_and_take_nulls_and_new_categories(tmp_path):
    encoding = fitted(tmp_path, funnel(2000), task="click", features=["price"])
    ids = reached(encoding, {"user": [1] * 4, "colour": ["red", "blue", "mauve", None], "price": [0.5] * 4})
    assert (ids == ids[0]).all()
    encoding = fitted(tmp_path, funnel(2000), task="click")
    ids = reached(encoding, {"user": [1] * 4, "colour": ["red", "blue", "mauve", None], "price": [0.5, 0.5, None, 0]})
    assert (ids[0] != ids[1]).any()
    assert ids.shape == (4, 3)


@pytest.mark.parametrize(
    "task", [{"label": "spend", "kind": "amount"}, {"label": {"column": "spend", "clip": [0, 1]}, "kind": "rate"}]
)
def test_trees_fit_an_amount_or_a_rate(tmp_path, task):
    table = funnel(4000)
    ids = reached(fitted(tmp_path, table, tasks={"buy": task}, trees=1, depth=1, features=["price"]), table)[:, 0]
    assert roc_auc_score(ids == ids.max(), table["price"]) == 1


def test_a_feature_with_one_value_gives_trees_with_one_leaf(tmp_path):
    table = funnel(200).drop_columns("price").append_column("price", pa.array([1.0] * 200))
    ids = reached(fitted(tmp_path, table, features=["price"]), table)
    assert (ids == ids[0]).all()


def test_the_trees_are_stored_with_the_run_which_resumes_and_predicts_without_the_training_data(tmp_path):
    before = fitted(tmp_path, funnel(2000))
    funnelrank.train(job(tmp_path))
    assert funnelrank.train(job(tmp_path), ["train.epochs=4"])["steps"] == 4 * 32
    shutil.rmtree(tmp_path / "train")
    test = funnel(1000, seed=1)
    np.testing.assert_array_equal(reached(RunFolder(locate(tmp_path / "run")).encoding(), test), reached(before, test))
    data = write(test.select(["user", "colour", "price"]), tmp_path / "test.parquet")
    funnelrank.predict(tmp_path / "run", data, out=tmp_path / "out.parquet")
    assert roc_auc_score(test["buy"], columns(tmp_path / "out.parquet")["pred_buy_joint"]) > 0.7


def test_a_missing_xgboost_is_an_error_with_the_command_that_installs_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "xgboost", None)
    with pytest.raises(UserError, match="pip install xgboost-cpu"):
        fitted(tmp_path, funnel(100))
