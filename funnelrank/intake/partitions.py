"""Partitions that are missing, or that their writer has not finished."""

import datetime
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from pyarrow import fs

from funnelrank.errors import listing
from funnelrank.intake.findings import Finding
from funnelrank.job.sources import Source
from funnelrank.parquet.listing import SUCCESS, is_integer, partition_of
from funnelrank.parquet.manifest import CONCURRENT_READS, Manifest
from funnelrank.storage import Location

_YEAR_MONTH_DAY = ("year", "month", "day")


def day_of(text: str | None) -> datetime.date | None:
    """The day that a partition's value names, as 2026-05-01 or 20260501."""
    try:
        found = re.fullmatch(r"((?:19|20)\d\d-?\d\d-?\d\d)(?:[ T]00:00:00\S*)?", text or "")
        return datetime.date.fromisoformat(found[1]) if found else None
    except ValueError:
        return None


def calendar(manifest: Manifest) -> dict[datetime.date, dict[str, str]]:
    """Each day that has rows, in order, with the partition values that name it: one, or year, month and day."""
    partitions = [file.partition for file in manifest.files if sum(file.groups)]
    for keys in [*((key,) for key in manifest.partition_types), _YEAR_MONTH_DAY]:
        named = {values for each in partitions if all(values := tuple(each.get(key) or "" for key in keys))}
        days = {day_of("-".join(value.zfill(2) for value in values)): values for values in named}
        if days and None not in days:
            return {day: dict(zip(keys, days[day], strict=True)) for day in sorted(filter(None, days))}
    return {}


def _values(manifest: Manifest, key: str) -> set[str]:
    return {value for file in manifest.files if sum(file.groups) and (value := file.partition.get(key)) is not None}


def missing_partitions(
    key: str, sources: Sequence[Source], data: Manifest, other: Manifest | None
) -> Iterator[Finding]:
    """`other` is the job's other dataset: a day that was held out for it is not missing."""
    wheres = [(name.lower(), each) for source in sources for name, each in (source.where or {}).items()]
    missing = list(_missing_hours(data))
    for column, wanted in wheres:
        known = {_canonical(value) for value in _values(data, column)}
        missing += [f"{column}={value}" for value in wanted.one_of or () if _canonical(value) not in known]
    if days := calendar(data):
        first, last = min(days), max(days)
        asked = [wanted for column, wanted in wheres if column in days[first]]
        spans = [(day_of(each.between[0]), day_of(each.between[1])) for each in asked if each.between]
        # Several paths are several periods, and what lies between them is not wanted.
        if not asked and len(sources) == 1 == len(sources[0].path):
            spans = [(first, last)]
        held_out = calendar(other) if other else {}
        missing += [str(day) for span in spans for day in _gaps(list(days), *span) if day not in held_out]
    if missing:
        message = f"{key} has no rows for {listing(missing)}. Write them, or name the partitions you mean in `where`."
        yield Finding("warning", "partitions", message)


def _canonical(value: str) -> object:
    return day_of(value) or (int(value) if is_integer(value) else value)


def _gaps(days: list[datetime.date], first: datetime.date | None, last: datetime.date | None) -> list[datetime.date]:
    """The days from `first` to `last` that are not there. Weekly and monthly tables have their own pace."""
    if not (first and last) or (len(days) > 1 and all(day.day == 1 for day in days)):
        return []
    weekly = len(days) > 1 and math.gcd(*((later - day).days for day, later in pairwise(days))) % 7 == 0
    span = map(datetime.date.fromordinal, range(first.toordinal(), last.toordinal() + 1))
    return sorted({day for day in span if not weekly or day.weekday() == days[0].weekday()} - set(days))


def _missing_hours(data: Manifest) -> Iterator[str]:
    """Numbered partitions within a day, which most days have. The first and last day may be partial."""
    inside: dict[str, set[str]] = {}
    for folder in _folders(data):
        numbered = any(is_integer(value or "") for value in partition_of(folder.name).values())
        if numbered and any(map(day_of, partition_of(folder.parent.name).values())):
            inside.setdefault(folder.parent.name, set()).add(folder.name)
    counts = Counter(name for names in inside.values() for name in names)
    usual = {name for name, count in counts.items() if count > len(inside) / 2}
    for day in sorted(inside)[1:-1]:
        yield from (f"{day}/{name}" for name in sorted(usual - inside[day]))


def unfinished_partitions(key: str, data: Manifest) -> Iterator[Finding]:
    """Folders that hold a writer's scratch folder, or that lack the marker which their siblings have."""
    unfinished: list[Location] = []
    level = _folders(data)
    with ThreadPoolExecutor(CONCURRENT_READS) as pool:
        while level:
            marked, busy = zip(*pool.map(_state, level), strict=True)
            unfinished += [
                folder
                for folder, done, writing in zip(level, marked, busy, strict=True)
                if writing or done < any(marked)
            ]
            level = list({each.parent.path: each.parent for each in level if "=" in each.name}.values())
    if unfinished:
        yield Finding(
            "warning",
            "partitions",
            f"{key}: the writer may not have finished {listing(map(str, unfinished))}: there is a _temporary folder, "
            f"or no {SUCCESS} where other partitions have one. Wait for it, and set require_success: true.",
        )


def _folders(data: Manifest) -> list[Location]:
    return list({file.location.parent.path: file.location.parent for file in data.files}.values())


def _state(folder: Location) -> tuple[bool, bool]:
    """Whether the folder is marked as whole, and whether it is being written."""
    marker, scratch = ((folder / name).info().type for name in (SUCCESS, "_temporary"))
    return marker == fs.FileType.File, scratch == fs.FileType.Directory
