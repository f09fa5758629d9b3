"""Finds the periods of a log, and tells which of them are complete. It lists files, and opens none."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from pyarrow import fs

from funnelrank.errors import UserError
from funnelrank.job.sources import Source
from funnelrank.parquet.files.gaps import SCRATCH, SUCCESS
from funnelrank.parquet.files.listing import list_files
from funnelrank.parquet.files.partitions import partition_of
from funnelrank.parquet.tables.opening import find_table
from funnelrank.parquet.tables.snapshot import ListedFile
from funnelrank.releases.periods import Unit, end_of, period_of
from funnelrank.releases.summary import digest_of
from funnelrank.storage import Location

_PERIODS_THAT_SHOW_MARKERS = 8  # if any of this many newest periods has a marker, every period needs one
_FURTHEST_ZONE_AHEAD = timedelta(hours=14)


class PartitionedLog(Protocol):
    """A log as it was when it was opened."""

    @property
    def periods(self) -> list[str]:
        """The periods that it has, in order, complete or not."""

    def stamp(self, period: str) -> str | None:
        """Returns a value that changes whenever the period's files do, or None while they are incomplete."""

    def source(self, period: str) -> dict[str, Any]:
        """Returns the period's rows as a job's source."""

    def paths(self, period: str) -> list[str]:
        """Returns texts, one of which a message about any of the period's files contains."""


def open_log(root: Location, unit: Unit | None, earliest: str) -> PartitionedLog:
    """Returns the log from the period `earliest` on, by the day or the hour. With no `unit`, its partitions decide."""
    source = Source(path=[str(root)])
    log: PartitionedLog
    if find_table(source, str(root)):
        with ThreadPoolExecutor(1) as pool:
            log = _open_table(root, list_files([source], "LOGS", pool), unit, earliest)
    else:
        log = _open_folders(root, unit, earliest)
    if not log.periods:
        example = "dt=2026-05-01/hour=07. A recipe needs `period: hour`" if unit == "hour" else "dt=2026-05-01"
        since = f" from {earliest} up to now" if earliest else " up to now"
        raise UserError(f"LOGS: {root} has no partitions{since}. Give the folder above ones such as {example}.")
    return log


def _is_wanted(period: str, earliest: str) -> bool:
    """Returns whether a period is from `earliest` on, and has begun in some zone.

    A wrong clock dates rows years ahead. A cycle that reached those would take every real period for an old one.
    """
    return earliest <= period <= (datetime.now(UTC) + _FURTHEST_ZONE_AHEAD).strftime("%Y-%m-%dT%H")


def _has_ended(period: str) -> bool:
    """Returns whether the period is over in UTC. Until then, a whole table's commit or marker says nothing of it."""
    return end_of(period) <= datetime.now(UTC)


class _Listing(NamedTuple):
    stamp: str
    is_busy: bool
    is_marked: bool


@dataclass(frozen=True)
class _FolderLog:
    """Plain files. A period may have several folders, as one does that `prepare` has cut between its parts."""

    root: Location
    folders: dict[str, list[Location]]

    @cached_property
    def periods(self) -> list[str]:
        return sorted(self.folders)

    def stamp(self, period: str) -> str | None:
        listing = self._listing(period)
        if listing.is_busy:
            return None
        if self._marks_each_period:
            is_complete = listing.is_marked
        elif period == self.periods[-1]:
            is_complete = _has_ended(period) and all(map(self._is_marked_above, self.folders[period]))
        else:
            is_complete = True
        return listing.stamp if is_complete else None

    def source(self, period: str) -> dict[str, Any]:
        return {"path": [str(folder) for folder in self.folders[period]], "allow_gaps": True}

    def paths(self, period: str) -> list[str]:
        return [f"{folder}/" for folder in self.folders[period]]

    @cached_property
    def _listings(self) -> dict[str, _Listing]:
        return {}

    def _listing(self, period: str) -> _Listing:
        if period not in self._listings:
            self._listings[period] = self._list(period)
        return self._listings[period]

    def _list(self, period: str) -> _Listing:
        entries: list[fs.FileInfo] = []
        for folder in self.folders[period]:
            with folder.error_context("be listed"):
                entries += folder.filesystem.get_file_info(fs.FileSelector(folder.path, True, recursive=True))
        files = sorted((entry.path, entry.size, entry.mtime_ns) for entry in entries if entry.is_file)
        data = [path for path, _, _ in files if not path.rpartition("/")[2].startswith(("_", "."))]
        marked = tuple(path.removesuffix(SUCCESS) for path, _, _ in files if path.endswith(f"/{SUCCESS}"))
        has_scratch = any(entry.base_name == SCRATCH for entry in entries)
        has_empty_file = any(path.endswith(".parquet") and not size for path, size, _ in files)
        is_marked = bool(marked) and all(path.startswith(marked) for path in data)
        return _Listing(digest_of(files), has_scratch or has_empty_file, is_marked)

    @cached_property
    def _marks_each_period(self) -> bool:
        return any(self._listing(period).is_marked for period in self.periods[-_PERIODS_THAT_SHOW_MARKERS:])

    def _is_marked_above(self, folder: Location) -> bool:
        """Returns whether a folder above has a marker, as Spark and `prepare` write one for a whole table."""
        while folder.path != self.root.path:
            folder = folder.parent
            if (folder / SUCCESS).is_file():
                return True
        return False


def _open_folders(root: Location, unit: Unit | None, earliest: str) -> _FolderLog:
    def find(folder: Location, unit: Unit) -> Iterator[tuple[str, Location]]:
        partition = partition_of(folder.path.removeprefix(root.path))
        period = period_of(partition, unit)
        day = period_of(partition, "day")
        if period:
            yield period, folder
        elif not day or day >= earliest.partition("T")[0]:
            for entry in folder.entries():
                is_hidden = entry.base_name.startswith((".", "_")) and "=" not in entry.base_name
                if entry.type == fs.FileType.Directory and not is_hidden:
                    yield from find(replace(folder, path=entry.path), unit)

    if not root.is_folder():
        raise UserError(f"LOGS: {root} is not a folder. Give a folder of partitions, a table, or a recipe's file.")
    if not unit:
        days = list(find(root, "day"))
        newest = sorted({day for day, _ in days if _is_wanted(day, "")})[-2:]
        unit = _unit_among([hour for day, folder in days if day in newest for hour, _ in find(folder, "hour")])
    folders: dict[str, list[Location]] = {}
    for period, folder in find(root, unit):
        if _is_wanted(period, earliest):
            folders.setdefault(period, []).append(folder)
    return _FolderLog(root, folders)


@dataclass(frozen=True)
class _TableLog:
    """A Delta or Iceberg table, whose commits are atomic."""

    root: Location
    files: dict[str, list[ListedFile]]

    @cached_property
    def periods(self) -> list[str]:
        return sorted(self.files)

    def stamp(self, period: str) -> str | None:
        if period == self.periods[-1] and not _has_ended(period):
            return None
        deleted = [file.table.deleted if file.table else None for file in self.files[period]]
        return digest_of([self.paths(period), [0 if rows is None else len(rows) for rows in deleted]])

    def source(self, period: str) -> dict[str, Any]:
        partitions = [file.table.partition for file in self.files[period] if file.table]
        keys = [key for key in partitions[0] if all(partition.get(key) for partition in partitions)]
        where = {key: {"one_of": sorted({str(partition[key]) for partition in partitions})} for key in keys}
        return {"path": [str(self.root)], "where": where, "allow_gaps": True}

    def paths(self, period: str) -> list[str]:
        return [str(file.location) for file in self.files[period]]


def _open_table(root: Location, listed: list[ListedFile], unit: Unit | None, earliest: str) -> _TableLog:
    partitions = [file.table.partition if file.table else {} for file in listed]
    unit = unit or _unit_among([period_of(partition, "hour") for partition in partitions])
    files: dict[str, list[ListedFile]] = {}
    for file, partition in zip(listed, partitions, strict=True):
        period = period_of(partition, unit)
        if period and _is_wanted(period, earliest):
            files.setdefault(period, []).append(file)
    return _TableLog(root, files)


def _unit_among(hours: list[str | None] | list[str]) -> Unit:
    """Returns `hour` if any of these is not midnight, at which some writers put a whole day."""
    return "hour" if any(hour and not hour.endswith("T00") for hour in hours) else "day"
