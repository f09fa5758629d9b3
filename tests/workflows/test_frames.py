"""Data frames in place of paths, and a dict of overrides."""

import datetime as dt
import os
import subprocess
import sys
import tempfile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import funnelrank
from funnelrank import UserError
from funnelrank.job import syntax
from funnelrank.job.load import load_job
from tests.logs import funnel, small_job, write

TRAIN, TEST = funnel(1000), funnel(200, seed=1)
KINDS = {"pandas": pa.Table.to_pandas, "polars": pl.from_arrow, "arrow": lambda table: table}


@pytest.fixture(scope="module")
def from_files(tmp_path_factory):
    """A run that was trained on a file, and its predictions for another."""
    folder = tmp_path_factory.mktemp("files")
    write(TRAIN, folder / "train" / "a.parquet")
    funnelrank.train(small_job(folder))
    funnelrank.predict(folder / "run", write(TEST, folder / "test.parquet"), out=folder / "out.parquet")
    return folder, pq.read_table(folder / "out.parquet")


def open_files():
    return sorted(os.listdir("/proc/self/fd"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_frame_gives_the_same_model_and_results_as_its_file(tmp_path, from_files, kind):
    folder, expected = from_files
    train, test = KINDS[kind](TRAIN), KINDS[kind](TEST)
    job = small_job(tmp_path, data={"train": train})
    assert funnelrank.check(job)["data"]["train"]["rows"] == 1000
    funnelrank.train(job)
    assert type(job["data"]["train"]) is type(train)
    assert funnelrank.evaluate(tmp_path / "run", test) == funnelrank.evaluate(folder / "run", folder / "test.parquet")
    predictions = funnelrank.predict(tmp_path / "run", test)
    assert type(predictions) is type(test)
    assert pa.table(predictions).to_pydict() == expected.to_pydict()


def test_pandas_indexes_categoricals_and_missing_values_are_understood(from_files):
    run = from_files[0] / "run"
    frame = pd.DataFrame(
        {
            "colour": pd.Categorical(["red", None, "blue"], ["unused", "blue", "red"]),
            "price": [0.5, np.nan, 0.1],
            "order": pd.array([2**60 + 1, None, 3], "Int64"),
            7: ["a", np.nan, "c"],
        },
        index=pd.Index([9, 4, 9], name="user"),
    )
    plain = pa.table({"user": [9, 4, 9], "colour": ["red", None, "blue"], "price": [0.5, None, 0.1]})
    predictions = funnelrank.predict(run, frame, keep=["order", "7"])
    assert predictions.index.equals(frame.index)
    assert predictions["pred_click"].tolist() == funnelrank.predict(run, plain)["pred_click"].to_pylist()
    assert predictions["order"].tolist() == [2**60 + 1, None, 3]
    assert len(funnelrank.predict(run, frame.iloc[:0])) == 0
    in_polars = pl.from_arrow(plain).with_columns(pl.col("colour").cast(pl.Categorical))
    assert funnelrank.predict(run, in_polars)["pred_click"].to_list() == predictions["pred_click"].tolist()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pd.DataFrame({"user": [1, "two"]}), 'DATA: column "user" of the data frame cannot be read'),
        (pd.DataFrame([[1, 2]], columns=["user", "user"]), '2 columns of the data frame are called "user"'),
        (pd.DataFrame([[1]], columns=pd.MultiIndex.from_tuples([("a", "b")])), "several levels"),
        (pd.DataFrame({"user": [1]}), '<data frame: DATA>: no column "click"'),
        (pd.DataFrame({"a": [1]}, pd.MultiIndex.from_tuples([(1, 2)], names=["b", "b"])), '2 columns .* called "b"'),
        (pd.DataFrame({"at": [dt.date(2026, 5, 1), dt.datetime(2026, 5, 1, 10)]}), '"at".*mixes dates and times'),
        (pl.DataFrame({"user": pl.Series([object()], dtype=pl.Object)}), '"user".*holds Python objects'),
        (pd.DataFrame(), "has no columns"),
        (pd.Series([1]), "this Series cannot be read as a table"),
        (pl.LazyFrame({"user": [1]}), r"Call its collect\(\)"),
        (pa.table({"user": [{}]}), 'column "user" of the data frame holds struct<>'),
        ({"path": TEST, "where": {"colour": "red"}}, "Filter the frame itself"),
    ],
)
def test_a_frame_that_cannot_be_read_is_refused_with_the_cause(from_files, data, message):
    with pytest.raises(UserError, match=message):
        funnelrank.evaluate(from_files[0] / "run", data)


def test_a_run_on_a_frame_resumes_on_the_same_rows_and_on_no_others(tmp_path):
    job = small_job(tmp_path, data={"train": TRAIN, "valid": 0.2})
    funnelrank.train(job)
    rechunked = pa.concat_tables([TRAIN.slice(0, 333), TRAIN.slice(333)])
    assert funnelrank.train(job, {"data.train": rechunked, "train.epochs": 2})["rows"] == 1600

    clicks = TRAIN["click"].to_numpy().copy()
    swapped = [clicks.argmin(), clicks.argmax()]
    clicks[swapped] = 1, 0  # the footer's statistics stay the same
    with pytest.raises(UserError, match=r"data.train: changed <data frame: data.train>"):
        funnelrank.train(job, {"data.train": TRAIN.set_column(4, "click", pa.array(clicks))})
    with pytest.raises(UserError, match=r"data.train: was a data frame in a Python program.*Pass the frame again"):
        funnelrank.fuse(tmp_path / "run")
    with pytest.raises(UserError, match="was trained on <data frame: DATA>"):
        funnelrank.fuse(tmp_path / "run", TRAIN)


def test_two_workers_train_on_a_frame_and_leave_no_file(tmp_path, from_files, monkeypatch):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    assert funnelrank.train(small_job(tmp_path, data={"train": TRAIN}), {"launch.workers": 2})["rows"] == 1000
    predictions = funnelrank.predict(tmp_path / "run", TEST)
    np.testing.assert_allclose(predictions["pred_click"], from_files[1]["pred_click"], atol=1e-4)
    before = open_files()
    with pytest.raises(UserError, match="no column"):
        funnelrank.predict(tmp_path / "run", TEST.drop_columns("price"))
    assert open_files() == before
    assert list(scratch.iterdir()) == []


def test_a_killed_program_leaves_no_copy_of_its_frame(tmp_path):
    program = """
import os, signal, pyarrow as pa
from funnelrank.parquet.frames import frame_as_path
with frame_as_path(pa.table({"x": [1]}), "DATA"):
    os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", program], env=os.environ | {"TMPDIR": str(tmp_path)}).returncode == -9
    assert list(tmp_path.iterdir()) == []


def test_workers_on_other_machines_are_refused_before_they_start(tmp_path, from_files):
    on_ray, folder = {"launch.backend": "ray"}, from_files[0]
    with pytest.raises(UserError, match="cannot read a data frame"):
        funnelrank.train(small_job(tmp_path, data={"train": TRAIN}), on_ray)
    with pytest.raises(UserError, match="cannot read a data frame"):
        funnelrank.evaluate(folder / "run", TEST, on_ray)
    with pytest.raises(UserError, match="Pass `out`"):
        funnelrank.predict(folder / "run", folder / "test.parquet", on_ray)


def test_the_draft_of_a_frame_takes_the_frame_as_an_override(tmp_path):
    frame = TRAIN.to_pandas()
    job = syntax.parse(funnelrank.init(frame, labels=["click", "buy"]))
    assert {"user", "colour", "price"} <= job["features"].keys()
    data = funnelrank.check(job, {"data.train": [frame[:300], frame[300:]], "data.valid": TEST})["data"]
    assert (data["train"]["rows"], data["valid"]["rows"]) == (1000, 200)
    assert "was a data frame" in funnelrank.check(job)["findings"][0]["message"]
    with pytest.raises(UserError, match="A data frame goes inside the job"):
        funnelrank.train(frame)
    with pytest.raises(UserError, match=r"run.dir: cannot be a data frame"):
        funnelrank.train(job, {"run.dir": frame})


def test_a_dict_of_overrides_keeps_its_values_as_they_are(tmp_path):
    overrides = {
        "run.dir": tmp_path / "run #1",
        "data.train": {"path": ("a, b", "12"), "where": {"dt": dt.date(2026, 5, 1)}},
        "data.group": "true",
        "train.epochs": np.int64(3),
        "data.valid": 1e-5,
        "features.price": None,
    }
    job = load_job(small_job(tmp_path), overrides)
    assert (job.run.dir, job.data.group) == (f"{tmp_path}/run #1", "true")
    assert (job.data.train[0].path, job.data.train[0].where["dt"].one_of) == (["a, b", "12"], ["2026-05-01"])
    assert (job.train.epochs, job.data.valid, list(job.features)) == (3, 1e-5, ["user", "colour"])
    for bad, message in [({"train.epoch": 3}, "epochs"), ({3: 3}, "not a key"), ({"run.dir": len}, "cannot be a")]:
        with pytest.raises(UserError, match=message):
            load_job(small_job(tmp_path), bad)
