"""Periods, which go by their names: `2026-05-01` for a day, and `2026-05-01T07` for an hour. Names sort in time."""

import re
from datetime import UTC, date, datetime, time, timedelta
from typing import Literal, NamedTuple

from funnelrank.errors import UserError
from funnelrank.parquet.files.partitions import Partition, day_of, days_of

Unit = Literal["day", "hour"]
_FORMATS: dict[Unit, str] = {"day": "%Y-%m-%d", "hour": "%Y-%m-%dT%H"}
_HOUR_KEYS = ("hour", "hr", "hh", "h")
_DAY_AND_HOUR = re.compile(r"(\d{4}-?\d\d-?\d\d)[-T _]?([01]\d|2[0-3])(?::00\S*)?")


class Pace(NamedTuple):
    """How long a period is, and how many periods each of the cycle's spans has."""

    length: timedelta
    recent: int
    """The earlier periods that say what is usual."""
    fewest_recent: int
    """With fewer of those, nothing is unusual yet."""
    lasting: int
    """A change is the new normal when this many periods in a row have it."""
    season: int
    """A period may also be like the one this many before it."""
    backlog: int
    """How long a period may wait to be learnt, once its window has closed."""


_PACES: dict[Unit, Pace] = {
    "day": Pace(timedelta(days=1), recent=14, fewest_recent=3, lasting=3, season=7, backlog=30),
    "hour": Pace(timedelta(hours=1), recent=48, fewest_recent=24, lasting=6, season=24, backlog=240),
}


def unit_of(period: str) -> Unit:
    return "hour" if "T" in period else "day"


def pace_of(period: str) -> Pace:
    return _PACES[unit_of(period)]


def end_of(period: str) -> datetime:
    """Returns when the period ends, taking its name to be in UTC."""
    return datetime.fromisoformat(period).replace(tzinfo=UTC) + pace_of(period).length


def shifted(period: str, count: int) -> str:
    """Returns the period that begins `count` periods later."""
    start = datetime.fromisoformat(period) + count * pace_of(period).length
    return start.strftime(_FORMATS[unit_of(period)])


def checked_period(text: object, key: str) -> str:
    """Returns the name of the day or the hour that an argument gives."""
    for pattern in _FORMATS.values():
        try:
            return datetime.strptime(str(text), pattern).strftime(pattern)
        except ValueError:
            continue
    raise UserError(f'{key}: "{text}" is not a period. Write a day as 2026-05-01, or an hour as 2026-05-01T07.')


def period_of(partition: Partition, unit: Unit) -> str | None:
    """Returns the day or the hour that a partition lies within, or None if its values do not say."""
    day, hour = _day_and_hour(partition)
    if day is None or (unit == "hour" and hour is None):
        return None
    return datetime.combine(day, time(hour or 0)).strftime(_FORMATS[unit])


def _day_and_hour(partition: Partition) -> tuple[date | None, int | None]:
    hours = [partition.get(key) or "" for key in _HOUR_KEYS]
    hour = next((int(text) for text in hours if re.fullmatch(r"[01]?\d|2[0-3]", text)), None)
    for value in partition.values():
        match = _DAY_AND_HOUR.fullmatch(value or "")
        if match and day_of(match[1]) and hour is None:
            return day_of(match[1]), int(match[2])
    return next(iter(days_of([partition])), None), hour
