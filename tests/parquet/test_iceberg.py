"""Iceberg's own features: hidden partitions, field ids, delete files, branches and catalogs."""

import datetime as dt
import json
import os
import shutil

import pyarrow as pa
import pytest
import yaml
from pyiceberg.manifest import DataFileContent, FileFormat
from pyiceberg.transforms import BucketTransform, DayTransform, HourTransform, MonthTransform
from pyiceberg.types import LongType

from funnelrank import UserError
from tests import programs
from tests.logs import funnel, write
from tests.tables import Iceberg, read_ids, read_rows

TIMES = ["2026-04-30 23:59:59", "2026-05-01 00:00:00", "2026-05-01 13:30:00", "2026-05-02 23:59:59", "2026-05-03"]


def at_times(times, first=0, zone="UTC"):
    stamps = pa.array([dt.datetime.fromisoformat(time) for time in times], pa.timestamp("us", zone))
    return pa.table({"row": range(first, first + len(times)), "ts": stamps})


def ids_where(path, **where):
    return read_ids({"path": path, "where": where})


@pytest.mark.parametrize(
    ("transform", "zone", "where", "expected"),
    [
        (DayTransform, "UTC", {"ts": ["2026-05-01", "2026-05-02"]}, [1, 2, 3]),
        (DayTransform, None, {"ts_day": {"one_of": ["2026-04-30", "2026-05-02"]}}, [0, 3]),
        (HourTransform, "UTC", {"ts": "2026-05-01"}, [1, 2]),
        (HourTransform, None, {"ts_hour": "2026-05-01-13"}, [2]),
        (MonthTransform, "UTC", {"ts_month": "2026-05"}, [1, 2, 3, 4]),
    ],
)
def test_where_selects_hidden_partitions(tmp_path, transform, zone, where, expected):
    Iceberg(tmp_path, at_times(TIMES, zone=zone), ("ts", transform()))
    assert ids_where(tmp_path, **where) == expected


@pytest.mark.parametrize(
    ("transform", "where", "message"),
    [
        (DayTransform(), {"ts": ["2026-05-01 12:00:00", "2026-05-02"]}, '"ts" like 2026-05-01, not 2026-05-01 12:00'),
        (HourTransform(), {"ts_hour": ["2026-05-01", "2026-05-02"]}, '"ts_hour" like 2026-05-01-13'),
        (MonthTransform(), {"ts": "2026-05-01"}, 'not partitioned by "ts".*ts_month'),
        (BucketTransform(4), {"ts": "2026-05-01"}, 'not partitioned by "ts".*ts_bucket'),
    ],
)
def test_a_where_that_would_cut_through_a_partition_is_refused(tmp_path, transform, where, message):
    Iceberg(tmp_path, at_times(TIMES), ("ts", transform))
    with pytest.raises(UserError, match=message):
        ids_where(tmp_path, **where)


def test_files_from_before_a_change_of_partitioning_matter_only_if_they_may_hold_the_days(tmp_path):
    table = Iceberg(tmp_path, at_times(TIMES[:2]))
    with table.table.update_spec() as spec:
        spec.add_field("ts", DayTransform())
    table.append(at_times(TIMES[2:], first=2))
    assert read_ids(tmp_path) == [0, 1, 2, 3, 4]
    assert ids_where(tmp_path, ts=["2026-05-02", "2026-05-03"]) == [3, 4]
    with pytest.raises(UserError, match='is not partitioned by "ts"'):
        ids_where(tmp_path, ts="2026-05-01")


def test_the_manifests_of_other_days_are_not_read(tmp_path):
    table = Iceberg(tmp_path, at_times(TIMES[:1]), ("ts", DayTransform()))
    (first_manifest,) = tmp_path.glob("metadata/*-m0.avro")
    table.append(at_times(TIMES[1:], first=1))
    first_manifest.unlink()
    assert ids_where(tmp_path, ts="2026-05-01") == [1, 2]
    with pytest.raises(UserError, match=f"A manifest of snapshot {table.snapshot} .* is gone"):
        read_ids(tmp_path)


def test_columns_are_found_by_field_id_after_renames_and_drops(tmp_path):
    rows = {
        "row": [0, 1],
        "low": pa.array([1, 2], pa.int32()),
        "high": [8, 9],
        "score": [4, 5],
        "user": [{"age": 30}, None],
        "seen": [[{"item": 1}, None], None],
    }
    table = Iceberg(tmp_path, pa.table(rows))
    first = table.snapshot
    changes = [
        ("rename_column", "low", "swapped"),
        ("rename_column", "high", "low"),
        ("rename_column", "swapped", "high"),
        ("update_column", "high", LongType()),
        ("rename_column", "user.age", "years"),
        ("add_column", ("user", "age"), LongType()),
        ("rename_column", "seen.element.item", "video"),
        ("delete_column", "score"),
        ("add_column", "score", LongType()),
    ]
    for method, *arguments in changes:
        with table.table.update_schema() as schema:
            getattr(schema, method)(*arguments)
    assert read_rows(tmp_path, "row", "low", "high", "score", "user.years", "user.age", "seen.video") == [
        (0, 8, 1, None, 30, None, [1, None]),
        (1, 9, 2, None, None, None, []),
    ]
    assert read_rows({"path": tmp_path, "snapshot": first}, "low", "score") == [(1, 4), (2, 5)]


def test_a_column_that_was_added_with_a_default_has_it_in_earlier_rows(tmp_path):
    table = Iceberg(tmp_path, pa.table({"row": [0]}))
    with table.table.update_schema() as schema:
        schema.add_column("slot", LongType(), default_value=3)
    assert read_rows(tmp_path, "row", "slot") == [(0, 3)]


def test_a_file_without_field_ids_is_read_by_the_name_mapping_or_refused(tmp_path):
    table = Iceberg(tmp_path / "table", pa.table({"id": [0]}))
    table.table.add_files([str(write({"id": [1]}, tmp_path / "imported.parquet"))])
    with table.table.update_schema() as schema:
        schema.rename_column("id", "row")
    assert read_ids(table.path) == [0, 1]
    with table.table.transaction() as transaction:
        transaction.remove_properties("schema.name-mapping.default")
    with pytest.raises(UserError, match=r"imported.parquet: has none of the columns.*name-mapping"):
        read_ids(table.path)


def test_position_deletes_are_honoured(tmp_path):
    table = Iceberg(tmp_path, pa.table({"row": range(10)}), **{"write.parquet.row-group-limit": "4"})
    (first,) = (task.file.file_path for task in table.table.scan().plan_files())
    table.append(pa.table({"row": range(10, 14)}))
    (second,) = {task.file.file_path for task in table.table.scan().plan_files()} - {first}
    table.add_delete_file(pa.table({"file_path": [first, first, second], "pos": [1, 9, 0]}))
    table.add_delete_file(pa.table({"file_path": [first, first], "pos": [1, 4]}))
    assert read_ids(tmp_path) == sorted(table.read()["row"].to_pylist()) == [0, 2, 3, 5, 6, 7, 8, 11, 12, 13]


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ({"content": DataFileContent.EQUALITY_DELETES}, "has equality delete files"),
        ({"file_format": FileFormat.PUFFIN}, "lists deleted rows as PUFFIN"),
    ],
)
def test_other_deletes_are_refused_by_name(tmp_path, kind, message):
    Iceberg(tmp_path, pa.table({"row": range(3)})).add_delete_file(pa.table({"row": [1]}), **kind)
    with pytest.raises(UserError, match=f"{message}.*rewrite_data_files"):
        read_ids(tmp_path)


def test_tags_branches_and_a_rollback_choose_the_snapshot(tmp_path):
    table = Iceberg(tmp_path, pa.table({"row": [0]}))
    first = table.snapshot
    table.table.manage_snapshots().create_tag(first, "launch").create_branch(first, "audit").commit()
    table.table.append(pa.table({"row": [1]}), branch="audit")
    table.append(pa.table({"row": [2]}))
    assert [read_ids({"path": tmp_path, "snapshot": name}) for name in ("launch", "audit", "main")] == [
        [0],
        [0, 1],
        [0, 2],
    ]
    table.table.manage_snapshots().rollback_to_snapshot(first).commit()
    assert read_ids(tmp_path) == [0]


def test_a_folder_with_a_failed_commit_is_refused_and_its_catalog_knows_the_truth(tmp_path):
    database = f"sqlite:///{tmp_path}/catalog.db"
    table = Iceberg(tmp_path / "logs", funnel(200), catalog=database)
    current = table.table.metadata_location.removeprefix("file://")
    shutil.copy(current, tmp_path / "logs" / "metadata" / "00001-lost-the-race.metadata.json")
    with pytest.raises(UserError, match=r"lost-the-race.* could be the current metadata.*`catalog`"):
        read_ids(table.path)
    assert read_ids(current) == list(range(200))

    def check(name):
        job = {
            "run": {"dir": str(tmp_path / "run")},
            "data": {"train": {"path": name, "catalog": "test"}},
            "features": {"price": "number"},
            "tasks": {"click": {"label": "click"}},
            "train": {"epochs": 1},
        }
        (tmp_path / ".pyiceberg.yaml").write_text(
            yaml.safe_dump({"catalog": {"test": {"type": "sql", "uri": database}}})
        )
        environment = os.environ | {"PYICEBERG_HOME": str(tmp_path)}
        return json.loads(programs.run("check", programs.job_file(job, tmp_path), "--json", env=environment).stdout)

    assert check("shop.logs")["data"]["train"]["rows"] == 200
    assert 'shop.log: cannot be loaded from the Iceberg catalog "test"' in check("shop.log")["findings"][0]["message"]


def test_a_table_that_was_created_again_is_not_mistaken_for_the_old_one(tmp_path):
    Iceberg(tmp_path, pa.table({"row": [0]})).append(pa.table({"row": [1]}))
    Iceberg(tmp_path, pa.table({"row": [2]}))
    with pytest.raises(UserError, match="the table was created again"):
        read_ids(tmp_path)
