"""Credits each outcome to an event, and labels the events."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from funnelrank.errors import UserError
from funnelrank.preparation.database import Database, Table
from funnelrank.preparation.matching import equal, keys, require_overlap
from funnelrank.preparation.recipe import Outcome

_TOO_MANY_TO_MISS_BY_CHANCE = 20


@dataclass(frozen=True)
class Labelled:
    labels: list[str]
    """The names of the log's new columns: whether it happened, and any sum."""
    happened_at: str
    """The SQL name of a hidden column, with the time of the event's first outcome."""
    facts: dict[str, Any]


def add_outcome(
    db: Database, log: Table, other: Table, name: str, outcome: Outcome, until: datetime | None
) -> tuple[Table, Labelled]:
    key = f"outcomes.{name}"
    pairs, time = keys(db, log, other, outcome.by, f"{key}.by"), other.column(outcome.time, f"{key}.time").sql
    amount = other.column(outcome.sum, f"{key}.sum") if outcome.sum else None
    if amount and not amount.is_number:
        raise UserError(f'{other.origin}: column "{amount.name}" is not numeric, so {key}.sum cannot add it up.')
    labels = {db.fresh("c"): each for each in ([name, f"{name}_{amount.name}"] if amount else [name])}
    for label in labels.values():
        if log.find(label):
            raise UserError(f'{key}: the events already have a column "{label}". Give the outcome another name.')
    rows, last = db.first(f"SELECT count(*), max({time}) FROM {other.sql}")
    if last is None:
        raise UserError(f'{other.origin}: column "{outcome.time}", which {key}.time names, is empty. Check the export.')
    _refuse_coarse_times(db, log, other, pairs, time)
    # Of the events that share a key and a time, the last in the file is the last.
    credits = db.store(
        f"WITH shown AS (SELECT {', '.join(f'{left} AS k{at}' for at, (left, _) in enumerate(pairs))}, time, "
        f"max(row) AS row FROM {log.sql} GROUP BY ALL) "
        f"SELECT row, min({time}) AS first, count(*) AS outcomes, fsum({amount.sql if amount else 0}) AS total "
        f"FROM {other.sql} ASOF JOIN shown ON {''.join(f'{right} = k{at} AND ' for at, (_, right) in enumerate(pairs))}"
        f"{time} >= time WHERE {time} <= time + $within GROUP BY row",
        within=outcome.within,
    )
    (credited,) = db.first(f"SELECT coalesce(sum(outcomes), 0) FROM {credits}")
    if not credited:
        require_overlap(db, log, other, pairs, key)
    end = until or max(last, db.first(f"SELECT max(time) FROM {log.sql}")[0])
    # In an open window the label is null even if the outcome has come. Otherwise the last days would hold only ones.
    values = ["(first IS NOT NULL)::TINYINT", "CASE WHEN first IS NULL THEN 0 ELSE total END"]
    closed = (
        f"CASE WHEN time + $within <= $end THEN {each} END AS {sql}" for sql, each in zip(labels, values, strict=False)
    )
    happened_at = db.fresh("c")
    log = db.rewrite(
        log,
        f"SELECT log.*, {', '.join(closed)}, first AS {happened_at} "
        f"FROM {log.sql} AS log LEFT JOIN {credits} USING (row)",
        [(label, sql) for sql, label in labels.items()],
        within=outcome.within,
        end=end,
    )
    if not until:
        _refuse_if_cut_short(db, log, other, next(iter(labels)), last)
    facts = {"rows": rows, "credited": credited, "until": end.isoformat(" ")}
    return log, Labelled(list(labels.values()), happened_at, facts)


def _refuse_coarse_times(db: Database, log: Table, other: Table, pairs: list[tuple[str, str]], time: str) -> None:
    """An outcome whose time is rounded down to the day or the minute could come before its own event, and enter that
    event's history."""
    for unit, lost in (("day", "time of day"), ("minute", "seconds")):
        if db.first(f"SELECT 1 FROM {other.sql} WHERE {time} <> date_trunc('{unit}', {time})"):
            continue
        if found := db.first(
            f"SELECT time, {time} FROM {log.sql} JOIN {other.sql} ON {equal(pairs)} "
            f"AND {time} = date_trunc('{unit}', time) WHERE {time} < time"
        ):
            raise UserError(
                f"{other.origin}: its times have no {lost}, so the outcome at {found[1]} may have come before or "
                f"after its event at {found[0]}. Export the outcomes with full timestamps, or round the events' times "
                f"down to the {unit} too."
            )


def _refuse_if_cut_short(db: Database, log: Table, other: Table, label: str, last: datetime) -> None:
    rate, later = db.first(
        f"SELECT avg({label}) FILTER (time <= $last), count({label}) FILTER (time > $last) FROM {log.sql}", last=last
    )
    if (rate or 0) * later > _TOO_MANY_TO_MISS_BY_CHANCE:
        raise UserError(
            f"{other.origin}: ends at {last}, but about {rate * later:,.0f} of the {later:,} later events should have "
            f"an outcome. If this table was exported earlier than the events, export it again or set `until: {last}`. "
            "If there really were no later outcomes, set `until` to the time of the last event."
        )
