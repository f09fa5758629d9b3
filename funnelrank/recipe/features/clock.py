"""Defines the hour and the weekday of an event's time, in UTC. Monday is 1."""

from collections.abc import Collection, Sequence

from funnelrank.recipe.database import Database, SqlColumn, SqlTable, folded

_HOUR = 3600 * 10**6
_FIRST_WEEKDAY = 4  # of 1970


def clock_names(taken: Collection[str]) -> list[str]:
    """Returns the names of the two columns. One that the events have, by its folded name, gets a prefix."""
    names = []
    for name in ("hour", "weekday"):
        while name in taken:
            name = f"event_{name}"
        names.append(name)
    return names


def clock_sql(db: Database, events: SqlTable) -> tuple[str, list[SqlColumn]]:
    """Returns SQL that selects the two columns from `time`, and the columns."""
    names = clock_names({folded(column.name) for column in events.columns})
    hour, weekday = (SqlColumn(name, db.unique_name("c"), "TINYINT") for name in names)
    return f"hour(time)::TINYINT AS {hour.sql}, isodow(time)::TINYINT AS {weekday.sql}", [hour, weekday]


def clock_columns(names: Sequence[str], times: Sequence[int]) -> dict[str, list[int]]:
    """Returns what `clock_sql` selects, for posted times."""
    hours = [time // _HOUR for time in times]
    weekdays = [(hour // 24 + _FIRST_WEEKDAY - 1) % 7 + 1 for hour in hours]
    return dict(zip(names, ([hour % 24 for hour in hours], weekdays), strict=True))
