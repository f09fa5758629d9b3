"""Checks a posted body, and adds those of its rows that a store does not have yet."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from decimal import Decimal
from typing import Any

import msgpack
import numpy as np

from funnelrank.errors import UserError, did_you_mean
from funnelrank.recipe.state.changes import LATEST_ARRIVAL, Changes
from funnelrank.recipe.state.head import Head
from funnelrank.recipe.state.intake import take_in
from funnelrank.recipe.state.keys import hashed_keys
from funnelrank.recipe.state.live_recipe import LiveRecipe
from funnelrank.recipe.state.raw_tables import kept
from funnelrank.recipe.state.value_types import Rows, format_time
from funnelrank.recipe.state.versions import latest_versions

MOST_ROWS = 25_000
"""In a body. Each item of an event's list is a row."""
RESULTS = ("new", "repeated", "late", "filtered", "unjoined")
"""Each row has one of the first four. The last counts some of the new events again, by their shown items."""
_KEYS = ("events", "outcomes", "tables")
_CLOCKS_MAY_DIFFER = 5 * 60 * 10**6


class TooManyRows(UserError):
    """A body has more than `MOST_ROWS`."""


@dataclass(frozen=True)
class PostedBody:
    events: Rows
    outcomes: dict[str, Rows]
    """Of every outcome that has a table."""
    tables: dict[int, Rows]
    """By the index of their join."""
    origins: dict[str, tuple[str, list[int]]]
    """For the events and each joined table, by its key in the recipe: its name in the body, and its rows' indices."""
    filtered: int
    posted_at: int
    last_time: int
    """A state that has everything up to this time needs nothing of the body."""


def merged_bodies(bodies: Sequence[PostedBody]) -> PostedBody:
    """Returns the first body, with the events and the outcomes of all."""

    def end_to_end(parts: list[Rows]) -> Rows:
        merged: Rows = {name: [] for rows in parts for name in rows}
        for rows in parts:
            nulls = [None] * len(next(iter(rows.values())))
            for name, values in merged.items():
                values += rows.get(name, nulls)
        return merged

    first = bodies[0]
    outcomes = {name: end_to_end([body.outcomes[name] for body in bodies]) for name in first.outcomes}
    events = end_to_end([body.events for body in bodies])
    return replace(first, events=events, outcomes=outcomes, posted_at=bodies[-1].posted_at)


def pack_body(body: Any) -> bytes:
    """Returns a body as the journal keeps it. Unpacked, it has only the types of JSON."""
    try:
        return bytes(msgpack.packb(body, default=_plain_value))
    except (TypeError, ValueError, OverflowError) as error:
        raise UserError(f"A row holds a value that cannot be read: {error}. Give numbers, text and times.") from None


def _plain_value(value: Any) -> Any:
    if isinstance(value, np.datetime64):
        return value.astype("datetime64[us]").item()
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, date):
        return value.isoformat() if value == value else None  # pandas has a time that is NaN
    if isinstance(value, Decimal):
        return int(value) if value.is_finite() and value == int(value) else float(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"{value!r:.60}")


def parse_body(recipe: LiveRecipe, packed: bytes, now: int, is_replayed: bool = False) -> PostedBody:
    """Returns a body's rows, or raises a `UserError` that names the first bad one."""
    body = msgpack.unpackb(packed, strict_map_key=False)
    _require_known(body, _KEYS, "The body", "a key of a body")
    names = [name for name, outcome in recipe.layout.description.recipe.outcomes.items() if outcome.table]
    posted: dict[str, Any] = {key: {} if body.get(key) is None else body[key] for key in ("outcomes", "tables")}
    _require_known(posted["outcomes"], names, "outcomes", "an outcome that has a table")
    _require_known(posted["tables"], recipe.join_names, "tables", "a joined table")
    event_records = [] if body.get("events") is None else body["events"]
    lists = [event_records, *posted["outcomes"].values(), *posted["tables"].values()]
    given = sum(len(records) for records in lists if isinstance(records, list))
    _require_few(given)

    events, indices = recipe.tables["events"].parse(event_records, "events", is_replayed)
    _require_past(events[recipe.time], indices, "events", now)
    origins = {"events": ("events", indices)}
    times = list(events[recipe.time])
    filtered = given - len(indices)
    if recipe.shown:
        _require_few(given + sum(len(items) - 1 for items in events[recipe.shown] if items))
        _require_parallel(recipe, events, indices)
    outcomes = {}
    for name in names:
        table = recipe.tables[f"outcomes.{name}.table"]
        outcomes[name], indices = table.parse(posted["outcomes"].get(name, []), f"outcomes.{name}", is_replayed)
        _require_past(outcomes[name][table.time], indices, f"outcomes.{name}", now)
        times += outcomes[name][table.time]
        filtered -= len(indices)
    tables = {}
    for name, records in posted["tables"].items():
        index = recipe.join_names[name]
        if index in tables:
            raise UserError(f'tables: "{name}" is there under two names. Give its rows in one list.')
        key, subject = f"join.{index}.table", f"tables.{name}"
        tables[index], indices = recipe.tables[key].parse(records, subject, is_replayed)
        origins[key] = subject, indices
        as_of = recipe.joins[index].as_of
        times += [now, *(tables[index][as_of] if as_of else ())]
        filtered -= len(indices)
    return PostedBody(events, outcomes, tables, origins, filtered, now, max(times, default=now))


def _require_known(mapping: Any, known: Iterable[str], subject: str, what: str) -> None:
    if not isinstance(mapping, dict):
        raise UserError(f"{subject}: must be an object, each of whose keys is {what}.")
    for key in mapping:
        if key not in known:
            raise UserError(f'{subject}: "{key!s:.60}" is not {what}. {did_you_mean(str(key)[:60], known)}')


def _require_few(rows: int) -> None:
    if rows > MOST_ROWS:
        raise TooManyRows(f"There are over {MOST_ROWS:,} rows, counting each shown item. Send them in several bodies.")


def _require_past(times: list[int], indices: list[int], subject: str, now: int) -> None:
    latest = max(times, default=now)
    if latest > now + _CLOCKS_MAY_DIFFER:
        raise UserError(
            f"{subject}[{indices[times.index(latest)]}]: its time, {format_time(latest)}, is in the future. It is now "
            f"{format_time(now)}. Check the sender's clock and its time zone."
        )


def _require_parallel(recipe: LiveRecipe, events: Rows, indices: list[int]) -> None:
    for name in set(recipe.tables["events"].required).intersection(recipe.parallel):
        for index, items, values in zip(indices, events[str(recipe.shown)], events[name], strict=True):
            is_for_all = name in recipe.may_be_single and len(values or ()) == 1
            if values and len(values) != len(items or ()) and not is_for_all:
                raise UserError(
                    f'events[{index}]: "{recipe.shown}" has {len(items or ())} items and "{name}" has {len(values)}. '
                    "Give a parallel list one value for each item."
                )


def add_body(
    recipe: LiveRecipe, body: PostedBody, head: Head, changes: Changes, oldest: int, stamp: int
) -> Counter[str]:
    """Adds the rows that are new and not before `oldest`, notes them in the head, and counts each of the `RESULTS`.

    A joined row replaces one whose stamp is no later than `stamp`. That of the state's own rows is its end.
    """
    counts = Counter(filtered=body.filtered)
    for index, rows in body.tables.items():
        join = recipe.joins[index]
        changed = join.update(rows, changes, stamp)
        counts.update(new=changed, repeated=len(rows[join.keys.of_table.names[0]]) - changed)

    def new_rows(key: str, rows: Rows) -> Rows:
        time = recipe.tables[key].time
        in_time = kept(rows, [moment >= oldest for moment in rows[time]])
        new = _unmarked(recipe, key, in_time, changes)
        given, recent = len(rows[time]), len(in_time[time])
        counts.update(new=len(new[time]), repeated=recent - len(new[time]), late=given - recent)
        head.note(key.removesuffix(".table"), new[time], body.posted_at)
        return new

    events = new_rows("events", body.events)
    outcomes = {name: new_rows(f"outcomes.{name}.table", rows) for name, rows in body.outcomes.items()}
    changes.advance(head.clock)
    counts["unjoined"] = take_in(recipe, latest_versions(recipe, events, changes), outcomes, changes)
    return counts


def mark_as_prepared(recipe: LiveRecipe, key: str, rows: Rows, changes: Changes) -> None:
    """Notes that the state has these rows, so that they do not count again if they are posted."""
    for mark, moment in zip(_prepared_marks(recipe, key, rows), rows[recipe.tables[key].time], strict=True):
        changes.put(mark, b"1", moment + LATEST_ARRIVAL)


def _unmarked(recipe: LiveRecipe, key: str, rows: Rows, changes: Changes) -> Rows:
    """Returns the rows that were neither posted before nor prepared, and marks them as posted."""
    times = rows[recipe.tables[key].time]
    names = sorted(rows)
    present = (
        [part for pair in zip(names, values, strict=True) if pair[1] is not None for part in pair]
        for values in zip(*(rows[name] for name in names), strict=True)
    )
    marks = hashed_keys(recipe.prefix + b"m", key, present)
    stored = changes.read([*marks, *_prepared_marks(recipe, key, rows)])
    is_new = []
    for mark, moment, was_posted, was_prepared in zip(marks, times, stored, stored[len(marks) :], strict=False):
        is_new.append(not (was_posted or was_prepared or mark in changes.pending))
        if is_new[-1]:
            changes.put(mark, b"1", moment + LATEST_ARRIVAL)
    return kept(rows, is_new)


def _prepared_marks(recipe: LiveRecipe, key: str, rows: Rows) -> list[bytes]:
    """Returns marks of the rows' rounded times and their ids alone.

    An export may have columns that the posted row did not, and may have lost its fraction of a second.
    """
    table = recipe.tables[key]
    precisions = {f"outcomes.{name}.table": outcome.precision for name, outcome in recipe.outcomes.items()}
    times = map(precisions.get(key, recipe.precision).last_instant, rows[table.time])
    return hashed_keys(recipe.prefix + b"p", key, zip(times, *(rows[name] for name in table.ids), strict=True))
