"""Credits each outcome to an event, and labels the events."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import msgpack

from funnelrank.errors import UserError
from funnelrank.recipe.clocks import refuse_shifted_clock
from funnelrank.recipe.coverage import Gap, find_gaps
from funnelrank.recipe.database import Database, SqlColumn, SqlTable
from funnelrank.recipe.matching import key_pairs, require_overlap
from funnelrank.recipe.precision import Precision, coarser, precision_of
from funnelrank.recipe.sections import Outcome
from funnelrank.recipe.state.changes import LATEST_ARRIVAL, Changes
from funnelrank.recipe.state.keys import MatchedKeys
from funnelrank.recipe.state.value_types import Rows
from funnelrank.recipe.stray_times import last_real_time
from funnelrank.recipe.values import MICROSECOND

_USUAL_LAG_OF_AN_EXPORT = timedelta(days=1)
# What times lack when they are rounded to each unit.
_LOST = {timedelta(days=1): "time of day", timedelta(hours=1): "minutes", timedelta(minutes=1): "seconds"}


@dataclass(frozen=True)
class Timeline:
    """Holds what is known of the events' times."""

    precision: Precision
    end: datetime
    is_end_stated: bool
    """Whether the end is the recipe's `until`. Otherwise it is the time of the last event that is no stray."""
    is_continued: bool
    """Whether these are only the log's last days, which may well have no outcome."""


@dataclass(frozen=True)
class OutcomeLabels:
    """Describes the columns that an outcome added to the log."""

    labels: list[str]
    """The names of the log's new columns: whether it happened, and any sum."""
    label: str
    """The SQL name of the first of those."""
    happened_at: str
    """The SQL name of a hidden column, with the time of the event's first outcome."""
    precision: Precision
    """The precision at which that time is compared with the events' times."""
    summary: dict[str, Any]
    """What `prepare` returns about the outcome."""
    matches: str | None = None
    """For an outcome from a table, a table that gives its `nth` row the `row` of the event that it is credited to."""


def add_outcome(
    db: Database, log: SqlTable, table: SqlTable, name: str, outcome: Outcome, timeline: Timeline
) -> tuple[SqlTable, OutcomeLabels]:
    """Returns the log with the outcome's labels added, and a description of them. `table` holds the outcomes."""
    key = f"outcomes.{name}"
    pairs = key_pairs(db, log, table, outcome.by, f"{key}.by")
    time = table.column(str(outcome.time), f"{key}.time").sql
    amount = _summed_column(table, outcome, key)
    labels = [name, f"{name}_{amount.name}"] if amount else [name]
    for label in labels:
        if log.find(label):
            raise UserError(f'{key}: the events already have a column "{label}". Give the outcome another name.')
    if not timeline.is_continued and not db.first(f"SELECT 1 FROM {table.sql} WHERE {time} IS NOT NULL"):
        raise UserError(f'{table.origin}: column "{outcome.time}", which {key}.time names, is empty. Check the export.')
    assert outcome.table
    outcome_precision = precision_of(db, table, time, outcome.table, is_outcome=True)
    precision = coarser(outcome_precision, timeline.precision)
    matches = _match_to_events(db, log, table, pairs, time, amount, outcome.within, precision)
    credited = db.value(f"SELECT count(row) FROM {matches}")
    if not credited and not timeline.is_continued:
        require_overlap(db, log, table, pairs, key)
    if precision.unit > outcome.within:
        coarse = log if precision.unit == timeline.precision.unit else table
        _refuse_short_window(db, coarse, matches, outcome.within, precision, key)
    if not outcome.same_clock:
        refuse_shifted_clock(db, log, table, [left for left, _ in pairs], matches, outcome.within, key)
    credits = db.store(
        f"SELECT row, time, min(moment) AS first, fsum(amount) AS total FROM {matches} WHERE row IS NOT NULL "
        "GROUP BY ALL"
    )
    end, gaps = _end_and_gaps(db, log, table, credits, outcome, timeline, precision, key)
    log, happened_at = _with_labels(db, log, credits, labels, outcome.within, end, gaps)
    rows = db.value(f"SELECT count(*) FROM {table.sql}")
    summary = {"rows": rows, "credited": credited, "until": end.isoformat(" ")}
    return log, OutcomeLabels(labels, log.column(name, key).sql, happened_at, precision, summary, matches)


def _summed_column(table: SqlTable, outcome: Outcome, key: str) -> SqlColumn | None:
    """Returns the numeric column that the outcome's `sum` names, if it has one."""
    amount = table.column(outcome.sum, f"{key}.sum") if outcome.sum else None
    if amount and not amount.is_number:
        raise UserError(f'{table.origin}: column "{amount.name}" is not numeric, so {key}.sum cannot add it up.')
    return amount


def _match_to_events(
    db: Database,
    log: SqlTable,
    table: SqlTable,
    pairs: list[tuple[str, str]],
    time: str,
    amount: SqlColumn | None,
    within: timedelta,
    precision: Precision,
) -> str:
    """Stores each outcome with the `row` and the `time` of its event. The row is null if it is credited to none."""
    event_keys = ", ".join(f"{left} AS k{index}" for index, (left, _) in enumerate(pairs))
    outcome_keys = ", ".join(f"{right} AS k{index}" for index, (_, right) in enumerate(pairs))
    same_key = " AND ".join(f"outcomes.k{index} = shown.k{index}" for index in range(len(pairs)))
    # Of the events that share a key and a time, the last in the file is the last. Most events have no outcome, and
    # leaving those out first saves sorting them.
    return db.store(
        f"WITH outcomes AS (SELECT rowid AS nth, {outcome_keys}, {time} AS moment, {precision.latest(time)} AS latest, "
        f"{amount.sql if amount else 0} AS amount FROM {table.sql} WHERE moment IS NOT NULL), "
        f"shown AS (SELECT * EXCLUDE (row), max(row) AS row FROM (SELECT {event_keys}, time, row FROM {log.sql}) "
        f"AS shown SEMI JOIN outcomes ON {same_key} GROUP BY ALL) "
        f"SELECT outcomes.*, time, CASE WHEN moment <= {precision.latest('time + $within')} THEN row END AS row "
        f"FROM outcomes ASOF LEFT JOIN shown ON {same_key} AND latest >= time",
        within=within,
        zone=precision.zone,
    )


def _refuse_short_window(
    db: Database, coarse: SqlTable, matches: str, within: timedelta, precision: Precision, key: str
) -> None:
    """Raises UserError if an outcome is credited only because times are rounded.

    Rounded times cannot tell whether an outcome fell in a window that is shorter than their unit.
    """
    doubtful = db.first(
        f"SELECT moment, time FROM {matches} WHERE row IS NOT NULL AND moment NOT BETWEEN time AND time + $within "
        "ORDER BY nth",
        within=within,
    )
    if doubtful:
        outcome_time, event_time = doubtful
        lost = _LOST.get(precision.unit, f"steps finer than {precision.unit}")
        raise UserError(
            f"{coarse.origin}: its times have no {lost}, so the outcome at {outcome_time} may or may not have come "
            f"within {within} of its event at {event_time}. Export full timestamps, or lengthen {key}.within. If the "
            "times are exact as they stand, set `precision: 1s` beside that table's `path`."
        )


def _end_and_gaps(
    db: Database,
    log: SqlTable,
    table: SqlTable,
    credits: str,
    outcome: Outcome,
    timeline: Timeline,
    precision: Precision,
    key: str,
) -> tuple[datetime, list[Gap]]:
    """Returns the time up to which the table is complete, and the gaps before then that leave labels unknown."""
    time = table.column(str(outcome.time), f"{key}.time").sql
    if timeline.is_end_stated:
        end = timeline.end
        last = checked_until = db.value(f"SELECT max({time}) FROM {table.sql} WHERE {time} <= $end", end=end) or end
    else:
        has_times = db.first(f"SELECT 1 FROM {table.sql} WHERE {time} IS NOT NULL")
        last = last_real_time(db, table, time) if has_times else timeline.end
        end = checked_until = max(last, timeline.end)
    if outcome.gaps == "real":
        return end, []
    gaps = find_gaps(db, log, credits, checked_until, precision.unit)
    ends_early = bool(gaps) and gaps[-1].is_at_the_end and last - gaps[-1].start < gaps[-1].stop - last
    ends_early = ends_early and not timeline.is_end_stated
    # Two exports are seldom made at the same moment. With a long window, that only leaves a few more windows open.
    if ends_early and end - last < min(outcome.within, _USUAL_LAG_OF_AN_EXPORT):
        end = last
        gaps = gaps[:-1]
        ends_early = False
    if not gaps or outcome.gaps == "unknown":
        return end, gaps
    gap = gaps[-1]
    if ends_early:
        raise UserError(
            f"{table.origin}: ends at {last}, but the events lead one to expect about {gap.expected:,} later outcomes. "
            f"If this table was exported earlier than the events, export it again or set `until: {last}`. If there "
            f"really were no later outcomes, set `{key}.gaps: real`."
        )
    raise UserError(
        f"{table.origin}: has almost no outcomes from about {gap.start} to {gap.stop}. The events lead one to expect "
        f"about {gap.expected:,}, and it has {gap.observed:,}, so events would wrongly be labelled 0. Export that "
        f"period again, or set `{key}.gaps: unknown` to make those labels null. If there really were so few, set "
        f"`{key}.gaps: real`."
    )


def _with_labels(
    db: Database, log: SqlTable, credits: str, labels: list[str], within: timedelta, end: datetime, gaps: list[Gap]
) -> tuple[SqlTable, str]:
    """Adds the labels, and a hidden column with the time of each event's first outcome, whose name it returns."""
    # In an open window the label is null even if the outcome has come. Otherwise the last days would hold only ones.
    is_known = "log.time + $within <= $end"
    for index in range(1, len(gaps) + 1):
        is_known += f" AND (log.time + $within < $starts[{index}] OR log.time >= $stops[{index}])"
    values = ["(first IS NOT NULL)::TINYINT", "CASE WHEN first IS NULL THEN 0 ELSE total END"]
    added = [(label, db.unique_name("c")) for label in labels]
    selected = (
        f"CASE WHEN {is_known} THEN {value} END AS {sql}" for (_, sql), value in zip(added, values, strict=False)
    )
    happened_at = db.unique_name("c")
    log = db.rewrite(
        log,
        f"SELECT log.*, {', '.join(selected)}, first AS {happened_at} "
        f"FROM {log.sql} AS log LEFT JOIN {credits} USING (row)",
        added,
        within=within,
        end=end,
        starts=[gap.start for gap in gaps],
        stops=[gap.stop for gap in gaps],
    )
    return log, happened_at


class Credits(NamedTuple):
    """Holds the events whose first outcome has changed. One whose outcome has moved is there twice."""

    events: Rows
    times: list[int]
    firsts: list[int]
    """The time of each one's first outcome."""
    signs: list[int]
    """1 if the event now has that outcome, and -1 if it no longer does."""


@dataclass(frozen=True)
class LiveOutcome:
    """Keeps a key's recent events and outcomes. Credit follows from those two sets, in whatever order they came."""

    keys: MatchedKeys
    time: str
    within: int
    precision: Precision
    carried: list[str]
    """The events' columns that counters and histories need once an outcome comes."""

    def update(self, events: Rows, times: Sequence[int], outcomes: Rows, changes: Changes) -> Credits:
        """Stores new events and outcomes, and returns the credits that they give and take."""
        arrived: dict[bytes | None, tuple[list[tuple[int, bytes]], list[int]]] = {}
        carried = map(msgpack.Packer().pack, zip(*(events[name] for name in self.carried), strict=True))
        for key, time, packed in zip(self.keys.of_events.pack(events), times, carried, strict=True):
            arrived.setdefault(key, ([], []))[0].append((time, packed))
        for key, moment in zip(self.keys.of_table.pack(outcomes), outcomes[self.time], strict=True):
            arrived.setdefault(key, ([], []))[1].append(moment)
        keys = [key for key in arrived if key]
        reach = self.within + 2 * (self.precision.unit // MICROSECOND)
        oldest = changes.oldest_accepted - reach
        changed: list[Any] = []
        for key, stored in zip(keys, changes.read(keys), strict=True):
            shown, moments = msgpack.unpackb(stored, strict_map_key=False) if stored else ({}, [])
            shown = {time: packed for time, packed in shown.items() if time >= oldest}
            moments = [moment for moment in moments if moment >= oldest]
            before = self._credits(shown, moments)
            new_events, new_moments = arrived[key]
            for time, packed in new_events:
                shown[time] = max(packed, shown.get(time, b""))  # a tie goes the same way in any order
            moments = sorted({*moments, *new_moments})
            after = self._credits(shown, moments)
            changed += [(*credit, -1) for credit in before - after] + [(*credit, 1) for credit in after - before]
            changes.put(key, msgpack.packb([shown, moments]), max([*shown, *moments]) + reach + LATEST_ARRIVAL)
        rows = [msgpack.unpackb(packed) for packed, *_ in changed]
        columns = {name: [row[index] for row in rows] for index, name in enumerate(self.carried)}
        event_times, firsts, signs = ([credit[index] for credit in changed] for index in (1, 2, 3))
        return Credits(columns, event_times, firsts, signs)

    def _credits(self, shown: dict[int, bytes], moments: list[int]) -> set[tuple[bytes, int, int]]:
        """Returns each event that has an outcome, with its time and that of its first, as `_match_to_events` does."""
        times = sorted(shown) if moments else []
        firsts: dict[int, int] = {}
        for moment in moments:
            earlier = bisect_right(times, self.precision.last_instant(moment))
            if earlier and moment <= self.precision.last_instant(times[earlier - 1] + self.within):
                firsts.setdefault(times[earlier - 1], moment)
        return {(shown[time], time, first) for time, first in firsts.items()}
