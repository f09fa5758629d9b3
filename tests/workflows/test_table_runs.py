"""Runs that train on Delta and Iceberg tables, which go on changing."""

import json
import uuid

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import funnelrank
from funnelrank import UserError
from funnelrank.job import syntax
from funnelrank.runs.folder import RunFolder
from funnelrank.storage import locate
from tests.logs import funnel, small_job
from tests.tables import Delta, Iceberg

pytestmark = pytest.mark.parametrize("writer", [Delta, Iceberg])


def day(number, rows=400, seed=None):
    log = funnel(rows, number if seed is None else seed)
    return log.append_column("dt", pa.array([f"2026-05-0{number}"] * rows))


def on_days(path, *numbers):
    return {"path": str(path), "where": {"dt": {"one_of": [f"2026-05-0{number}" for number in numbers]}}}


@pytest.mark.parametrize("store", ["disk", "s3"])
def test_kuairand_trains_on_exactly_the_snapshots_rows_after_an_overwrite(request, tmp_path, real_data, writer, store):
    columns = ["row_id", "user_id", "video_id", "tags", "duration_ms", "is_click", "is_like", "day"]
    files = sorted((real_data / "kuairand" / "train").rglob("*.parquet"))
    days = [pq.ParquetFile(file).read(columns[:-1]) for file in files]
    days = [rows.append_column("day", pa.repeat(str(number), len(rows))) for number, rows in enumerate(days)]
    s3 = request.getfixturevalue("s3") if store == "s3" else None
    path = f"s3://{s3.bucket}/{uuid.uuid4()}" if s3 else tmp_path / "logs"
    table = writer(path, pa.concat_tables(days), "day", s3)
    assert sum(map(len, days)) == 154_071

    # The day is written again with half of its rows, and with likes that have no click, which training counts.
    half = days[3].slice(0, len(days[3]) // 2)
    days[3] = half.set_column(6, half.field(6), pc.equal(half["is_click"], 0).cast(half["is_like"].type))
    table.overwrite(days[3], day="3")
    expected = pa.concat_tables(days)
    orphans = pc.sum(pc.and_(pc.equal(expected["is_like"], 1), pc.equal(expected["is_click"], 0))).as_py()

    features = {"user_id": "id", "video_id": "id", "tags": "category", "duration_ms": "number"}
    tasks = {"click": {"label": "is_click"}, "like": {"label": "is_like", "given": "click"}}
    job = small_job(tmp_path, data={"train": table.path}, features=features, tasks=tasks, train={"batch_size": 8192})
    summary = funnelrank.train(job)
    assert (summary["rows"], summary["orphans"]["like"]) == (len(expected), orphans)

    table.overwrite(days[0])
    trained_on = RunFolder(locate(tmp_path / "run")).snapshots()[0].id
    kept = ["row_id", "user_id", "tags", "is_like", "day"]
    read = funnelrank.predict(tmp_path / "run", {"path": table.path, "snapshot": trained_on}, keep=kept)
    assert read.select(kept).sort_by("row_id").to_pydict() == expected.select(kept).sort_by("row_id").to_pydict()


def test_a_run_resumes_on_its_snapshot_after_later_commits_until_that_is_removed(tmp_path, writer):
    table = writer(tmp_path / "logs", pa.concat_tables([day(1), day(2), day(3)]), "dt")
    started_on = table.snapshot
    job = small_job(tmp_path, data={"train": on_days(table.path, 1, 2), "valid": on_days(table.path, 3)})
    funnelrank.train(job, {"run.dir": tmp_path / "unbroken", "train.epochs": 2})
    funnelrank.train(job)
    (stored,) = json.loads((tmp_path / "run" / "manifest.json").read_text())["snapshots"]
    assert (stored["table"], stored["id"]) == (table.path, started_on)

    table.overwrite(day(2, 50), dt="2026-05-02")
    table.overwrite(day(3, 60), dt="2026-05-03")
    if writer is Iceberg:
        with table.table.update_schema() as schema:
            schema.rename_column("price", "cost")
    assert funnelrank.train(job, {"train.epochs": 2})["rows"] == 1600
    assert funnelrank.predict(tmp_path / "run", day(4)) == funnelrank.predict(tmp_path / "unbroken", day(4))
    assert RunFolder(locate(tmp_path / "run")).validation_rows().rows == 400

    with pytest.raises(UserError, match=r"holds another job(.|\n)*data.train: added"):
        funnelrank.train(job, {"data.train.snapshot": table.snapshot})
    table.forget_old_snapshots()
    with pytest.raises(UserError, match=rf"(is gone|has expired).*\n.*resumes only on \w+ {started_on} .*warm_start"):
        funnelrank.train(job, {"train.epochs": 3})


def test_a_day_that_was_trained_on_still_counts_as_that_when_its_files_are_rewritten(tmp_path, writer):
    table = writer(tmp_path / "logs", pa.concat_tables([day(1), day(2)]), "dt")
    funnelrank.train(small_job(tmp_path, data={"train": table.path}))
    table.overwrite(day(1, 400).slice(1), dt="2026-05-01")
    table.append(pa.concat_tables([day(2, 100, seed=9), day(3, 300)]))

    def warm(valid):
        run = {"dir": str(tmp_path / "next"), "warm_start": str(tmp_path / "run")}
        return small_job(tmp_path, run=run, data={"train": on_days(table.path, 2, 3), "valid": valid})

    with pytest.raises(UserError, match=r"run.warm_start was trained on .*dt=2026-05-01"):
        funnelrank.train(warm(on_days(table.path, 1)))
    report = funnelrank.check(warm(0.1), {"data.train": table.path})
    assert report["data"]["valid"]["rows"] == 40  # a tenth of the rows that were appended


def test_init_drafts_a_job_that_validates_on_a_tables_last_day(tmp_path, writer):
    table = writer(tmp_path / "logs", pa.concat_tables([day(1), day(2), day(3, 250)]), "dt")
    job = syntax.parse(funnelrank.init(table.path, labels=["click"]))
    data = funnelrank.check(job, {"run.dir": tmp_path / "run"})["data"]
    assert (data["train"]["rows"], data["valid"]["rows"]) == (800, 250)
