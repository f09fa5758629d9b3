"""Follows a recipe, step by step.

The log is one table, which each step rewrites with more columns. Besides the named ones it has `row`, the row's
place in the files, `event`, the id of the loaded row that it came from, and `time`.
"""

import logging
import re
from dataclasses import dataclass, replace

from funnelrank.parquet.roles import ColumnRole
from funnelrank.recipe.database import Database, SqlColumn, SqlTable
from funnelrank.recipe.features.clock import clock_sql
from funnelrank.recipe.features.history import HistoryLists, add_history
from funnelrank.recipe.features.join import JoinedTable, join_table, require_times
from funnelrank.recipe.features.outcome import OutcomeLabels, Timeline, add_outcome
from funnelrank.recipe.features.own_outcome import add_own_outcomes
from funnelrank.recipe.loading import ColumnNeeds
from funnelrank.recipe.precision import Precision, precision_of
from funnelrank.recipe.recipe import USUAL_REQUEST, Recipe
from funnelrank.recipe.repeats import without_repeats
from funnelrank.recipe.roles import column_roles
from funnelrank.recipe.sources import Sources
from funnelrank.recipe.splitting import with_requests
from funnelrank.recipe.stray_times import last_real_time, refuse_placeholder_times
from funnelrank.recipe.unrolling import refuse_wrong_split, unrolled

logger = logging.getLogger(__name__)
Tables = dict[str, SqlTable]
"""The tables as they were loaded, without repeats, by their keys in the recipe."""


@dataclass(frozen=True)
class FollowedRecipe:
    """Holds the log with its joins, labels, histories and requests, and what each step found."""

    log: SqlTable
    tables: Tables
    joins: list[JoinedTable]
    outcomes: dict[str, OutcomeLabels]
    request: list[SqlColumn]
    histories: list[HistoryLists]
    roles: dict[str, ColumnRole]
    labels: list[str]
    """The labels to pass to `init`."""


def follow_recipe(sources: Sources) -> FollowedRecipe:
    db, recipe = sources.db, sources.recipe
    tables: Tables = {}
    log = _load_events(sources, tables)
    log, joins = _with_joins(sources, log, tables)
    log, own_outcomes = add_own_outcomes(db, log, recipe, sources.past)
    if recipe.item and recipe.item.from_ and recipe.item.split:
        refuse_wrong_split(db, log, recipe.item)
    log, later_outcomes = _with_outcomes(sources, log, tables)
    outcomes = {name: own_outcomes.get(name) or later_outcomes[name] for name in recipe.outcomes}
    request = _request_columns(log, recipe)
    log = with_requests(db, log, request)
    log, histories = _with_histories(sources, log, outcomes)
    roles = column_roles(recipe, log, request, [label for outcome in outcomes.values() for label in outcome.labels])
    return FollowedRecipe(log, tables, joins, outcomes, request, histories, roles, _suggested_labels(recipe, outcomes))


def _request_columns(log: SqlTable, recipe: Recipe) -> list[SqlColumn]:
    """Returns the columns that identify a request: the recipe's, or else `request_id` if the log has it."""
    names = recipe.request
    if names is None:
        names = [USUAL_REQUEST] if log.find(USUAL_REQUEST) else []
    return [log.column(name, "request") for name in names]


def _suggested_labels(recipe: Recipe, outcomes: dict[str, OutcomeLabels]) -> list[str]:
    """Returns the labels to pass to `init`: the outcomes', or else the histories' conditions that it can take."""
    if outcomes:
        return [label for outcome in outcomes.values() for label in outcome.labels]
    # A column that a history filters on is probably a label too.
    conditions = dict.fromkeys(history.when for history in recipe.histories.values() if history.when)
    return [text for text in conditions if not re.search("[<!]|>[^=]|==", text)]


def _with_joins(sources: Sources, log: SqlTable, tables: Tables) -> tuple[SqlTable, list[JoinedTable]]:
    """Returns the log with every joined table's columns, and a description of each join."""
    db, recipe = sources.db, sources.recipe
    joins = []
    for index, join in enumerate(recipe.join):
        key = f"join.{index}"
        times = {name: f"{key}.{role}" for role, name in (("as_of", join.as_of), ("valid_to", join.valid_to)) if name}
        ids = list(join.by.values())
        needs = ColumnNeeds([*ids, *recipe.id_columns], times, ids, end=join.valid_to or None, ages=recipe.ages)
        table = sources.joined_table(f"{key}.table", needs, join)
        if join.as_of:
            since = table.column(join.as_of, f"{key}.as_of")
            table = without_repeats(db, table, since, join.table, f"{key}.table", counts_matter=False)
        tables[f"{key}.table"] = table
        log, joined = join_table(db, log, table, join, key)
        joins.append(joined)
    return log, joins


def _with_outcomes(sources: Sources, log: SqlTable, tables: Tables) -> tuple[SqlTable, dict[str, OutcomeLabels]]:
    """Returns the log with the labels of the outcomes that have a table, and a description of each."""
    db, recipe = sources.db, sources.recipe
    outcomes: dict[str, OutcomeLabels] = {}
    if not any(outcome.table for outcome in recipe.outcomes.values()):
        return log, outcomes
    refuse_placeholder_times(db, log, "time")
    precision = precision_of(db, log, "time", recipe.events, is_outcome=False)
    end = recipe.until or last_real_time(db, log, "time")
    timeline = Timeline(precision, end, is_end_stated=bool(recipe.until), is_continued=bool(sources.past))
    for name, outcome in recipe.outcomes.items():
        if not outcome.table or not outcome.time:
            continue
        key = f"outcomes.{name}"
        ids = list(outcome.by.values())
        everywhere = [*ids, outcome.time]
        if outcome.sum:
            everywhere.append(outcome.sum)
        needs = ColumnNeeds(ids, {outcome.time: f"{key}.time"}, everywhere)
        table = sources.timed_table(f"{key}.table", needs, outcome.time)
        time = table.column(outcome.time, f"{key}.time")
        table = without_repeats(db, table, time, outcome.table, f"{key}.table", counts_matter=bool(outcome.sum))
        tables[f"{key}.table"] = table
        log, outcomes[name] = add_outcome(db, log, table, name, outcome, timeline)
    return log, outcomes


def _with_histories(
    sources: Sources, log: SqlTable, outcomes: dict[str, OutcomeLabels]
) -> tuple[SqlTable, list[HistoryLists]]:
    """Returns the log with the ends of every history's runs, and what is needed to write the lists."""
    db, recipe = sources.db, sources.recipe
    histories = []
    read_at = "began" if recipe.request else "time"
    for name, history in recipe.histories.items():
        logger.info("Building the history %s.", name)
        happened_at = None
        precision = Precision()
        if history.when in outcomes:
            happened_at = outcomes[history.when].happened_at
            precision = outcomes[history.when].precision
        elif history.time:
            known = log.column(history.time, f"histories.{name}.time")
            precision = precision_of(db, log, known.sql, recipe.events, is_outcome=True)
        delay = recipe.wait if history.delay is None else history.delay
        earlier = sources.state_file(sources.past.histories[name]) if sources.past else None
        log, lists = add_history(db, log, name, history, happened_at, precision, delay, earlier, read_at)
        histories.append(lists)
    return log, histories


def _load_events(sources: Sources, tables: Tables) -> SqlTable:
    """Loads the events without repeats, and adds `row` and `time`. Timed events also get an hour and a weekday."""
    db, recipe, item = sources.db, sources.recipe, sources.recipe.item
    times = {history.time: f"histories.{name}.time" for name, history in recipe.histories.items() if history.time}
    everywhere = list(recipe.id_columns)
    if recipe.time:
        times[recipe.time] = "time"
        everywhere.append(recipe.time)
    lists = []
    if item and item.split:
        lists = [item.from_, *item.with_, *(outcome.in_ for outcome in recipe.outcomes.values())]
    if item and item.from_:
        everywhere.append(item.from_)
    needs = ColumnNeeds(recipe.id_columns, times, everywhere, ages=recipe.ages, lists=list(filter(None, lists)))
    events = sources.timed_table("events", needs, recipe.time)
    if recipe.time:
        time = events.column(recipe.time, "time")
        require_times(db, events, time)
        events = without_repeats(db, events, time, recipe.events, "events", counts_matter=True)
        tables["events"] = events
        db.kept.add(events.sql)
    numbered = "*, rowid AS row, rowid AS event"
    if item and item.from_:
        events = unrolled(db, events, recipe, item)
        numbered = "*, rowid AS row"
    if not recipe.time:
        return events.derived(f"SELECT {numbered}, NULL::TIMESTAMP AS time FROM {events.sql}")
    # The output's partitions are called dt, so a dt column that only repeats the event's day is dropped.
    day = events.find("dt")
    if day and day != time and _is_date_of(db, events, day.sql, time.sql):
        events = replace(events, columns=tuple(column for column in events.columns if column != day))
    selected, added = clock_sql(db, events)
    return events.derived(f"SELECT {numbered}, {time.sql} AS time, {selected} FROM {events.sql}", added)


def _is_date_of(db: Database, events: SqlTable, day: str, time: str) -> bool:
    """Tells whether the column `day` holds the date of `time` in every row."""
    return not db.first(f"SELECT 1 FROM {events.sql} WHERE TRY_CAST({day} AS DATE) IS DISTINCT FROM {time}::DATE")
