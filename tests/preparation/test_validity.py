"""An event gets the values that were in force at its time, and no others."""

from datetime import UTC

import pytest

from funnelrank import UserError
from tests.preparation.recipes import at, column, prepared, write_csv, write_parquet

JOIN = {"table": "offers.csv", "by": "item", "as_of": "since"}


def discounts(times, **join):
    write_csv("impressions.csv", "item,shown_at", [(1, time) for time in times])
    return column("discount", join=JOIN | join)


@pytest.mark.parametrize("end", ["valid_to", "expiresAt", "End Date"])
def test_a_row_ends_where_the_recipe_says_and_an_unnamed_end_is_refused(end):
    write_csv("offers.csv", f"item,since,{end},discount", [(1, at(), at(hours=5), 30), (1, at(days=4), None, 10)])
    times = [at(hours=5, seconds=-1), at(hours=5), at(days=3), at(days=9)]
    with pytest.raises(UserError, match=rf"offers\.csv.*`join\.0\.valid_to: {end}`"):
        discounts(times)
    assert discounts(times, valid_to=end) == [30, None, None, 10]
    assert discounts(times, valid_to=False) == [30, 30, 30, 10]


def test_an_end_with_any_name_shows_by_meeting_the_next_row():
    write_csv("offers.csv", "item,since,bis,discount", [(1, at(), at(days=1), 30), (1, at(days=1), at(days=2), 10)])
    with pytest.raises(UserError, match='"bis" seems to say when each row stops'):
        discounts([at(days=5)])
    assert discounts([at(hours=23), at(hours=25), at(hours=49)], valid_to="bis") == [30, 10, None]


def test_other_times_in_a_table_are_ordinary_values():
    rows = [(1, at(days=day), "2020-01-01", at(days=day, seconds=3), 5, day) for day in (0, 1)]
    write_csv("offers.csv", "item,since,released,loaded_at,days_to_ship,discount", rows)
    assert discounts([at(hours=1), at(hours=30)]) == [0, 1]


@pytest.mark.parametrize("clock", ["", " 23:59:59"])
def test_rows_that_end_just_before_the_next_begins_hold_to_the_last_instant(clock):
    rows = [(1, "2026-05-01", f"2026-05-02{clock}", 30), (1, "2026-05-03", f"2026-05-04{clock}", 10)]
    write_csv("offers.csv", "item,since,until,discount", [*rows, (2, "2026-05-01", "9999-12-31", 0)])
    times = [at(days=2, milliseconds=-1), at(days=2), at(days=4, milliseconds=-1), at(days=4)]
    assert discounts(times, valid_to="until") == [30, 10, 10, None]


def test_an_event_on_a_lone_end_date_needs_the_recipes_word():
    write_csv("offers.csv", "item,since,until,discount", [(1, "2026-05-01", "2026-05-02", 30)])
    with pytest.raises(UserError, match=r"join\.0\.end_included: true"):
        discounts([at(hours=30)], valid_to="until")
    assert discounts([at(hours=30)], valid_to="until", end_included=True) == [30]
    assert discounts([at(hours=30)], valid_to="until", end_included=False) == [None]


@pytest.mark.parametrize("end", [at(days=30), None])
def test_a_row_that_outlasts_the_next_is_refused(end):
    write_csv("offers.csv", "item,since,until,discount", [(1, at(), end, 5), (1, at(days=1), at(hours=30), 50)])
    with pytest.raises(UserError, match="outlasts the same key's next row"):
        discounts([at(days=3)], valid_to="until")


@pytest.mark.parametrize(
    ("name", "spell"),
    [("updated_at", lambda time: time), ("lastModified", lambda time: int(time.replace(tzinfo=UTC).timestamp()))],
)
def test_values_that_changed_after_most_events_are_refused_unless_that_is_meant(name, spell):
    write_csv("impressions.csv", "item,shown_at", [(1, at(days=day)) for day in range(5)])
    join = {"table": "items.parquet", "by": "item", "columns": "price"}
    write_parquet("items.parquet", item=[1], price=[9], **{name: [spell(at(days=3, hours=1))]})
    with pytest.raises(UserError, match=rf'items\.parquet: column "{name}" is later .* 80%.*as_of: false'):
        prepared(join=join)
    assert column("price", join=join | {"as_of": False}) == [9] * 5
    write_parquet("items.parquet", item=[1], price=[9], **{name: [spell(at(days=-3))]})
    assert column("price", join=join) == [9] * 5
