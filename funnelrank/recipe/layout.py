"""Says how a log lies in its files, and reads the days that an earlier `prepare` has settled.

A settled day's rows never change. But a split by shares moves as the log grows, so its part may.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from funnelrank.recipe.state.description import LogFile
from funnelrank.recipe.state.reading import stored_rows
from funnelrank.storage import Location

PARTS = ("train", "valid", "test")


@dataclass(frozen=True)
class LogLayout:
    """Names the log's columns that its files are cut and described by."""

    day_key: str | None
    time: str | None
    request: list[str]
    outcomes: list[str]


class DayRows(NamedTuple):
    """Holds adjacent rows of one part and one day, and of one hour if the log has hourly partitions."""

    part: str
    day: date
    hour: int | None
    began: tuple[datetime, datetime]
    """When the first and the last request began."""
    rows: pa.RecordBatch


class Boundaries(NamedTuple):
    """Holds the times at which the held-out parts start."""

    valid: datetime | None
    test: datetime | None

    def parts_of(self, began: np.ndarray) -> np.ndarray:
        """Returns an index into `PARTS` for each time."""
        parts = np.zeros(len(began), np.int8)
        for index, start in enumerate(self, 1):
            if start:
                parts[began >= np.datetime64(start)] = index
        return parts


@dataclass(frozen=True)
class SettledDay:
    out: Location
    layout: LogLayout
    files: list[LogFile]
    """In order of time."""

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)

    @property
    def span(self) -> np.ndarray:
        """Returns the first and the last `began` of each file."""
        return np.array([moment for file in self.files for moment in file.began or ()], "datetime64[us]")

    def began(self) -> np.ndarray:
        """Returns the time at which each row's request began, which is the time of its first row."""
        columns = [str(self.layout.time), *self.layout.request]
        tables = []
        for file in self.files:
            place = self.out / file.path(self.layout.day_key)
            with place.error_context("be read"), pq.ParquetFile(place.path, filesystem=place.filesystem) as parquet:
                tables.append(parquet.read(list(dict.fromkeys(columns))))
        rows = pa.concat_tables(tables)
        continues = np.full(len(rows), bool(self.layout.request))
        for name in self.layout.request:
            continues[1:] &= np.asarray(pc.equal(rows[name][1:], rows[name][:-1]).fill_null(False))
        leaders = np.maximum.accumulate(np.where(continues, 0, np.arange(len(rows))))
        times: np.ndarray = rows[columns[0]].to_numpy()
        return times[leaders]

    def whole_files(self, boundaries: Boundaries) -> list[LogFile] | None:
        """Returns the files under their new parts, or None if the day has to be cut anew."""
        firsts, lasts = boundaries.parts_of(self.span).reshape(-1, 2).T
        places = {(part, file.hour) for file, part in zip(self.files, firsts, strict=True)}
        if (firsts != lasts).any() or len(places) < len(self.files):
            return None
        return [file.model_copy(update={"part": PARTS[part]}) for file, part in zip(self.files, firsts, strict=True)]

    def parts(self, boundaries: Boundaries) -> set[str]:
        began = self.span if self.whole_files(boundaries) else self.began()
        return {PARTS[part] for part in np.unique(boundaries.parts_of(began))}

    def pieces(self, boundaries: Boundaries, schema: pa.Schema) -> Iterator[DayRows]:
        """Yields the day's rows, cut at the boundaries."""
        began = self.began()
        for file in self.files:
            for rows in stored_rows(self.out / file.path(self.layout.day_key)):
                own, began = began[: len(rows)], began[len(rows) :]
                parts = boundaries.parts_of(own)
                for start, stop in pairwise(np.flatnonzero(np.diff(parts, prepend=-1, append=-1))):
                    span = own[start].item(), own[stop - 1].item()
                    yield DayRows(PARTS[parts[start]], file.day, file.hour, span, rows[start:stop].cast(schema))


def settled_days(out: Location, layout: LogLayout, files: Sequence[LogFile], before: datetime) -> list[SettledDay]:
    settled = (file for file in files if file.day < before.date())
    return [SettledDay(out, layout, list(of_a_day)) for _, of_a_day in groupby(settled, lambda file: file.day)]


def last_began(days: Sequence[SettledDay], rank: int, before: datetime | None) -> datetime | None:
    """Returns the latest `began` among the first `rank` rows of the days that is earlier than `before`."""
    start = sum(day.rows for day in days)
    limit = np.datetime64(before or datetime.max, "us")
    for day in reversed(days):
        start -= day.rows
        if start < rank and day.span[0] < limit:
            began = day.began()[: rank - start]
            moment: datetime = began[began < limit][-1].item()
            return moment
    return None
