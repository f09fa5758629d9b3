"""Sources that teach only some tasks, or lack a column."""

import numpy as np
import pytest

import funnelrank
from funnelrank import UserError
from funnelrank.checkpoint.loading import StoredTensors
from funnelrank.embeddings.shards import whole_shard
from funnelrank.runs.folder import RunFolder
from funnelrank.storage import locate
from tests.logs import funnel, small_job, write

DAYS = [funnel(600, seed) for seed in range(3)]
DAYS = [day.set_column(1, "user", [np.arange(600) % 150]) for day in DAYS]
TASKS = {"click": {"label": "click"}, "buy": {"label": "buy", "given": "click", "method": "esmm"}}


def source(folder, number, *skipped, **keys):
    return {"path": str(folder / f"{number}.parquet"), "skip_tasks": list(skipped), **keys}


def train(folder, name, sources, start=None, tasks=TASKS):
    run = {"dir": str(folder / name), "counts_half_life": 1e9} | ({"warm_start": str(folder / start)} if start else {})
    return funnelrank.train(small_job(folder, run=run, data={"train": sources}, tasks=tasks))


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """A run that learns day 0's clicks, and then one that learns its buys and day 1's clicks."""
    folder = tmp_path_factory.mktemp("chain")
    for number, day in enumerate(DAYS):
        write(day, folder / f"{number}.parquet")
    train(folder, "first", [source(folder, 0)], tasks={"click": TASKS["click"]})
    train(folder, "second", [source(folder, 0, "click"), source(folder, 1, "buy")], start="first")
    return folder


def test_the_counts_have_each_label_once(chain):
    import torch

    run = RunFolder(locate(chain / "second"))
    counts = whole_shard("counts/user", torch.empty(1000, 4))
    StoredTensors(run.checkpoints.best().folder).fill([counts])
    clicks = [day["click"].to_numpy().sum() for day in DAYS]
    expected = [clicks[0], 1200, DAYS[0]["buy"].to_numpy().sum(), clicks[0] + clicks[1]]  # rows, then sums, by name
    assert counts.tensor.sum(0).tolist() == pytest.approx(expected)


def test_rows_are_held_out_only_for_the_tasks_that_have_not_learnt_them(chain):
    data = [source(chain, 1, "click"), source(chain, 2, "buy")]
    tasks = funnelrank.compare(chain / "second", chain / "second", data)["tasks"]
    assert (tasks["click"]["rows"], tasks["buy"]["rows"]) == (600, DAYS[1]["click"].to_numpy().sum())
    for spent in (source(chain, 1), source(chain, 1, "buy"), source(chain, 0, "click"), source(chain, 0, "buy")):
        with pytest.raises(UserError, match="was trained on"):
            funnelrank.compare(chain / "second", chain / "second", [spent])


def test_a_warm_start_may_skip_a_known_task_whose_column_is_bad_and_may_lack_a_feature(chain):
    write(DAYS[2].drop_columns(["price", "buy"]).append_column("buy", [np.full(600, 7)]), chain / "3.parquet")
    with pytest.raises(UserError, match='no column "price"'):
        train(chain, "third", [source(chain, 3, "buy")], start="second")
    odd = source(chain, 3, "buy", may_lack="price")
    assert train(chain, "third", [odd], start="second")["rows"] == 600
    with pytest.raises(UserError, match="holds another job"):
        train(chain, "second", [source(chain, 0), source(chain, 1, "buy")], start="first")
    with pytest.raises(UserError, match='every source skips task "buy"'):
        train(chain, "fourth", [odd], start="first")
    with pytest.raises(UserError, match='skip_tasks names no task: "bay"'):
        train(chain, "fourth", [source(chain, 2, "bay")])
