"""Posted rows of a joined table give what the same rows give in a state, and in the log."""

from datetime import date, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest

import funnelrank
from tests.state.replay import Features, RawTables, whole_log

START = datetime(2026, 3, 27)


def served_twice(raw, folder, table):
    """Returns the features of a state that has the table, and of one to which its rows after the first are posted."""
    rows = raw.tables[table]
    funnelrank.load_state(raw.prepare(folder / "all") / "state", folder / "loaded")
    raw.tables[table] = rows[:1]
    funnelrank.load_state(raw.prepare(folder / "first") / "state", folder / "posted")
    posted = Features(str(folder / "posted"))
    posted.state.record({"tables": {table: rows[1:].to_pylist()}})
    return Features(str(folder / "loaded")), posted


def test_each_type_of_column(tmp_path):
    large = 2**64 - 2
    items = {
        "item": pa.array([1, large], pa.uint64()),
        "maker": pa.array([1, large], pa.uint64()),
        "is_new": [False, True],
        "price": [Decimal("1.00"), Decimal("19.99")],
        "weight": pa.array([1, 0.1], pa.float32()),
        "released": [date(2020, 1, 1), date(1969, 5, 1)],
        "stocked": [START, START + timedelta(microseconds=1)],
        "tags": [["a"], ["é", None]],
        "vector": pa.array([[0, 0], [0.5, 2]], pa.list_(pa.float32(), 2)),
        "size": [{"width": 1}, {"width": 2}],
    }
    shown = pa.table({"time": [START, START], "item": items["item"]})
    recipe = {"events": "shown", "time": "time", "join": {"table": "items", "by": "item", "as_of": False}, "split": {}}
    for features in served_twice(RawTables(recipe, {"shown": shown, "items": pa.table(items)}, {}), tmp_path, "items"):
        assert features(START, {}, [{"item": large}]) == [
            {
                "time": START,
                "hour": 0,
                "weekday": 5,
                "maker": -2,
                "is_new": True,
                "price": 19.99,
                "weight": 0.10000000149011612,
                "released": date(1969, 5, 1),
                "tags": ["é", None],
                "stocked": START + timedelta(microseconds=1),
                "vector": [0.5, 2],
            }
        ]  # the struct is left to the caller


@pytest.mark.parametrize("end_included", [True, False])
def test_rows_that_end_on_local_days_across_a_change_of_the_clocks(end_included, tmp_path):
    ends = [date(2026, 3, 20), date(2026, 3, 28), date(2026, 3, 29), date(1970, 1, 1), date(9999, 12, 31)]
    offers = pa.table({"item": range(5), "since": [date(2026, 3, 1)] * 5, "until": ends, "price": range(5)})
    times = [START + timedelta(hours=hours) for hours in range(96)]
    shown = pa.Table.from_pylist([{"time": time, "item": item} for time in times for item in range(5)])
    join = {"table": {"path": "offers", "zone": "Europe/Berlin"}, "by": "item", "as_of": "since", "valid_to": "until"}
    recipe = {"events": "shown", "time": "time", "join": join | {"end_included": end_included}, "split": {}}
    raw = RawTables(recipe, {"shown": shown, "offers": offers}, {})
    expected = whole_log(raw.prepare(tmp_path / "whole"))["price"].to_pylist()
    early = [{"time": START - timedelta(days=20), "item": 0}]
    raw.tables["shown"] = pa.Table.from_pylist(early)
    for features in served_twice(raw, tmp_path, "offers"):
        candidates = [{"item": item} for item in range(5)]
        assert [row["price"] for time in times for row in features(time, {}, candidates)] == expected
