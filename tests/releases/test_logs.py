"""Which periods a log has, and which of them are complete."""

from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest

from funnelrank import UserError
from funnelrank.releases.logs import open_log
from funnelrank.storage import locate
from tests.logs import write
from tests.tables import Delta, read_ids


def log_of(root, *folders, markers=(), unit=None, earliest=""):
    for row, folder in enumerate(folders):
        write({"row": [row]}, root / folder / "a.parquet")
    for folder in markers:
        (root / folder / "_SUCCESS").touch()
    return open_log(locate(root), unit, earliest)


def complete(log):
    return [period for period in log.periods if log.stamp(period)]


@pytest.mark.parametrize(
    ("folder", "period"),
    [
        ("dt=2026-05-01", "2026-05-01"),
        ("country=de/date=20260501/shop=7", "2026-05-01"),
        ("year=2026/month=5/day=1", "2026-05-01"),
        ("dt=2026-05-01 00%3A00%3A00", "2026-05-01"),
        ("train/dt=2026-05-01/hour=7", "2026-05-01T07"),
        ("year=2026/month=05/day=01/country=de/hr=07", "2026-05-01T07"),
        ("ts=2026-05-01-07", "2026-05-01T07"),
        ("ts=2026050107", "2026-05-01T07"),
    ],
)
def test_a_partition_names_its_day_or_hour(tmp_path, folder, period):
    log = log_of(tmp_path, folder)
    assert log.periods == [period] and read_ids(log.source(period)) == [0]


def test_a_period_gathers_its_folders_and_hours_can_be_taken_as_days(tmp_path):
    folders = ["train/dt=2026-05-01/hour=22", "train/dt=2026-05-01/hour=23", "valid/dt=2026-05-01/hour=23"]
    assert read_ids(log_of(tmp_path, *folders).source("2026-05-01T23")) == [1, 2]
    assert read_ids(log_of(tmp_path, unit="day").source("2026-05-01")) == [0, 1, 2]
    assert log_of(tmp_path, earliest="2026-05-01T23").periods == ["2026-05-01T23"]


@pytest.mark.parametrize(
    ("markers", "expected"),
    [([], [1, 2]), (["."], [1, 2, 3]), (["dt=2026-05-01", "dt=2026-05-03"], [1, 3])],
)
def test_markers_say_which_periods_are_complete_and_otherwise_a_later_period_does(tmp_path, markers, expected):
    log = log_of(tmp_path, *(f"dt=2026-05-0{number}" for number in (1, 2, 3)), markers=markers)
    assert complete(log) == [f"2026-05-0{number}" for number in expected]


def test_a_period_that_is_being_written_is_incomplete_and_a_rewritten_one_has_another_stamp(tmp_path):
    before = log_of(tmp_path, "dt=2026-05-01", "dt=2026-05-02", "dt=2026-05-03", markers=["."]).stamp("2026-05-03")
    (tmp_path / "dt=2026-05-01/_temporary").mkdir()
    (tmp_path / "dt=2026-05-02/b.parquet").touch()
    log = log_of(tmp_path, "dt=2026-05-03")
    assert complete(log) == ["2026-05-03"] and log.stamp("2026-05-03") != before


def test_a_table_gives_its_live_rows(tmp_path):
    table = Delta(tmp_path / "t", pa.table({"row": [0, 1], "dt": ["2026-05-01", "2026-05-02"]}), partition=["dt"])
    before = log_of(tmp_path / "t")
    table.overwrite(pa.table({"row": [5], "dt": ["2026-05-02"]}), dt="2026-05-02")
    log = log_of(tmp_path / "t")
    assert [read_ids(log.source(period)) for period in complete(log)] == [[0], [5]]
    assert [log.stamp(period) == before.stamp(period) for period in log.periods] == [True, False]


def test_partitions_that_a_wrong_clock_has_dated_ahead_are_no_periods(tmp_path):
    ahead = [f"dt={datetime.now(UTC).date() + timedelta(days=days)}" for days in (3, 4000)]
    log = log_of(tmp_path, "dt=2026-05-01/hour=7", "dt=2026-05-01/hour=8", *ahead, "dt=9999-12-31")
    assert log.periods == ["2026-05-01T07", "2026-05-01T08"] and complete(log) == ["2026-05-01T07"]


def test_a_period_that_has_not_ended_is_complete_only_by_its_own_marker(tmp_path):
    soon = (datetime.now(UTC) + timedelta(hours=1)).strftime("%Y-%m-%dT%H")
    Delta(tmp_path / "table", pa.table({"row": [0, 1], "ts": ["2026-05-01T07", soon]}), partition=["ts"])
    marked_above = log_of(tmp_path / "files", "ts=2026-05-01T07", f"ts={soon}", markers=["."])
    for log in (log_of(tmp_path / "table"), marked_above):
        assert log.periods == ["2026-05-01T07", soon] and complete(log) == ["2026-05-01T07"]
    assert complete(log_of(tmp_path / "files", markers=[f"ts={soon}"])) == [soon]


def test_a_log_without_periods_is_refused(tmp_path):
    with pytest.raises(
        UserError, match=r"has no partitions up to now\. Give the folder above ones such as dt=2026-05-01"
    ):
        log_of(tmp_path, "country=de")
    with pytest.raises(UserError, match="A recipe needs `period: hour`"):
        log_of(tmp_path, "dt=2026-05-01", unit="hour")
    with pytest.raises(UserError, match="is not a folder"):
        log_of(tmp_path / "absent")
