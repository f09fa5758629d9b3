"""What commit 65be727 stored opens, scores as it did then, and trains on.

`version1/` was written by that commit, from made-up rows: a finished run with a fusion, a run that a signal stopped,
a bundle, and what that commit predicted with each. Never write it again with later code.
"""

import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import funnelrank
from tests.logs import columns


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "version1", tmp_path / "version1"))


def predicted(model):
    funnelrank.predict(model, "valid.parquet", out="now.parquet")
    return columns("now.parquet")


def assert_as_then(found, name, tolerance):
    """An amount is held to a share of its size, and a probability to a distance."""
    then = columns(f"predictions/{name}.parquet")
    assert found.keys() == then.keys()
    for column, expected in then.items():
        assert found[column] == pytest.approx(expected, rel=tolerance, abs=tolerance), column


@pytest.mark.parametrize("model", ["finished", "stopped", "bundle"])
def test_it_scores_as_it_did(model):
    assert_as_then(predicted(model), model, 1e-6)


def test_a_scorer_gives_the_bundles_scores():
    scored = funnelrank.Scorer.load("bundle").score(pq.read_table("valid.parquet"))
    assert_as_then({name: scored[name].to_numpy() for name in scored.column_names}, "bundle", 1e-6)


def test_the_finished_run_exports_the_same_bundle():
    funnelrank.export("finished", out="again")
    assert_as_then(predicted("again"), "bundle", 1e-6)


def test_the_stopped_run_goes_on_to_the_model_that_it_would_have_reached():
    """Its rows fill whole batches. With a short last batch, its two lanes would now be cut at another row."""
    assert funnelrank.train("job.yaml", ["run.dir=stopped"])["steps"] == 20
    assert_as_then(predicted("stopped"), "stopped-at-its-end", 1e-4)


def test_the_finished_run_takes_another_epoch():
    Path("finished/fusion.json").unlink()
    assert funnelrank.train("job.yaml", ["train.epochs=3"])["steps"] == 30
    assert_as_then(predicted("finished"), "finished-after-a-third-epoch", 1e-4)


@pytest.mark.parametrize("forget_after", ["null", "1h"])
def test_a_new_run_starts_warm_from_the_finished_one(forget_after):
    rates = ["train.optimizer.lr=1e-9", "embeddings.lr=1e-9", f"run.forget_after={forget_after}"]
    funnelrank.train("job.yaml", ["run.dir=next", "run.warm_start=finished", "train.epochs=1", *rates])
    Path("finished/fusion.json").unlink()
    warm, before = predicted("next"), predicted("finished")
    assert warm["pred_click"] == pytest.approx(before["pred_click"], abs=1e-5)
