"""Defines the state's format: `_state.json`, and the names of the Parquet files beside it.

The names start with an underscore and do not end in `.parquet`, so a reader of the whole log passes over them.
"""

from datetime import date, datetime
from functools import cached_property
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from funnelrank.recipe.precision import Precision
from funnelrank.recipe.recipe import Recipe
from funnelrank.runs.documents import Damaged, Format
from funnelrank.storage import Location

STATE = "state"
DESCRIPTION = "_state.json"
_FORMAT = Format(version=1, checksum_since=1)
# The keys that say where and how a recipe runs, and not what a feature is.
_RUN_KEYS = {"out", "memory", "split", "until", "period"}
_SOURCE_KEYS = {"path", "where", "snapshot", "catalog", "require_success", "allow_gaps"}
Span = tuple[datetime, datetime]


def table_file(recipe: Recipe, key: str) -> str:
    """Returns the file with the kept rows of the table that the recipe has at `key`."""
    return f"_tables/{list(recipe.tables).index(key)}.pq"


def history_file(index: int) -> str:
    return f"_histories/{index}.pq"


def updates_file(index: int) -> str:
    return f"_counters/{index}/updates.pq"


def tallies_file(index: int, generation: int) -> str:
    return f"_counters/{index}/{generation}.pq"


class TallySegment(BaseModel):
    """A file of tallies. A key's tally in a later segment replaces that in an earlier one."""

    file: str
    known_before: datetime


class StoredCounter(BaseModel):
    by: list[str]
    half_lives: list[float]
    """In seconds."""
    outcomes: list[str]
    segments: list[TallySegment]


class StoredTable(BaseModel):
    file: str
    columns: dict[str, str]
    """The DuckDB type of each column, as it was loaded."""
    inputs: dict[str, str]
    """The files that the recipe last listed, each with a stamp that changes when it does."""
    spans: dict[str, Span]
    """The first and the last time in each of those files that has times."""
    has_unlisted: bool
    """Whether the log also has rows from files that were no longer listed, or were overwritten."""
    unlisted_times: list[datetime]
    """For a joined table, the ends of those files' spans."""


class StoredJoin(BaseModel):
    name: str
    """What a server's callers call the table."""
    columns: dict[str, str]
    """The log's name for each of the table's columns that the join adds."""
    end_included: bool


class LogFile(BaseModel):
    """One day, or one hour, of one part of the log."""

    part: str
    day: date
    hour: int | None = None
    rows: int = 0
    times: tuple[datetime, datetime] | None = None
    began: tuple[datetime, datetime] | None = None
    """When its first and its last request began."""
    positives: dict[str, int] = {}
    open: dict[str, int] = {}

    def path(self, day_key: str | None) -> str:
        folder = f"{self.part}/{day_key}={self.day}" if day_key else self.part
        if self.hour is not None:
            folder += f"/hour={self.hour:02}"
        return f"{folder}/part-0.parquet"


class StateDescription(BaseModel):
    generation: int
    """How many times the log has been continued."""
    definitions: dict[str, Any]
    """The recipe, as `definitions_of` gives it."""
    columns: dict[str, str]
    """The Arrow type of each column of the log."""
    ranked: list[str]
    """The columns that list features rank."""
    event_precision: float
    """The seconds to which the events' times are rounded."""
    precisions: dict[str, Precision]
    history_precisions: dict[str, Precision]
    """For each outcome and each history, how its times are rounded."""
    joins: list[StoredJoin]
    start: datetime
    end: datetime
    """The times of the first and the last event."""
    settled_before: datetime
    """A midnight. The requests that began before it are final."""
    open_from: datetime
    """A new row with an earlier time than this would change a settled request."""
    tables: dict[str, StoredTable]
    counters: list[StoredCounter]
    histories: dict[str, str]
    log: list[LogFile]

    @classmethod
    def read(cls, state: Location) -> Self:
        try:
            return cls.model_validate(_FORMAT.read(state / DESCRIPTION))
        except ValidationError as error:
            raise Damaged.at(state / DESCRIPTION) from error

    def write(self, state: Location) -> None:
        _FORMAT.write(state / DESCRIPTION, self.model_dump(mode="json"))

    @property
    def files(self) -> list[str]:
        """Returns the names of the state's Parquet files."""
        names = [table.file for table in self.tables.values()] + list(self.histories.values())
        for index, counter in enumerate(self.counters):
            names += [updates_file(index), *(segment.file for segment in counter.segments)]
        return names

    @cached_property
    def recipe(self) -> Recipe:
        """Returns the recipe that defines the features. Its paths are placeholders."""
        return Recipe.model_validate(self.definitions | {"out": STATE})


def definitions_of(recipe: Recipe) -> dict[str, Any]:
    """Returns the keys of the recipe that define its features. Each table's path becomes its key in the recipe."""
    definitions = recipe.model_dump(mode="json", exclude_unset=True, exclude=_RUN_KEYS)
    tables = [definitions["events"], *(join["table"] for join in definitions.get("join", []))]
    tables += [outcome["table"] for outcome in definitions.get("outcomes", {}).values() if "table" in outcome]
    for key, table in zip(recipe.tables, tables, strict=True):
        for source_key in _SOURCE_KEYS:
            table.pop(source_key, None)
        table["path"] = [key]
    for outcome in definitions.get("outcomes", {}).values():
        if outcome.get("gaps") == "unknown":  # without it, a gap is an error, so no row can differ
            del outcome["gaps"]
    return definitions
