import threading
from collections import Counter
from contextlib import nullcontext

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn import metrics

import funnelrank
from funnelrank import UserError
from funnelrank.stream.packing import Packer
from tests.logs import columns, funnel, small_job, snapshot, write

TASKS = {
    "click": {"label": "click"},
    "buy": {"label": "buy", "given": "click", "method": "esmm"},
    "spend": {"label": "spend", "given": "buy", "kind": "amount"},
    "share": {"label": {"column": "spend", "over": "hundred"}, "given": "buy", "kind": "rate"},
    "big": {"label": {"column": "spend", "at_least": 50}, "given": "click", "auxiliary": True},
}


def rows(count, seed):
    return funnel(count, seed).append_column("hundred", pa.repeat(100, count))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    write(rows(2000, 0), folder / "train" / "a.parquet")
    test = rows(3000, 1)
    write(test.slice(0, 1700), folder / "test" / "day=1" / "a.parquet", row_group_size=300)
    write(test.slice(1700), folder / "test" / "day=2" / "a.parquet")
    funnelrank.train(small_job(folder, tasks=TASKS, data={"group": "user"}))
    funnelrank.predict(folder / "run", folder / "test", out=folder / "all.parquet", keep=["row", "day"])
    return folder


def test_predict_writes_a_row_for_each_row_in_order_with_the_products_along_the_chain(trained):
    found = columns(trained / "all.parquet")
    predictions = ["click", "buy", "buy_joint", "spend", "spend_joint", "share", "share_joint"]
    assert list(found) == ["row", "day", *(f"pred_{name}" for name in predictions)]
    assert (found["row"].tolist(), found["day"].tolist()) == (list(range(3000)), [1] * 1700 + [2] * 1300)
    assert found["pred_buy_joint"] == pytest.approx(found["pred_click"] * found["pred_buy"])
    assert found["pred_spend_joint"] == pytest.approx(found["pred_buy_joint"] * found["pred_spend"])


def test_predict_needs_no_labels_and_a_score_does_not_depend_on_the_other_rows(trained, tmp_path):
    write(rows(3000, 1).select(["price", "colour", "user"]).take([2999, 5]), tmp_path / "two.parquet")
    assert funnelrank.predict(trained / "run", tmp_path / "two.parquet", out=tmp_path / "out.parquet") == 2
    expected = columns(trained / "all.parquet")["pred_buy"][[2999, 5]]
    assert columns(tmp_path / "out.parquet")["pred_buy"] == pytest.approx(expected, rel=1e-5)


def test_no_rows_give_no_predictions_and_all_null_rows_give_finite_ones(trained, tmp_path):
    for count in (0, 3):
        write({name: pa.nulls(count) for name in ("user", "colour", "price")}, tmp_path / "in.parquet")
        funnelrank.predict(trained / "run", tmp_path / "in.parquet", out=tmp_path / "out.parquet")
        assert np.isfinite(columns(tmp_path / "out.parquet")["pred_spend"]).sum() == count


def test_evaluate_measures_each_task_on_its_own_rows_as_scikit_learn_would(trained):
    result, found = funnelrank.evaluate(trained / "run", trained / "test"), columns(trained / "all.parquet")
    truth = {
        name: column.to_numpy() for name, column in zip(rows(3000, 1).column_names, rows(3000, 1).columns, strict=True)
    }
    clicked, bought = truth["click"] == 1, truth["buy"] == 1
    buy, spend = (
        (truth["buy"][clicked], found["pred_buy"][clicked]),
        (truth["spend"][bought], found["pred_spend"][bought]),
    )
    by_user = [truth["user"] == user for user in range(50)]
    aucs = [metrics.roc_auc_score(truth["click"][user], found["pred_click"][user]) for user in by_user]
    expected = {
        ("click", "rows"): 3000,
        ("click", "gauc"): np.average(aucs, weights=np.sum(by_user, 1)),
        ("buy", "rows"): clicked.sum(),
        ("buy", "auc"): metrics.roc_auc_score(*buy),
        ("buy", "logloss"): metrics.log_loss(*buy),
        ("buy", "calibration"): buy[1].mean() / buy[0].mean(),
        ("buy", "joint_auc"): metrics.roc_auc_score(truth["buy"], found["pred_buy_joint"]),
        ("spend", "mae"): metrics.mean_absolute_error(*spend),
        ("spend", "rmse"): metrics.root_mean_squared_error(*spend),
        ("spend", "joint_mae"): metrics.mean_absolute_error(truth["spend"], found["pred_spend_joint"]),
        ("share", "mae"): metrics.mean_absolute_error(spend[0] / 100, found["pred_share"][bought]),
        ("big", "rows"): clicked.sum(),
    }
    assert result["rows"] == 3000
    assert {(task, key): result["tasks"][task][key] for task, key in expected} == pytest.approx(expected, rel=1e-5)


def test_a_failure_half_way_leaves_the_earlier_predictions_as_they_were(trained, tmp_path):
    good = rows(100_000, 1).select(["price", "colour", "user"])
    write(good, tmp_path / "in" / "a.parquet")
    write(good.set_column(2, "user", pa.repeat(0.5, 100_000)), tmp_path / "in" / "b.parquet")
    funnelrank.predict(trained / "run", trained / "test", out=tmp_path / "out" / "p.parquet")
    before = snapshot(tmp_path / "out")
    with pytest.raises(UserError, match=r'b\.parquet: column "user" holds 0\.5'):
        funnelrank.predict(trained / "run", tmp_path / "in", out=tmp_path / "out" / "p.parquet")
    assert snapshot(tmp_path / "out") == before


def test_predict_never_writes_over_its_input(trained, tmp_path):
    file = write(rows(10, 1), tmp_path / "a.parquet")
    with pytest.raises(UserError, match="would be overwritten"):
        funnelrank.predict(trained / "run", tmp_path, out=file)
    assert pq.read_table(file) == rows(10, 1)


def test_a_column_that_was_integers_in_training_and_is_text_now_is_refused(trained, tmp_path):
    write({"user": ["7"], "colour": ["red"], "price": [1]}, tmp_path / "a.parquet")
    with pytest.raises(UserError, match=r'a\.parquet: column "user" holds text'):
        funnelrank.predict(trained / "run", tmp_path / "a.parquet", out=tmp_path / "out.parquet")


def test_a_trained_runs_model_cannot_be_overridden(trained):
    with pytest.raises(UserError, match="takes only launch"):
        funnelrank.evaluate(trained / "run", trained / "test", ["model.activation=relu"])


@pytest.mark.parametrize(
    ("data", "out", "is_refused"),
    [
        ("logs", "logs/p.parquet", True),
        ("logs/", "logs/new/deeper/p.out", True),
        ("link", "logs/p.parquet", True),
        ("logs/*/*.parquet", "link/day=2/p.parquet", True),
        ("logs/**/*.parquet", "logs/p.parquet", True),
        ("logs/day=*", "logs/day=1/p.parquet", True),
        ("logs/day=*", "logs/p.parquet", False),
        ("logs/day=1/a.parquet", "logs/day=1/p.parquet", False),
        ("logs", "logs.parquet", False),
    ],
)
def test_predictions_never_become_part_of_the_data(trained, tmp_path, monkeypatch, data, out, is_refused):
    monkeypatch.chdir(tmp_path)
    write(rows(10, 1), "logs/day=1/a.parquet")
    (tmp_path / "link").symlink_to("logs")
    with pytest.raises(UserError, match="is inside DATA") if is_refused else nullcontext():
        funnelrank.predict(trained / "run", data, out=out)
    assert (tmp_path / out).exists() != is_refused


def test_validation_packs_its_batches_in_the_pool(tmp_path, monkeypatch):
    write(funnel(500), tmp_path / "train" / "a.parquet")
    write(funnel(3000, seed=1), tmp_path / "valid" / "a.parquet")
    pack, rows_by_thread = Packer.pack, Counter()

    def noting_pack(packer, runs, shape):
        rows_by_thread[threading.current_thread().name.partition("_")[0]] += sum(map(len, runs))
        return pack(packer, runs, shape)

    monkeypatch.setattr(Packer, "pack", noting_pack)
    funnelrank.train(small_job(tmp_path, data={"valid": str(tmp_path / "valid")}))
    assert +rows_by_thread == {"stream": 3500}
