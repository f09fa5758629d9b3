from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import funnelrank
from funnelrank.job.load import load_job
from tests.logs import columns

EXAMPLES = Path(__file__).parents[2] / "examples"
OUTPUTS = {
    "feed": {"pred_click", "pred_watch", "pred_watch_joint", "pred_completion", "pred_completion_joint"},
    "sales": {"pred_connect", "pred_handover", "pred_handover_joint"},
}
# The keys in which each rung differs from the one before, or the sections that hold them.
CHANGES = {
    "feed/1-towers": None,
    "feed/2-click-weight": {"tasks.click"},
    "feed/3-log-loss": {"tasks.completion"},
    "feed/4-gated": {"model"},
    "feed/5-cgc": {"model"},
    "sales/1-xgboost": None,
    "sales/2-mmoe": {"features.leaves", "features.calls", "model", "train"},
    "sales/3-esmm": {"tasks.handover"},
    "sales/4-ple": {"tasks.call_30s", "tasks.handover_30s", "model"},
    "sales/5-bias": {"features.position", "features.claim_count", "features.hour", "model"},
}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """A working directory with the logs where the job files expect them."""
    folder = tmp_path_factory.mktemp("ladders")
    for ladder in OUTPUTS:
        for seed, (part, rows) in enumerate({"train": 1500, "valid": 300}.items()):
            funnelrank.simulate(rows=rows, out=folder / "logs" / ladder / part, scenario=ladder, seed=seed)
    return folder


def parts(rung):
    job = load_job(EXAMPLES / f"{rung}.yaml").resolved()
    del job["run"]["dir"]
    return {f"{key}.{name}": each for key in ("features", "tasks") for name, each in job.pop(key).items()} | job


@pytest.mark.parametrize("ladder", OUTPUTS)
def test_each_rung_changes_only_what_it_is_meant_to(ladder):
    rungs = [f"{ladder}/{path.stem}" for path in sorted((EXAMPLES / ladder).glob("*.yaml"))]
    assert rungs == [rung for rung in CHANGES if rung.startswith(ladder)]
    for lower, upper in pairwise(rungs):
        before, after = parts(lower), parts(upper)
        assert {key for key in before | after if before.get(key) != after.get(key)} == CHANGES[upper]


@pytest.mark.parametrize("rung", CHANGES)
def test_a_rung_trains_and_predicts(rung, logs, monkeypatch):
    monkeypatch.chdir(logs)
    ladder = rung.partition("/")[0]
    funnelrank.train(EXAMPLES / f"{rung}.yaml", ["train.epochs=1", "train.batch_size=500"])
    funnelrank.predict(f"runs/{rung}", f"logs/{ladder}/valid", out=f"{rung}.parquet")
    predictions = columns(f"{rung}.parquet")
    assert set(predictions) == OUTPUTS[ladder]
    for values in predictions.values():
        assert len(values) == 300
        assert np.isfinite(values).all()
        assert len(np.unique(values)) > 100


def test_the_xgboost_rung_runs_through_baseline(logs, monkeypatch):
    monkeypatch.chdir(logs)
    result = funnelrank.baseline(EXAMPLES / "sales/1-xgboost.yaml", kind="funnel")
    assert result["rows"] == 300
    assert result["tasks"]["connect"]["auc"] > 0.55
    assert result["funnel"]["task"] == "handover"
