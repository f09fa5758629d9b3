"""Builds histories: for each event, a list of the items that were known strictly before it.

A history's entries are sorted by key and time, so that each event's list is one run of them. Only the two ends of that
run go through the database. The lists, which are most of the output, are made as they are written.

Entries that became known together are sorted by their items, since a server cannot know the order of the files.
"""

import logging
from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import msgpack
import numpy as np
import pyarrow as pa

from funnelrank.errors import UserError
from funnelrank.recipe.database import Database, SqlTable
from funnelrank.recipe.matching import Condition, condition_sql
from funnelrank.recipe.precision import Precision
from funnelrank.recipe.sections import HistorySpec
from funnelrank.recipe.state.changes import NEVER, Changes
from funnelrank.recipe.state.keys import KeyColumns
from funnelrank.recipe.state.reading import key_columns
from funnelrank.recipe.state.value_types import Rows, ValueType

logger = logging.getLogger(__name__)
_SPARE_ENTRIES = 16  # kept beyond the length, in case a late event takes an outcome from one that is listed
_MOST_WAITING = 1024


@dataclass(frozen=True)
class HistoryLists:
    """Holds what is needed to build a history's list column as the log is written."""

    name: str
    start: str
    stop: str
    """The SQL names of the log's hidden columns with the ends of each event's run."""
    length: int
    codes: np.ndarray
    """Each entry's place among the `items`. It is mapped from a file."""
    items: pa.Array
    entries: str
    """The table of the entries, with the `owner` columns, `known`, `item`, and their requests' `began`."""
    owner: list[str]
    precision: Precision

    def lists_for(self, rows: pa.RecordBatch) -> pa.Array:
        """Returns the list of items of each of the log's rows."""
        start = rows[self.start].to_numpy()
        stop = rows[self.stop].to_numpy()
        offsets = np.concatenate([[0], np.cumsum(stop - start)])
        entries = np.arange(offsets[-1]) + np.repeat(start - offsets[:-1], stop - start)
        return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), self.items.take(self.codes[entries]))


def add_history(
    db: Database,
    log: SqlTable,
    name: str,
    history: HistorySpec,
    happened_at: str | None,
    precision: Precision,
    delay: timedelta,
    earlier: str | None,
    read_at: str,
) -> tuple[SqlTable, HistoryLists]:
    """Adds the two ends of each event's run of entries to the log, and returns it with the entries.

    `happened_at` is the column with the time of the outcome that `when` names, if it names one. `earlier` is the
    state's file of entries, if the log is continued. A row's list is read at the time in the column `read_at`.

    An item is listed only if it was known before the event at `precision`, so a rounded time cannot let it in early.
    """
    key = f"histories.{name}"
    if log.find(name):
        raise UserError(f'{key}: the events already have a column "{name}". Give the history another name.')
    item = log.column(history.of, f"{key}.of").sql
    by = [log.column(column_name, f"{key}.by").sql for column_name in history.by]
    known = happened_at or "time"
    test, compared = "true", None
    if history.when and not happened_at:
        test, compared = condition_sql(log, history.when, f"{key}.when")
    if history.time:
        column = log.column(history.time, f"{key}.time").sql
        known = f"CASE WHEN {column} IS NOT NULL THEN greatest(time, {column}) END"
    owners = key_columns(len(by))
    owner = ", ".join(owners)
    named_owner = ", ".join(f"{sql} AS {name}" for sql, name in zip(by, owners, strict=True))
    available_at = precision.latest(f"{known} + $delay")
    unsorted = (
        f"SELECT {named_owner}, {available_at} AS known, {item} AS item, began FROM {log.sql} "
        f"WHERE {test} AND known IS NOT NULL AND item IS NOT NULL"
    )
    if earlier:
        unsorted += (
            f" UNION ALL SELECT {owner}, known, item, '-infinity'::TIMESTAMP "
            "FROM read_parquet($earlier, hive_partitioning = false) WHERE is_settled"
        )
    entries = db.store(
        f"FROM ({unsorted}) ORDER BY {owner}, known, item",
        delay=delay,
        compared=compared,
        zone=precision.zone,
        earlier=earlier,
    )
    items = db.store(f"SELECT DISTINCT item FROM {entries}")
    if not db.first(f"SELECT 1 FROM {entries}"):
        logger.warning("%s is empty in every row. Check its `of` and `when` keys.", key)
    runs = db.store(
        f"WITH firsts AS (SELECT {owner}, min(rowid) AS first FROM {entries} GROUP BY ALL), "
        f"stops AS (SELECT {owner}, known, max(rowid) + 1 AS stop FROM {entries} GROUP BY ALL) "
        f"SELECT {owner}, known, greatest(first, stop - $length) AS start, stop FROM stops JOIN firsts USING ({owner})",
        length=history.length,
    )
    start, stop = db.unique_name("c"), db.unique_name("c")
    same_owner = " AND ".join(f"{sql} = {name}" for sql, name in zip(by, owners, strict=True))
    log = db.rewrite(
        log,
        f"SELECT log.*, coalesce(start, 0) AS {start}, coalesce(stop, 0) AS {stop} FROM {log.sql} AS log "
        f"ASOF LEFT JOIN {runs} ON {same_owner} AND {read_at} > known",
    )
    file = db.folder / f"{entries}.codes"
    with file.open("wb") as codes:
        for rows in db.batches(
            f"SELECT items.rowid::UINTEGER AS code FROM {entries} AS entries JOIN {items} AS items USING (item) "
            "ORDER BY entries.rowid"
        ):
            codes.write(rows["code"].to_numpy().tobytes())
        codes.write(bytes(4))  # an empty file cannot be mapped
    distinct = db.batches(f"SELECT item FROM {items}").read_all()["item"].combine_chunks()
    return log, HistoryLists(
        name, start, stop, history.length, np.memmap(file, np.uint32, "r"), distinct, entries, owners, precision
    )


def kept_entries_sql(history: HistoryLists) -> str:
    """Returns SQL for the entries that a request at `$settled` or later may list, in order."""
    owner = ", ".join(history.owner)
    ends = f"SELECT {owner}, max(rowid) FILTER (known < $settled) AS last FROM {history.entries} GROUP BY ALL"
    return (
        f"SELECT {owner}, known, item, began < $settled AS is_settled FROM {history.entries} AS entries JOIN ({ends}) "
        f"USING ({owner}) WHERE coalesce(entries.rowid > last - {history.length}, true) ORDER BY entries.rowid"
    )


@dataclass(frozen=True)
class LiveHistory:
    """Keeps an owner's latest entries in order, each as the time when it became known and its item."""

    name: str
    key: KeyColumns
    of: str
    length: int
    delay: int
    precision: Precision
    time: str | None
    condition: Condition | None
    """Which events are listed. An outcome in the event's own row is a condition on its label."""
    outcome: str | None
    """The outcome from a table that lists them instead."""

    def add_events(
        self, rows: Rows, times: Sequence[int], signs: Sequence[int], types: dict[str, ValueType], changes: Changes
    ) -> None:
        happened: list[int | None] = list(times)
        if self.time:
            pairs = zip(times, rows[self.time], strict=True)
            happened = [None if own is None else max(time, own) for time, own in pairs]
        if self.condition:
            is_met = self.condition.test(rows[self.condition.column], types[self.condition.column])
            happened = [time if is_listed else None for time, is_listed in zip(happened, is_met, strict=True)]
        self.add(rows, happened, signs, changes)

    def add(self, rows: Rows, happened: Sequence[int | None], signs: Sequence[int], changes: Changes) -> None:
        """Lists the rows' items. A sign of -1 takes one back."""
        known = [None if time is None else self.precision.last_instant(time + self.delay) for time in happened]
        self.update(zip(self.key.pack(rows), known, rows[self.of], signs, strict=True), changes)

    def update(self, updates: Iterable[tuple[bytes | None, int | None, Any, int]], changes: Changes) -> None:
        """Applies updates, each of which is a key, the time when it became known, an item and a sign."""
        by_key: dict[bytes, list[tuple[list[Any], int]]] = {}
        for key, known, item, sign in updates:
            if key and known is not None and item is not None:
                by_key.setdefault(key, []).append(([known, item], sign))
        for (key, own), packed in zip(by_key.items(), changes.read(list(by_key)), strict=True):
            entries = msgpack.unpackb(packed) if packed else []
            for entry, sign in own:
                if sign > 0:
                    insort(entries, entry)
                elif entry in entries:
                    entries.remove(entry)
            first_waiting = bisect_left(entries, [changes.earliest_request])
            # Of a flood, the first entries are about to be read, and the last ones will be the history.
            del entries[first_waiting + _MOST_WAITING : -self.length]
            del entries[: max(first_waiting - self.length - _SPARE_ENTRIES, 0)]
            changes.put(key, msgpack.packb(entries), NEVER)

    def read(self, stored: Sequence[bytes], times: Sequence[int]) -> Rows:
        """Returns the history's column, given what is stored under each row's key."""
        lists = []
        for packed, time in zip(stored, times, strict=True):
            entries = msgpack.unpackb(packed) if packed else []
            stop = bisect_left(entries, [time])
            lists.append([item for _, item in entries[max(stop - self.length, 0) : stop]])
        return {self.name: lists}
