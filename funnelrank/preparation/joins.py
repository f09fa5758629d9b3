"""Adds another table's columns to the log. No row is added or dropped."""

import re
from dataclasses import replace
from typing import Any

from funnelrank.errors import UserError, nearest
from funnelrank.preparation.database import Column, Database, Table
from funnelrank.preparation.matching import equal, keys, require_overlap
from funnelrank.preparation.recipe import Join


def join_table(db: Database, log: Table, other: Table, join: Join, key: str) -> tuple[Table, dict[str, Any]]:
    pairs, since = keys(db, log, other, join.by, f"{key}.by"), None
    if join.as_of:
        since = other.column(join.as_of, f"{key}.as_of")
        require_times(db, other, since)
    _refuse_repeats(db, other, [right for _, right in pairs], since, join)
    stem = re.sub(r"\W+", "_", other.origin.rstrip("/").rpartition("/")[2].partition(".")[0]).strip("_") or "joined"
    taken, renamed = log, {}
    for column in (brought := _brought(other, join, key)):
        if (name := taken.free_name(column.name, stem)) != column.name:
            renamed[column.name] = name
        taken = replace(taken, columns=(*taken.columns, replace(column, name=name)))
    found, in_force = db.fresh("c"), f" AND time >= {since.sql}" if since else ""
    joined = db.rewrite(
        log,
        f"SELECT log.*, {''.join(f'{each.sql}, ' for each in brought)} {pairs[0][1]} IS NOT NULL AS {found} "
        f"FROM {log.sql} AS log {'ASOF' if since else ''} LEFT JOIN {other.sql} ON {equal(pairs)}{in_force}",
        [(each.name, each.sql) for each in taken.columns[len(log.columns) :]],
    )
    (unmatched,) = db.first(f"SELECT avg((NOT {found})::INTEGER) FROM {joined.sql}")
    if unmatched == 1:
        require_overlap(db, joined, other, pairs, key)
    return joined, {"table": other.origin, "unmatched": unmatched, "renamed": renamed}


def require_times(db: Database, table: Table, column: Column) -> None:
    if found := db.first(f"SELECT rowid + 1 FROM {table.sql} WHERE {column.sql} IS NULL"):
        raise UserError(
            f'{table.origin}: column "{column.name}" has no time in row {found[0]:,} of the data. Fill it in, or '
            "remove the row if it holds totals or notes."
        )


def _brought(other: Table, join: Join, key: str) -> list[Column]:
    if join.columns is None:
        used = {other.find(name) for name in (*join.by.values(), join.as_of) if name}
        return [each for each in other.columns if each not in used]
    for name in join.columns:
        if not other.find(name):
            known = nearest(name, (each.name for each in other.columns))
            raise UserError(f'{other.origin}: no column "{name}", which {key}.columns needs. {known}')
    return [each for each in other.columns if each in set(map(other.find, join.columns))]


def _refuse_repeats(db: Database, other: Table, ids: list[str], since: Column | None, join: Join) -> None:
    parts = [*ids, since.sql] if since else ids
    present = " AND ".join(f"{each} IS NOT NULL" for each in parts)
    if found := db.first(
        f"SELECT count(*), {', '.join(f'({each})::VARCHAR' for each in parts)} FROM {other.sql} WHERE {present} "
        f"GROUP BY {', '.join(parts)} HAVING count(*) > 1 ORDER BY min(rowid)"
    ):
        names = [*join.by.values(), *([since.name] if since else [])]
        said = " and ".join(f'{name} "{value:.60}"' for name, value in zip(names, found[1:], strict=True))
        cure = "" if since else ", or set `as_of` to the column with the time at which each row took effect"
        raise UserError(
            f"{other.origin}: {found[0]:,} rows have {said}, so the join would duplicate events. Keep one of those "
            f"rows{cure}."
        )
