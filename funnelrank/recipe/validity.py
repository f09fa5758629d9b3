"""Finds when the rows of a joined table are in force, and refuses a table that says more than the recipe does."""

import re
from collections.abc import Iterator
from datetime import timedelta

from funnelrank.errors import UserError
from funnelrank.recipe.database import Database, SqlColumn, SqlTable
from funnelrank.recipe.matching import equal_keys_sql
from funnelrank.recipe.precision import Precision, local_clock
from funnelrank.recipe.sections import Join
from funnelrank.recipe.times import possible_readings
from funnelrank.recipe.values import MICROSECOND

# Patterns for the names of columns that say when a row ends, until when it is valid, and when it was last changed.
_NAMES_AN_END = (
    r"(^|_)(valid|effective)?(to|until|till|thru|through|end|ends|ended|stop|finish|finished|expir[a-z]*|deleted)"
    r"(date|time)?(_|$)"
)
_NAMES_VALIDITY = r"(valid|effective)_?(to|until|till|thru|through|end)(date|time)?(_|$)"
_NAMES_A_CHANGE = (
    r"updat|modif|changed|edited|refreshed|snapshot|as_?of|valid_?from|effective|(^|_)(mtime|loaded|exported|synced)"
)
# Programs write 1970, 1900 or the year 1 for a time that they lack.
_FIRST_REAL_END = "TIMESTAMP '1970-01-02'"
_DAY = timedelta(days=1)
# Where a row includes its end, the next row begins one of these steps later.
_STEPS_AFTER_AN_END = [timedelta(days=1), timedelta(seconds=1), timedelta(milliseconds=1)]


def refuse_later_values(db: Database, log: SqlTable, table: SqlTable, pairs: list[tuple[str, str]], key: str) -> None:
    """Refuses a table with no `as_of` whose rows were last changed after most of the events that they match."""
    for column, time in _time_columns(db, table, _NAMES_A_CHANGE):
        if not _is_named(column, _NAMES_A_CHANGE):
            continue
        share = db.value(
            f"SELECT avg(coalesce(changed > time, false)::INTEGER) FROM {log.sql} "
            f"JOIN (SELECT *, {time} AS changed FROM {table.sql}) ON {equal_keys_sql(pairs)}"
        )
        if (share or 0) > 0.5:
            raise UserError(
                f'{table.origin}: column "{column.name}" is later than the event for {share:.0%} of the events, so '
                "they would get values from their future. Export every version of each row, and set "
                f"`{key}.as_of: {column.name}`. If the joined values never change, set `{key}.as_of: false`."
            )


def refuse_ended_rows(db: Database, log: SqlTable, table: SqlTable, pairs: list[tuple[str, str]], key: str) -> None:
    """Refuses a table with no `as_of` that says that a row had stopped being valid before an event that it matches."""
    for column, time in _time_columns(db, table, _NAMES_VALIDITY):
        if not _is_named(column, _NAMES_VALIDITY):
            continue
        expired = db.first(
            f"SELECT stop, time FROM {log.sql} JOIN (SELECT *, {time} AS stop FROM {table.sql}) "
            f"ON {equal_keys_sql(pairs)} WHERE time > stop ORDER BY row"
        )
        if expired:
            stop, event_time = expired
            raise UserError(
                f'{table.origin}: a row with "{column.name}" {stop} matches an event at {event_time}, which would '
                f"get expired values. Set `{key}.valid_to: {column.name}`, and `{key}.as_of` to the column with each "
                f"row's start. If the joined values never change, set `{key}.as_of: false`."
            )


def refuse_unnamed_end(db: Database, table: SqlTable, ids: list[str], since: SqlColumn, key: str) -> None:
    """Refuses a later time that is named like an end, or that is where the key's next row begins."""
    for column, time in _time_columns(db, table, _NAMES_AN_END):
        end = f"CASE WHEN {time} >= {_FIRST_REAL_END} THEN {time} END"
        is_later, meets_next = db.first(
            "SELECT avg((stop >= start)::INTEGER) > 0.5 AND bool_or(stop > start), "
            "avg((stop > start AND next - stop IN $steps)::INTEGER) > 0.9 "
            f"FROM {_periods_sql(table, ids, since, end)}",
            steps=[timedelta(), *_STEPS_AFTER_AN_END],
        )
        if is_later and (meets_next or _is_named(column, _NAMES_AN_END)):
            raise UserError(
                f'{table.origin}: column "{column.name}" seems to say when each row stops being valid, so events '
                f"would get expired values. Set `{key}.valid_to: {column.name}`. If a row holds until the next one "
                f"replaces it, set `{key}.valid_to: false`."
            )


def still_valid_sql(
    db: Database, log: SqlTable, table: SqlTable, pairs: list[tuple[str, str]], since: SqlColumn, join: Join, key: str
) -> tuple[str, bool]:
    """Returns the SQL condition that a matched row has not ended by the event's `time`, and if its end is included.

    The condition may use `$zone`.
    """
    end = table.column(str(join.valid_to), f"{key}.valid_to")
    zone = join.table.zone
    db.rows(f"UPDATE {table.sql} SET {end.sql} = NULL WHERE {end.sql} < least({_FIRST_REAL_END}, {since.sql})")
    periods = _periods_sql(table, [right for _, right in pairs], since, end.sql)
    _refuse_nested_periods(db, table, periods)
    local_end = local_clock(end.sql, zone)
    is_a_date = f"{local_end} = {local_end}::DATE"
    is_included = join.end_included
    if is_included is None:
        is_included = _next_rows_begin_a_step_later(db, periods)
    end_of_day = Precision(timedelta(days=1), zone).latest(end.sql)
    if is_included is None:
        on_last_day = db.first(
            f"SELECT {local_end}::DATE, time FROM {log.sql} ASOF JOIN {table.sql} ON {equal_keys_sql(pairs)} "
            f"AND time >= {since.sql} WHERE {is_a_date} AND time BETWEEN {end.sql} AND {end_of_day} AND NOT EXISTS "
            f"(FROM {table.sql} WHERE NOT {is_a_date} AND year({end.sql}) < 2100) ORDER BY row",
            zone=zone,
        )
        if on_last_day:
            last_day, event_time = on_last_day
            raise UserError(
                f'{table.origin}: a row has "{end.name}" {last_day}, and an event falls on that day, at {event_time}. '
                f"Set `{key}.end_included: true` if a row still holds on that day, or `false` if it does not."
            )
    if not is_included:
        return f"coalesce(time < {end.sql}, true)", False
    end_of_second = Precision(timedelta(seconds=1)).latest(end.sql)
    last_instant = f"CASE WHEN {is_a_date} THEN {end_of_day} ELSE {end_of_second} END"
    return f"coalesce(time <= {last_instant}, true)", True


def last_valid_instant(since: int, end: int | None, is_included: bool, zone: str | None) -> int | None:
    """Returns the last time at which `still_valid_sql` holds for a posted row, or None if the row never ends."""
    if end is None or end < min(_DAY // MICROSECOND, since):
        return None
    if not is_included:
        return end - 1
    day = Precision(_DAY, zone)
    is_a_date = day.last_instant(end - 1) < end
    return (day if is_a_date else Precision(timedelta(seconds=1))).last_instant(end)


def _periods_sql(table: SqlTable, ids: list[str], since: SqlColumn, end: str) -> str:
    """Returns SQL for each row's `start` and `stop`, and the `next` start and `next_stop` of its key."""
    present = " AND ".join(f"{sql} IS NOT NULL" for sql in ids)
    return (
        f"(SELECT {since.sql} AS start, {end} AS stop, lead({since.sql}) OVER later AS next, lead({end}) OVER later "
        f"AS next_stop FROM {table.sql} WHERE {present} WINDOW later AS (PARTITION BY {', '.join(ids)} ORDER BY start))"
    )


def _next_rows_begin_a_step_later(db: Database, periods: str) -> bool | None:
    """Tells whether rows end on the day or the second before the next begins. It returns None if nothing shows that."""
    meeting, stepping = db.first(
        f"SELECT count(*) FILTER (next = stop), count(*) FILTER (next - stop IN $steps) FROM {periods}",
        steps=_STEPS_AFTER_AN_END,
    )
    if meeting:
        return False
    followed = db.value(f"SELECT count(next - stop) FROM {periods}")
    return True if 2 * stepping > followed else None


def _refuse_nested_periods(db: Database, table: SqlTable, periods: str) -> None:
    """Raises UserError if a row outlasts the next row of its key.

    Only a key's latest row is looked at, so an earlier one that outlasts it would be lost.
    """
    outlasts = "coalesce(stop, 'infinity') > next_stop"
    nested = db.first(f"SELECT start, next, next_stop FROM {periods} WHERE {outlasts} ORDER BY start")
    if nested:
        start, next_start, next_stop = nested
        raise UserError(
            f"{table.origin}: a row that begins at {start} outlasts the same key's next row, which runs from "
            f"{next_start} to {next_stop}. Split the longer row, so that each key has one row at a time."
        )


def _time_columns(db: Database, table: SqlTable, names: str) -> Iterator[tuple[SqlColumn, str]]:
    """Yields each column of times, with each possible reading. Text and numbers count only under one of the `names`."""
    for column in table.columns:
        if column.is_nested or not (column.type.startswith(("TIMESTAMP", "DATE")) or _is_named(column, names)):
            continue
        if column.is_number or column.type.startswith(("TIMESTAMP", "DATE", "VARCHAR")):
            for reading in possible_readings(db, table, column):
                yield column, reading


def _is_named(column: SqlColumn, names: str) -> bool:
    """Tells whether the column's name, in snake case, contains the pattern `names`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", column.name).lower()
    return bool(re.search(names, words))
