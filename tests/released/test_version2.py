"""What commit ab3b46d stored opens, scores as it did then, and trains on.

`version2/` was written by that commit, from made-up rows: a finished run, a run that was stopped at step 5 of 20, a
search, a bundle, and what that commit predicted with each. It has counted numbers, and text keys that differ only in
their spaces or accents, which it learnt apart. Never write it again with later code.
"""

import json
import shutil
from pathlib import Path

import pytest

import funnelrank
from tests.logs import snapshot
from tests.released.test_version1 import assert_as_then, predicted


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "version2", tmp_path / "version2"))


@pytest.mark.parametrize("model", ["finished", "stopped", "bundle"])
def test_it_scores_as_it_did(model):
    assert_as_then(predicted(model), model, 1e-6)


def test_the_searchs_winner_scores_as_it_did():
    assert_as_then(predicted("search/trial-001"), "search-winner", 1e-6)


def test_the_stopped_run_goes_on_to_the_model_that_it_would_have_reached(caplog):
    with caplog.at_level("INFO"):
        assert funnelrank.train("job.yaml", ["run.dir=stopped"])["steps"] == 20
    assert "Resuming from step 5" in caplog.text
    assert_as_then(predicted("stopped"), "stopped-at-its-end", 1e-4)


def test_the_search_takes_more_trials_and_keeps_its_old_ones():
    old_trials = json.loads(Path("search/tuning.json").read_text())["trials"]
    old_checkpoints = snapshot("search/trial-001/checkpoints")
    result = funnelrank.tune("job.yaml", ["train.optimizer.lr=1e-4..0.1"], trials=3, seeds=1, out="search")
    assert [trial["number"] for trial in result["trials"]] == [0, 1, 2, 3]
    assert result["trials"][3]["score"] is not None
    assert json.loads(Path("search/tuning.json").read_text())["trials"][:3] == old_trials
    assert snapshot("search/trial-001/checkpoints") == old_checkpoints


def test_the_run_exports_the_same_bundle():
    funnelrank.export("finished", out="again")
    assert_as_then(predicted("again"), "bundle", 1e-6)


def test_the_run_takes_another_epoch():
    assert funnelrank.train("job.yaml", ["train.epochs=3"])["steps"] == 30
    assert_as_then(predicted("finished"), "finished-after-a-third-epoch", 1e-4)


def test_a_warm_start_stops_counting_a_fraction():
    decisions = funnelrank.check("job.yaml", ["run.dir=next", "run.warm_start=finished"])["counts"]
    assert {name for name, decision in decisions.items() if decision["counted"]} == {"user", "item"}
    assert "fractions" in decisions["price"]["reason"]


@pytest.mark.parametrize("forget_after", ["null", "1h"])
def test_a_warm_start_keeps_the_runs_rule_for_text(monkeypatch, forget_after):
    monkeypatch.setattr("funnelrank.planning.fitting.counted._has_fractions", lambda *_: False)  # so nothing changes
    rates = ["train.optimizer.lr=1e-9", "embeddings.lr=1e-9", f"run.forget_after={forget_after}"]
    funnelrank.train("job.yaml", ["run.dir=next", "run.warm_start=finished", "train.epochs=1", *rates])
    assert_as_then(predicted("next"), "finished", 1e-5)
