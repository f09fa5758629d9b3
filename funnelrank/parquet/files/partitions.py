"""Hive partitions: the values in a folder's path, the filter on them, and the days that they name."""

import datetime
import math
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from urllib.parse import unquote

from funnelrank.job.sources import Partitions

Partition = dict[str, str | None]
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_YEAR_MONTH_DAY = ("year", "month", "day")


def partition_of(folder: str) -> Partition:
    """The values, `key=value`, along a folder's path. Keys are in lower case, as Hive has them."""
    pairs = (part.split("=", 1) for part in folder.split("/") if "=" in part)
    return {unquote(key).lower(): None if value == _HIVE_NULL else unquote(value) for key, value in pairs}


def is_integer(text: str) -> bool:
    return re.fullmatch(r"-?[0-9]{1,18}", text) is not None


def is_padded(integer: str) -> bool:
    return integer != str(int(integer))


def is_kept(folder: str, where: Mapping[str, Partitions]) -> bool:
    """Whether the filter lets in each partition along the path."""
    return all(matches(value, where[key]) for key, value in partition_of(folder).items() if key in where)


def matches(value: str | None, wanted: Partitions) -> bool:
    if value is None:
        return False
    return _within(value, *wanted.between) if wanted.between else any(equals(value, one) for one in wanted.one_of or [])


def equals(value: str, wanted: str) -> bool:
    """`month=05` is 5, but `shop=001` is not 01."""
    if all(is_integer(each) and is_padded(each) for each in (value, wanted)):
        return value == wanted
    return _within(value, wanted, wanted)


def _within(value: str, first: str, last: str) -> bool:
    if all(map(is_integer, (value, first, last))):
        return int(first) <= int(value) <= int(last)
    # pandas writes a day as "2026-05-07 00:00:00", which sorts after the day's own name.
    return first <= value and (value <= last or re.match(rf"{re.escape(last)}[ T]\d\d:", value) is not None)


def day_of(text: str | None) -> datetime.date | None:
    """The day that a partition's value names, as 2026-05-01 or 20260501."""
    try:
        found = re.fullmatch(r"((?:19|20)\d\d-?\d\d-?\d\d)(?:[ T]00:00:00\S*)?", text or "")
        return datetime.date.fromisoformat(found[1]) if found else None
    except ValueError:
        return None


def days_of(partitions: Sequence[Partition]) -> dict[datetime.date, dict[str, str]]:
    """Each day, in order, with the partition values that name it: one, or year, month and day."""
    for keys in [*dict.fromkeys((key,) for each in partitions for key in each), _YEAR_MONTH_DAY]:
        named = {values for each in partitions if all(values := tuple(each.get(key) or "" for key in keys))}
        days = {day_of("-".join(value.zfill(2) for value in values)): values for values in named}
        if days and None not in days:
            return {day: dict(zip(keys, days[day], strict=True)) for day in sorted(filter(None, days))}
    return {}


def missing_days(present: Collection[datetime.date], first: datetime.date, last: datetime.date) -> list[datetime.date]:
    """The days from `first` to `last` that are not there. A weekly or monthly table is expected at that interval."""
    days = sorted(present)
    monthly = len(days) > 1 and all(day.day == 1 for day in days)
    weekly = len(days) > 1 and math.gcd(*((later - day).days for day, later in pairwise(days))) % 7 == 0
    span = map(datetime.date.fromordinal, range(first.toordinal(), last.toordinal() + 1))
    due = (day for day in span if (day.day == 1 if monthly else not weekly or day.weekday() == days[0].weekday()))
    return [day for day in due if day not in present]
