"""A chain of warm starts with `run.forget_after`."""

from functools import partial

import numpy as np
import pyarrow as pa
import pytest

import funnelrank
from funnelrank import UserError
from funnelrank.checkpoint import table_rows
from funnelrank.features.sketch import HashSketch
from funnelrank.job.load import load_job
from funnelrank.job.schema import Forgetting
from funnelrank.planning import planner
from funnelrank.planning.order import choose_order
from tests.logs import columns, small_job, write
from tests.workers import largest_difference, on_workers, stored_tensors
from tests.workflows.churn import DAYS, GONE, NEW, ONLY_IN_A_HISTORY, RESTING, STEADY, encoding_of, job_of, rows_of_keys

FROZEN = ["train.optimizer.lr=1e-20", "embeddings.lr=1e-20"]


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chain")
    for day, keys in enumerate(DAYS):
        write(rows_of_keys(keys, day), folder / f"{day}.parquet")
        funnelrank.train(job_of(folder, day))
    return folder


def state_of(run, feature, keys):
    """The embedding, the optimizer's state and the counts that a run has for each key."""
    rows = encoding_of(run).tables[feature].rows_of(feature, pa.array(keys))
    tensors = stored_tensors(run)
    return [tensors[f"{kind}/{feature}"][rows] for kind in ("table", "table_optimizer", "counts")]


def alone_in_their_rows(chain, keys):
    table = encoding_of(chain / "run3").tables["user"]
    everyone = np.r_[GONE, RESTING, STEADY, NEW, ONLY_IN_A_HISTORY]
    sharing = np.bincount(table.rows_of("user", pa.array(everyone)))
    return keys[sharing[table.rows_of("user", pa.array(keys))] == 1]


def test_a_value_leaves_the_vocabulary_once_it_has_been_idle_for_the_stated_time(chain):
    before, after = (encoding_of(chain / run).tables["shop"] for run in ("run2", "run3"))
    assert sorted(before.values) == [*GONE, *RESTING, *STEADY]
    assert sorted(after.values) == [*RESTING, *STEADY, *NEW]


def test_a_small_vocabulary_and_a_served_value_are_never_forgotten(chain):
    tables = encoding_of(chain / "run3").tables
    assert tables["month"].values == [0, 1, 2, 3]
    assert sorted(tables["slot"].values) == [0, *RESTING, *STEADY, *NEW]


@pytest.mark.parametrize("feature", ["shop", "user"])
def test_a_key_that_stays_keeps_its_embedding_its_optimizers_state_and_its_counts(chain, feature):
    keys = alone_in_their_rows(chain, RESTING)
    weights, sums, counts = state_of(chain / "run2", feature, keys)
    assert sums.all() and counts[:, 0].all()
    for kept, expected in zip(state_of(chain / "run3", feature, keys), (weights, sums, counts / 2), strict=True):
        np.testing.assert_array_equal(kept, expected)


def test_an_idle_hashed_row_starts_afresh_and_a_history_keeps_a_row_alive(chain):
    keys = alone_in_their_rows(chain, GONE)
    weights, sums, counts = state_of(chain / "run2", "user", keys)
    assert np.abs(weights).max() > 0.02 and sums.all() and counts.any()
    weights, sums, counts = state_of(chain / "run3", "user", keys)
    assert 0 < np.abs(weights).max() <= 0.01 and not sums.any() and not counts.any()
    row = encoding_of(chain / "run3").tables["user"].rows_of("user", pa.array([ONLY_IN_A_HISTORY]))
    assert stored_tensors(chain / "run3")["idle/user"][row] == 0


def test_a_new_value_inherits_no_counts_and_the_old_ones_predict_as_before(chain, tmp_path, monkeypatch):
    monkeypatch.setattr(table_rows, "CHUNK_BYTES", 1000)  # so that a table is many blocks
    funnelrank.train(job_of(chain, 3, "frozen", counts_half_life=1e30), FROZEN)
    _, _, counts = state_of(chain / "frozen", "shop", NEW)
    assert counts[:, 0].max() <= 12
    data = write(rows_of_keys(alone_in_their_rows(chain, RESTING)), tmp_path / "r.parquet")
    for run in ("run2", "frozen"):
        funnelrank.predict(chain / run, data, out=tmp_path / f"{run}.parquet")
    before, after = (columns(tmp_path / f"{run}.parquet")["pred_click"] for run in ("run2", "frozen"))
    assert before.std() > 0.005
    np.testing.assert_allclose(after, before, rtol=1e-5)


def test_a_forgotten_user_counts_as_unseen(chain):
    data = write(rows_of_keys(np.r_[GONE, RESTING[:50]]), chain / "later.parquet")
    seen = funnelrank.evaluate(chain / "run3", data)["seen"]["user"]
    assert (seen["unseen"]["rows"], seen["seen"]["rows"]) == (12 * len(GONE), 12 * 50)


def test_a_run_that_kept_no_idle_times_counts_as_just_seen(chain):
    funnelrank.train(job_of(chain, 2, "untimed", forget_after=None))
    funnelrank.train(job_of(chain, 3, "after", warm_start=str(chain / "untimed"), forget_after="1h", period="1h"))
    table = encoding_of(chain / "after").tables["shop"]
    idle = stored_tensors(chain / "after")["idle/shop"]
    assert set(idle[table.rows_of("shop", pa.array(GONE))]) == {3600}


def test_a_key_counts_as_seen_even_if_training_drops_or_hides_all_its_rows(chain, tmp_path, monkeypatch):
    def plan_hiding(*arguments):
        order = choose_order(*arguments)
        return order.model_copy(update={"hidden_ids": {"user": 0.9, "shop": 0.9}, "on_disk": True, "window": 500})

    monkeypatch.setattr(planner, "choose_order", plan_hiding)
    job = job_of(chain, 3, dir=str(tmp_path / "run"))
    funnelrank.train(job, ["data.negative_sampling={task: click, rate: 0.1}"])
    _, sums, _ = state_of(tmp_path / "run", "shop", NEW)
    assert (sums == 0).sum() > 20  # no step has looked these up
    idle, unsampled_idle = (
        {name: times for name, times in stored_tensors(run).items() if name.startswith("idle/")}
        for run in (tmp_path / "run", chain / "run3")
    )
    assert largest_difference(idle, unsampled_idle) == 0


def test_a_resumed_run_remembers_what_it_looked_up(chain):
    job = job_of(chain, 3, "resumed")
    funnelrank.train(job)
    funnelrank.train(job, ["train.epochs=2"])
    funnelrank.train(job_of(chain, 3, "unbroken"), ["train.epochs=2"])
    assert largest_difference(stored_tensors(chain / "resumed"), stored_tensors(chain / "unbroken")) == 0


def test_three_workers_forget_as_one_does(chain):
    shardings = {"rows": ["embeddings.sharding=row_wise"], "tables": ["embeddings.sharding=table_wise"]}
    calls = {name: partial(funnelrank.train, job_of(chain, 3, name), keys) for name, keys in shardings.items()}
    calls["next"] = partial(funnelrank.train, job_of(chain, 0, "next", warm_start=str(chain / "rows")))
    adagrad = ["embeddings.optimizer=adagrad"]
    calls["columns"] = partial(
        funnelrank.train, job_of(chain, 3, "columns"), [*adagrad, "embeddings.sharding=column_wise"]
    )
    on_workers(3, calls)
    funnelrank.train(job_of(chain, 3, "whole"), adagrad)
    assert largest_difference(stored_tensors(chain / "columns"), stored_tensors(chain / "whole")) < 1e-3
    for name in shardings:
        assert encoding_of(chain / name) == encoding_of(chain / "run3")
        assert largest_difference(stored_tensors(chain / name), stored_tensors(chain / "run3")) < 1e-3
    funnelrank.train(job_of(chain, 0, "alone", warm_start=str(chain / "run3")))
    assert encoding_of(chain / "next").tables == encoding_of(chain / "alone").tables


def test_the_tables_stop_growing_when_every_day_has_new_keys(tmp_path):
    sizes = []
    for day in range(9):
        keys = np.arange(9000) + 9000 * day
        write({"user": keys, "shop": keys, "click": keys % 2}, tmp_path / f"{day}.parquet")
        job = job_of(tmp_path, day, forget_after="1d") | {"features": {"user": "id", "shop": "category"}}
        funnelrank.train(job, ["train.batch_size=9000"])
        tables = encoding_of(tmp_path / f"run{day}").tables
        sizes.append((tables["user"].rows, tables["shop"].rows, len(tables["shop"].values)))
    assert set(sizes[1:]) == {(200_000, 18_001, 18_000)}


def test_a_sketch_forgets_each_sighting_at_its_own_time():
    random = np.random.default_rng(0)
    days = [random.integers(0, 40, 30).astype(np.uint64) for _ in range(12)]
    sketch = HashSketch()
    for day, hashes in enumerate(days):
        sketch = sketch.a_period_later(Forgetting(after=20, period=10)).with_hashes(hashes, max_count=3)
        distinct, counts = np.unique(np.concatenate(days[max(day - 2, 0) : day + 1]), return_counts=True)
        np.testing.assert_array_equal(sketch.sorted_hashes, distinct.repeat(counts.clip(max=3)))


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("run.forget_after=30", "run.forget_after: 30 is not a length of time"),
        ("run.forget_after=0d", "would forget every value"),
        ("run.period=1h", "would be ignored without run.forget_after"),
    ],
)
def test_a_time_that_makes_no_sense_is_refused(tmp_path, key, message):
    with pytest.raises(UserError, match=message):
        load_job(small_job(tmp_path), [key])
