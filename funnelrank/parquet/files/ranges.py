"""The partitions that `where` asks for, and that a table does not have."""

import calendar
import datetime
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress

from funnelrank.job.sources import Partitions
from funnelrank.parquet.files.partitions import Partition, day_of, equals, is_integer, matches, missing_days

_NUMBERED = {"month": range(1, 13), "day": range(1, 32), "hour": range(24), "hr": range(24)}
_DAYS_IN_ANY_MONTH = 28
_HOURS = ("%Y%m%d%H", "%Y-%m-%d-%H", "%Y-%m-%dT%H", "%Y-%m-%d %H", "%Y-%m-%d %H:00:00")
_STEPS = {**dict.fromkeys(_HOURS, datetime.timedelta(hours=1)), "%Y-%m": datetime.timedelta(days=1)}


def absent(where: Mapping[str, Partitions], partitions: Sequence[Partition]) -> Iterator[str]:
    """The values that `where` names, and the months, days and hours in its ranges, that no partition has."""
    for key, wanted in where.items():
        values = {value for each in partitions if (value := each.get(key)) is not None}
        yield from (f"{key}={one}" for one in wanted.one_of or [] if not any(equals(value, one) for value in values))
        if key in _NUMBERED and all(is_integer(value) and int(value) <= _NUMBERED[key].stop for value in values):
            yield from _missing_numbers(key, wanted, partitions)
        elif wanted.between:
            yield from (f"{key}={each}" for each in _missing_dates(values, *wanted.between))


def _missing_numbers(key: str, wanted: Partitions, partitions: Sequence[Partition]) -> Iterator[str]:
    """Each day must have every wanted hour, each month every wanted day, and each year every wanted month."""
    periods: dict[tuple[tuple[str, str], ...], set[int]] = {}
    for partition in partitions:
        above = [(name, value) for name, value in list(partition.items())[: list(partition).index(key)] if value]
        period = tuple((name, value) for name, value in above if name in ("year", *_NUMBERED) or day_of(value))
        periods.setdefault(period, set()).add(int(partition[key] or 0))
    for period, present in periods.items():
        due = range(1, max(_days_in_month(dict(period)), *present) + 1) if key == "day" else _NUMBERED[key]
        path = "".join(f"{name}={value}/" for name, value in period)
        yield from (f"{path}{key}={each}" for each in due if each not in present and matches(str(each), wanted))


def _days_in_month(period: Mapping[str, str]) -> int:
    """The month is `5`, `2026-05` or `202605`. With no year, February has 28 days."""
    if not (month := re.fullmatch(r"([0-9]{4})?-?(0?[1-9]|1[0-2])", period.get("month", ""))):
        return _DAYS_IN_ANY_MONTH
    year = month[1] or period.get("year", "")
    return calendar.monthrange(int(year) if is_integer(year) else 1, int(month[2]))[1]


def _missing_dates(values: Collection[str], first: str, last: str) -> list[str]:
    """For a column whose one value is a whole date: a day, an hour such as 2026050113, or a month such as 2026-05."""
    if (start := day_of(first)) and (end := day_of(last)):
        days = {day for value in values if (day := day_of(re.split("[ T]", value)[0]))}
        return [str(day) for day in missing_days(days, start, end) if days]
    for form, step in _STEPS.items():
        if all(_parsed(each, form) for each in values) and (since := _parsed(first, form)):
            steps = ((_parsed(last, form) or since) - since) // step
            due = dict.fromkeys((since + at * step).strftime(form) for at in range(steps + 1))
            return [each for each in due if each not in values]
    return []


def _parsed(text: str, form: str) -> datetime.datetime | None:
    with suppress(ValueError):
        if text.startswith(("19", "20")) and (time := datetime.datetime.strptime(text, form)).strftime(form) == text:
            return time
    return None
