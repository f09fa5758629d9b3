"""Defines the sections of a recipe file."""

from datetime import datetime, timedelta
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from funnelrank.job.durations import Duration
from funnelrank.job.section import Mistake, Name, OneOrMore, Section, short_for
from funnelrank.job.sources import PathText, Source
from funnelrank.recipe.values import NameOrFalse, Names, Pairs, parse_share_or_time


class Files(Source):
    """A table is written as a path, a list of paths, or a mapping with these keys. The `table` of a join or an outcome
    is written in the same way."""

    path: Annotated[list[PathText], Field(min_length=1), OneOrMore]
    """Files, folders or globs, or Delta or Iceberg tables, on a disk or on S3. Files that end in `.csv`, `.tsv`,
    `.txt`, `.json`, `.jsonl` or `.ndjson` are read as text, and may be compressed as `.gz` or `.zst`. Any other file is
    read as Parquet."""
    when: Name | None = None
    """Keeps only the rows that meet a condition, such as `kind=view` or `rating>=4`. This lets one table hold both the
    events and their outcomes."""
    text: Names = Field(default_factory=list)
    """Columns to read as text, even if they look like numbers."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark in a text file. Set it if an error says that the numbers are ambiguous. Default: detected."""
    quotes: bool | None = None
    """Whether a CSV file puts values in double quotes. With `false`, a `"` is an ordinary character, as in most raw TSV
    files. Default: quotes are read, but it is an error if they join lines that look like separate rows."""
    time_format: Name | None = None
    """How the time columns that the recipe names are written: a [DuckDB
    format](https://duckdb.org/docs/stable/sql/functions/dateformat) such as `'%d/%m/%Y'`; `seconds`, `milliseconds`,
    `microseconds` or `nanoseconds` since 1970; .NET's `ticks`; or `spreadsheet` for serial day numbers. Default:
    detected."""
    zone: Name | None = None
    """The time zone of the time columns that the recipe names, such as `Europe/Berlin`. It applies to each time that
    has no zone of its own. Default: `UTC`."""
    precision: Duration | None = None
    """The unit that the table's times are rounded down to, such as `1s` or `1d`. Set `1s` for times that are round but
    exact, as those of an hourly mailing are. Default: detected."""
    repeats: Literal["drop", "keep"] | None = None
    """What to do with a row that has a time and equals an earlier row in every column. Default: `drop`, unless the
    times are too coarse to tell a copy from a second event."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.precision is not None and (not self.precision or timedelta(days=1) % self.precision):
            raise Mistake("precision", "must divide a day, as 1s, 5m and 1d do.")
        return self


TableFiles = Annotated[Files, short_for("path")]


class Join(Section):
    """A join adds columns, and never adds or drops a row. An event with no match gets nulls, and a repeated key is an
    error."""

    table: TableFiles
    """The table to add columns from."""
    by: Pairs
    """The column or columns to match on. If the names differ, map the events' column to this table's, as in
    `{item_id: id}`."""
    as_of: NameOrFalse | None = None
    """The table's column with the time from which each row is valid. An event gets the latest row at or before its own
    time. Set it for a table that changes, such as prices, or old events will see today's values. `false` says
    that the values never change, even if the table has a column such as `updated_at`."""
    valid_to: NameOrFalse | None = None
    """With `as_of`, the table's column with the time at which each row stops being valid. A later event gets nulls, and
    a row with no such time never ends. `false` says that a column such as `end_date` is an ordinary value."""
    end_included: bool | None = None
    """Whether a row is still valid during the day or the second that `valid_to` names. Default: `true` if rows end a
    day or a second before the next begins, and otherwise `false`."""
    columns: Names | None = None
    """The columns to add. If a name is already taken, it is prefixed with the table's name. Default: all the other
    columns."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.valid_to and not self.as_of:
            raise Mistake("valid_to", "needs as_of, the column with the time from which each row is valid.")
        if self.end_included is not None and not self.valid_to:
            raise Mistake("end_included", "would be ignored: there is no valid_to. Remove it.")
        return self


class Outcome(Section):
    """An outcome adds a label column called `NAME`. It comes from the event's own row, with `in` or `column`, or from a
    `table`, each of whose rows is credited to the last matching event at or before it."""

    in_: Annotated[Name | None, Field(alias="in")] = None
    """The events' list of the items that had the outcome, such as `clicked_ids`. It needs the recipe's `item`."""
    column: Name | None = None
    """A column of the events that is above 0 where the outcome happened, or a condition such as `rating>=4`. It may be
    a list that is parallel to `item.from`."""
    table: TableFiles | None = None
    """The table of outcomes, such as clicks or orders. It needs `by`, `time` and `within`."""
    by: Pairs = Field(default_factory=dict)
    """The column or columns to match on. If the names differ, map the events' column to this table's, as in
    `{item_id: id}`."""
    time: Name | None = None
    """The table's column with the time of each outcome."""
    within: Duration = Field(default_factory=timedelta)
    """How long after an event its outcome may happen: a number followed by `s`, `m`, `h`, `d` or `w`, such as `30m`.
    The label is null until this window has closed. Default: required with a `table`."""
    sum: Name | None = None
    """A column to add up over each event's outcomes. With `sum: amount`, the outcome `order` also gives the label
    `order_amount`."""
    gaps: Literal["unknown", "real"] | None = None
    """What a period means that has almost none of the outcomes that its events lead one to expect. With `unknown`, the
    table lacks them, and each label whose window touches the period is null. With `real`, there were none. Default:
    such a period is an error."""
    same_clock: bool = False
    """Says that this table and the events agree about the time, even if many outcomes fall just outside an event's
    window."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if [bool(self.in_), bool(self.column), bool(self.table)].count(True) != 1:
            raise ValueError("needs exactly one of `in`, `column` and `table`.")
        for key in ("by", "time", "within"):
            if self.table and key not in self.model_fields_set:
                raise Mistake(key, "is needed by an outcome with a table. Add it.")
        for key in ("by", "time", "within", "sum", "gaps", "same_clock"):
            if not self.table and key in self.model_fields_set:
                raise Mistake(key, "would be ignored: it is for an outcome with a table. Remove it.")
        return self


class Item(Section):
    """The item is written as a column's name. For events that have one row for each request, it is a mapping with these
    keys, and each item of the list becomes a row of the log."""

    name: Name
    """The item's column in the log."""
    from_: Annotated[Name | None, Field(alias="from")] = None
    """The events' list of the items that were shown."""
    split: Name | None = None
    """The separator of the lists that are stored as text, such as `|`. It applies to an outcome's `in` too."""
    with_: Annotated[Names, Field(alias="with")] = Field(default_factory=list)
    """Other lists of the events that have one value for each item, such as positions or prices. They keep their
    names."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.with_ and not self.from_:
            raise Mistake("with", "needs `from`, the list of the items that were shown.")
        return self


class CounterSpec(Section):
    """A counter is written as a column's name, a list of columns, or a mapping with these keys."""

    by: Annotated[Names, Field(min_length=1)]
    """The column or columns of its key, such as `author` or `[user_id, category]`."""
    half_lives: Annotated[list[Duration], Field(min_length=1, max_length=16), OneOrMore] = Field(
        default_factory=lambda: [timedelta(hours=1), timedelta(hours=8), timedelta(days=3)]
    )
    """The times after which an event counts half. Default: `[1h, 8h, 3d]`."""
    outcomes: Names | None = None
    """The outcomes that get a rate. Default: all of them."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not all(self.half_lives) or len(set(self.half_lives)) < len(self.half_lives):
            raise Mistake("half_lives", "must be above zero, and differ from each other.")
        return self


class HistorySpec(Section):
    """A history adds a list column called `NAME`. It holds only what was known strictly before the row's time."""

    of: Name
    """The column whose earlier values are listed, such as `item_id`."""
    by: Annotated[Names, Field(min_length=1)]
    """The column or columns that say whose history it is, such as `user_id`."""
    when: Name | None = None
    """Which events are listed: an outcome's name, or a condition on the events such as `is_click` or `rating>=4`.
    Default: every event."""
    length: Annotated[int, Field(ge=1, le=4096)] = 50
    """How many of the latest items are kept. They are written oldest first."""
    time: Name | None = None
    """The events' column with the time at which each item became known. A history needs `time` or `delay` if `when` is
    a condition, or if `of` is not a key column, which is one named in a `by` or in `request`. Default: the time of the
    outcome, or else of the event."""
    delay: Duration | None = None
    """A wait that is added to that time. Use `10m` if your service learns of a click ten minutes late, and `0s` for a
    value that is known at the event's time. Default: the recipe's `delay`."""


class SplitSpec(Section):
    """Give two shares or two dates. A part that is left out gets no rows. Rows with the same time stay in one part."""

    valid: Annotated[float | datetime, BeforeValidator(parse_share_or_time)] = 0.0
    """The share of the rows for validation, which come just before the test rows, or their first day, such as
    `2026-05-25`."""
    test: Annotated[float | datetime, BeforeValidator(parse_share_or_time)] = 0.0
    """The share of the latest rows for testing, or their first day."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        valid, test = self.valid, self.test
        if valid and test and type(valid) is not type(test):
            raise ValueError("mixes a share and a date. Give two shares, or two dates.")
        if isinstance(valid, float) and isinstance(test, float) and valid + test >= 1:
            raise ValueError("leaves no rows to train on. Lower the shares.")
        if isinstance(valid, datetime) and isinstance(test, datetime) and valid >= test:
            raise Mistake("test", "must be a later date than valid.")
        return self
