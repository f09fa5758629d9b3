import pytest

from benchmarks.quality import listwise


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_on_simulated_requests_listwise_raises_ndcg_and_stays_calibrated(tmp_path, seed):
    found = next(listwise.trials(seed, toy=False)).run(tmp_path, seed)
    assert found["`listwise: 1`"]["NDCG@10"] > found["pointwise"]["NDCG@10"]
    assert found["`listwise: 1`"]["calibration"] == pytest.approx(1, abs=0.05)
