"""Follows a recipe, step by step.

The log is one table, which each step rewrites with more columns. Besides the named ones it has `row`, the event's
place in the files, and `time`.
"""

import logging
import re
from dataclasses import replace
from typing import Any

from funnelrank.preparation.database import Database, Table, scratch_database
from funnelrank.preparation.histories import add_history
from funnelrank.preparation.joins import join_table, require_times
from funnelrank.preparation.loading import list_table, load
from funnelrank.preparation.outcomes import add_outcome
from funnelrank.preparation.output import drafting, require_replaceable, write_parts
from funnelrank.preparation.recipe import Recipe
from funnelrank.preparation.splitting import describe_parts, with_parts, with_requests
from funnelrank.storage import locate

logger = logging.getLogger(__name__)
_USUAL_REQUEST = "request_id"


def follow(recipe: Recipe) -> dict[str, Any]:
    """Writes the log, and returns what `funnelrank.prepare` does."""
    out = locate(recipe.out)
    require_replaceable(out, [file for key, files in recipe.tables.items() for file in list_table(files, key)])
    with scratch_database(recipe.memory) as db:
        log, joins, outcomes, histories = _events(db, recipe), [], {}, []
        for at, join in enumerate(recipe.join):
            key, ids = f"join.{at}", [*join.by.values(), *recipe.id_columns]
            table = load(db, join.table, f"{key}.table", ids, {join.as_of: f"{key}.as_of"} if join.as_of else {})
            log, facts = join_table(db, log, table, join, key)
            joins.append(facts)
        for name, outcome in recipe.outcomes.items():
            key = f"outcomes.{name}"
            table = load(db, outcome.table, f"{key}.table", outcome.by.values(), {outcome.time: f"{key}.time"})
            log, outcomes[name] = add_outcome(db, log, table, name, outcome, recipe.until)
        for name, history in recipe.histories.items():
            logger.info("Building the history %s.", name)
            happened_at = outcomes[history.when].happened_at if history.when in outcomes else None
            log, lists = add_history(db, log, name, history, happened_at)
            histories.append(lists)
        request = recipe.request if recipe.request is not None else [_USUAL_REQUEST] * bool(log.find(_USUAL_REQUEST))
        log = with_requests(db, log, [log.column(name, "request") for name in request])
        log = with_parts(db, log, recipe.split, bool(recipe.time))
        labels = [label for each in outcomes.values() for label in each.labels]
        parts = describe_parts(db, log, list(outcomes))
        logger.info("Writing %s.", out)
        with drafting(out, db.folder) as draft:
            write_parts(db, log, histories, log.free_name("dt", "event") if recipe.time else None, draft)
    # A column that a history filters on is probably a label too.
    conditions = [each.when for each in recipe.histories.values() if each.when and each.when not in outcomes]
    return {
        "out": recipe.out,
        "parts": parts,
        "joins": joins,
        "outcomes": {name: each.facts for name, each in outcomes.items()},
        "labels": labels or [each for each in dict.fromkeys(conditions) if not re.search("[<!]|>[^=]|==", each)],
    }


def _events(db: Database, recipe: Recipe) -> Table:
    times = {each.time: f"histories.{name}.time" for name, each in recipe.histories.items() if each.time}
    times |= {recipe.time: "time"} if recipe.time else {}
    events = load(db, recipe.events, "events", recipe.id_columns, times)
    if not recipe.time:
        return db.rewrite(events, f"SELECT *, rowid AS row, NULL::TIMESTAMP AS time FROM {events.sql}")
    require_times(db, events, time := events.column(recipe.time, "time"))
    # The output's partitions are called dt, so a dt column that only repeats the event's day is dropped.
    if (day := events.find("dt")) and day != time and _names_the_day(db, events, day.sql, time.sql):
        events = replace(events, columns=tuple(each for each in events.columns if each != day))
    hour, weekday = db.fresh("c"), db.fresh("c")
    return db.rewrite(
        events,
        f"SELECT *, rowid AS row, {time.sql} AS time, hour(time)::TINYINT AS {hour}, "
        f"isodow(time)::TINYINT AS {weekday} FROM {events.sql}",
        [(events.free_name("hour", "event"), hour), (events.free_name("weekday", "event"), weekday)],
    )


def _names_the_day(db: Database, events: Table, day: str, time: str) -> bool:
    return not db.first(f"SELECT 1 FROM {events.sql} WHERE TRY_CAST({day} AS DATE) IS DISTINCT FROM {time}::DATE")
