"""Adds another table's columns to the log. No row is added or dropped."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, NamedTuple

import msgpack

from funnelrank.errors import UserError
from funnelrank.recipe.database import Database, SqlColumn, SqlTable
from funnelrank.recipe.matching import equal_keys_sql, key_pairs, require_overlap
from funnelrank.recipe.sections import Join
from funnelrank.recipe.state.changes import NEVER, Changes
from funnelrank.recipe.state.description import StoredJoin
from funnelrank.recipe.state.keys import KeyColumns, MatchedKeys
from funnelrank.recipe.state.value_types import Rows
from funnelrank.recipe.validity import (
    last_valid_instant,
    refuse_ended_rows,
    refuse_later_values,
    refuse_unnamed_end,
    still_valid_sql,
)

_ALWAYS = -(2**63)
_SINCE = itemgetter(0)


class JoinedTable(NamedTuple):
    summary: dict[str, Any]
    """What `prepare` returns about the join."""
    stored: StoredJoin


def join_table(db: Database, log: SqlTable, table: SqlTable, join: Join, key: str) -> tuple[SqlTable, JoinedTable]:
    """Returns the log with the table's columns added, and a description of the join."""
    pairs = key_pairs(db, log, table, join.by, f"{key}.by")
    ids = [right for _, right in pairs]
    since = table.column(join.as_of, f"{key}.as_of") if join.as_of else None
    if since:
        require_times(db, table, since)
    _refuse_duplicate_keys(db, table, ids, since, join)
    is_match = f"{ids[0]} IS NOT NULL"
    end_included = False
    if join.as_of is None:
        refuse_later_values(db, log, table, pairs, key)
        refuse_ended_rows(db, log, table, pairs, key)
    elif since and join.valid_to is None:
        refuse_unnamed_end(db, table, ids, since, key)
    elif since and join.valid_to:
        is_valid, end_included = still_valid_sql(db, log, table, pairs, since, join, key)
        is_match += f" AND {is_valid}"
    added = _columns_to_add(table, join, key)
    names = _free_names(log, table, added)
    selected = ""
    for column in added:
        value = f"CASE WHEN {is_match} THEN {column.sql} END" if join.valid_to else column.sql
        selected += f"{value} AS {column.sql}, "
    matched = db.unique_name("c")
    join_kind = "ASOF LEFT JOIN" if since else "LEFT JOIN"
    in_force = f" AND time >= {since.sql}" if since else ""
    joined = db.rewrite(
        log,
        f"SELECT log.*, {selected}{is_match} AS {matched} "
        f"FROM {log.sql} AS log {join_kind} {table.sql} ON {equal_keys_sql(pairs)}{in_force}",
        [(names[column], column.sql) for column in added],
        zone=join.table.zone,
    )
    unmatched = db.value(f"SELECT avg((NOT {matched})::INTEGER) FROM {joined.sql}")
    if unmatched == 1:
        require_overlap(db, joined, table, pairs, key)
    renamed = {column.name: name for column, name in names.items() if name != column.name}
    columns = {column.name: name for column, name in names.items()}
    stored = StoredJoin(name=_table_name(join.table.path[0]) or key, columns=columns, end_included=end_included)
    return joined, JoinedTable({"table": table.origin, "unmatched": unmatched, "renamed": renamed}, stored)


@dataclass(frozen=True)
class LiveJoin:
    """Keeps a key's rows in the order of their starts, each as its start, last instant, values and stamp."""

    keys: MatchedKeys
    columns: dict[str, str]
    """The log's name for each of the table's columns that is added."""
    as_of: str | None
    valid_to: str | None
    end_included: bool
    zone: str | None

    @property
    def key(self) -> KeyColumns:
        return self.keys.of_events

    def update(self, rows: Rows, changes: Changes, stamp: int) -> int:
        """Stores the table's rows, and returns how many changed it.

        A row replaces the one with its key and its start, unless that has a later `stamp`.
        """
        keys = self.keys.of_table.pack(rows)
        stored = dict(zip(keys, changes.read(keys), strict=True))
        starts = rows[self.as_of] if self.as_of else [_ALWAYS] * len(keys)
        ends = rows[self.valid_to] if self.valid_to else [None] * len(keys)
        by_key: dict[bytes, dict[int, list[Any]]] = {}
        changed = 0
        for key, since, end, *values in zip(keys, starts, ends, *(rows[name] for name in self.columns), strict=True):
            if key and key not in by_key:
                by_key[key] = {row[0]: row for row in msgpack.unpackb(stored[key])} if stored[key] else {}
            row = [since, last_valid_instant(since, end, self.end_included, self.zone), values, stamp]
            earlier = by_key[key].get(since) if key else None
            if key and (not earlier or earlier[-1] <= stamp):
                changed += not earlier or earlier[:-1] != row[:-1]
                by_key[key][since] = row
        for key, versions in by_key.items():
            ordered = sorted(versions.values(), key=_SINCE)
            first_needed = max(bisect_right(ordered, changes.oldest_accepted, key=_SINCE) - 1, 0)
            changes.put(key, msgpack.packb(ordered[first_needed:]), NEVER)
        return changed

    def read(self, stored: Sequence[bytes], times: Sequence[int]) -> Rows:
        """Returns the added columns, given what is stored under each row's key."""
        unmatched = [None] * len(self.columns)
        matches = []
        for packed, time in zip(stored, times, strict=True):
            versions = msgpack.unpackb(packed) if packed else ()
            started = bisect_right(versions, time, key=_SINCE)
            last, values = versions[started - 1][1:3] if started else (None, unmatched)
            matches.append(values if last is None or time <= last else unmatched)
        return {name: [values[index] for values in matches] for index, name in enumerate(self.columns.values())}


def _table_name(path: str) -> str | None:
    """Returns the last name in a path that says what the table is, without an ending, a date or a pattern."""
    for part in reversed(path.split("/")):
        name = re.sub(r"[\W\d_]+$", "", re.split(r"[.*?\[]", part)[0])
        if name and "=" not in part and name != "part":
            return name
    return None


def kept_rows_sql(table: SqlTable, join: Join) -> str:
    """Returns the SQL condition that a row of the table may be matched by an event at `$settled` or later."""
    if not join.as_of:
        return "true"
    since = table.column(join.as_of, "as_of").sql
    ids = ", ".join(table.column(name, "by").sql for name in join.by.values())
    latest = f"SELECT arg_max(rowid, {since}) FROM {table.sql} WHERE {since} <= $settled GROUP BY {ids}"
    return f"{since} > $settled OR rowid IN ({latest})"


def _free_names(log: SqlTable, table: SqlTable, added: list[SqlColumn]) -> dict[SqlColumn, str]:
    """Returns each column's name in the log. A name that is taken gets the table's name as a prefix."""
    file_name = table.origin.rstrip("/").rpartition("/")[2]
    stem = file_name.partition(".")[0]
    prefix = re.sub(r"\W+", "_", stem).strip("_") or "joined"
    names = {}
    for column in added:
        names[column] = log.free_name(column.name, prefix)
        log = replace(log, columns=(*log.columns, replace(column, name=names[column])))
    return names


def require_times(db: Database, table: SqlTable, column: SqlColumn) -> None:
    """Raises UserError if the column of times is null in any row."""
    untimed = db.first(f"SELECT rowid + 1 FROM {table.sql} WHERE {column.sql} IS NULL")
    if untimed:
        raise UserError(
            f'{table.origin}: column "{column.name}" has no time in row {untimed[0]:,} of the data. Fill it in, or '
            "remove the row if it holds totals or notes."
        )


def _columns_to_add(table: SqlTable, join: Join, key: str) -> list[SqlColumn]:
    """Returns the columns that the join lists, or else all that it does not match on, in the table's order."""
    if join.columns is None:
        used = {table.find(name) for name in (*join.by.values(), join.as_of, join.valid_to) if name}
        return [column for column in table.columns if column not in used]
    for name in join.columns:
        if not table.find(name):
            raise table.missing_column(name, f"{key}.columns")
    listed = {table.find(name) for name in join.columns}
    return [column for column in table.columns if column in listed]


def _refuse_duplicate_keys(db: Database, table: SqlTable, ids: list[str], since: SqlColumn | None, join: Join) -> None:
    """Raises UserError if two rows share a key, and also a start time if the join has `as_of`."""
    unique_by = [*ids, since.sql] if since else ids
    present = " AND ".join(f"{sql} IS NOT NULL" for sql in unique_by)
    as_text = ", ".join(f"({sql})::VARCHAR" for sql in unique_by)
    duplicate = db.first(
        f"SELECT count(*), {as_text} FROM {table.sql} WHERE {present} "
        f"GROUP BY {', '.join(unique_by)} HAVING count(*) > 1 ORDER BY min(rowid)"
    )
    if duplicate:
        count, *values = duplicate
        names = list(join.by.values())
        if since:
            names.append(since.name)
        described = " and ".join(f'{name} "{value:.60}"' for name, value in zip(names, values, strict=True))
        cure = "" if since else ", or set `as_of` to the column with the time at which each row took effect"
        raise UserError(
            f"{table.origin}: {count:,} rows have {described}, so the join would duplicate events. Keep one of those "
            f"rows{cure}."
        )
