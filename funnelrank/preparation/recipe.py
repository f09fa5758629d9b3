"""The recipe: which tables there are, and how they make one log."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from funnelrank.job.section import Mistake, Name, OneOrMore, Section, short_for
from funnelrank.job.sources import PathText, Source

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_SPELT_OUT = {"sec": "s", "second": "s", "min": "m", "minute": "m", "hr": "h", "hour": "h", "day": "d", "week": "w"}
_BYTES = {"mb": 10**6, "mib": 2**20, "gb": 10**9, "gib": 2**30, "tb": 10**12, "tib": 2**40}
_LEAST_MEMORY = 10**9


def _amount(value: object) -> tuple[float, str]:
    found = re.fullmatch(r"([0-9]{1,7}(?:\.[0-9]+)?) ?([A-Za-z]+)", str(value))
    return (float(found[1]), found[2]) if found else (0, "")


def _duration(value: object) -> timedelta:
    number, unit = _amount(value)
    if not (seconds := _SECONDS.get(_SPELT_OUT.get(unit.lower().removesuffix("s"), unit))):
        raise ValueError(f"{value!r} is not a length of time. Write a number and s, m, h, d or w, as in 30m.")
    if number * seconds > 36_500 * _SECONDS["d"]:
        raise ValueError(f"{value} is longer than the limit of 100 years.")
    return timedelta(seconds=number * seconds)


def _size(value: object) -> int:
    number, unit = _amount(value)
    if (size := int(number * _BYTES.get(unit.lower(), 0))) < _LEAST_MEMORY:
        raise ValueError(f"must be 1GB or more, with its unit, as in 2GB; not {value!r}.")
    return size


def _moment(value: object) -> datetime:
    try:
        moment = datetime.fromisoformat(str(value))
    except ValueError:
        raise ValueError(f"{value!r} is not a date. Write it as 2026-05-01, or 2026-05-01T12:00:00.") from None
    return moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment


def _share_or_moment(value: object) -> float | datetime:
    if isinstance(value, int | float) and 0 <= value < 1:
        return float(value)
    try:
        return _moment(value)
    except ValueError:
        raise ValueError(f"must be a share such as 0.1, or a first day such as 2026-05-01; not {value!r}.") from None


def _same_on_both_sides(value: object) -> object:
    if isinstance(value, dict):
        return value
    return {str(name): name for name in (value if isinstance(value, list) else [value])}


Duration = Annotated[timedelta, BeforeValidator(_duration)]
Names = Annotated[list[Name], OneOrMore]
Pairs = Annotated[dict[Name, Name], Field(min_length=1), BeforeValidator(_same_on_both_sides)]
"""Each column of the events, and the other table's column that it must equal."""


class Files(Source):
    when: Name | None = None
    text: Names = Field(default_factory=list)
    decimal: Literal[".", ","] | None = None
    time_format: Name | None = None


TableFiles = Annotated[Files, short_for("path")]


class Join(Section):
    table: TableFiles
    by: Pairs
    as_of: Name | None = None
    columns: Names | None = None


class Outcome(Section):
    table: TableFiles
    by: Pairs
    time: Name
    within: Duration
    sum: Name | None = None


class History(Section):
    of: Name
    by: Annotated[Names, Field(min_length=1)]
    when: Name | None = None
    length: Annotated[int, Field(ge=1, le=4096)] = 50
    time: Name | None = None
    delay: Duration | None = None


class Split(Section):
    """Each is a share of the rows, or its first moment. One that is left out gets no rows."""

    valid: Annotated[float | datetime, BeforeValidator(_share_or_moment)] = 0.0
    test: Annotated[float | datetime, BeforeValidator(_share_or_moment)] = 0.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        valid, test = self.valid, self.test
        if valid and test and type(valid) is not type(test):
            raise ValueError("mixes a share and a date. Give two shares, or two dates.")
        if isinstance(valid, float) and isinstance(test, float) and valid + test >= 1:
            raise ValueError("leaves no rows to train on. Lower the shares.")
        if isinstance(valid, datetime) and isinstance(test, datetime) and valid >= test:
            raise Mistake("test", "must begin after valid does.")
        return self


class Recipe(Section):
    events: TableFiles
    time: Name | None = None
    request: Names | None = None
    join: Annotated[list[Join], OneOrMore] = Field(default_factory=list)
    outcomes: dict[Name, Outcome] = Field(default_factory=dict)
    until: Annotated[datetime, BeforeValidator(_moment)] | None = None
    histories: dict[Name, History] = Field(default_factory=dict)
    split: Split = Split(valid=0.1, test=0.1)
    out: PathText
    memory: Annotated[int, BeforeValidator(_size)] | None = None

    @property
    def tables(self) -> dict[str, Files]:
        """Every table that the recipe reads, by its key in the recipe."""
        joined = {f"join.{at}.table": each.table for at, each in enumerate(self.join)}
        return {
            "events": self.events,
            **joined,
            **{f"outcomes.{name}.table": each.table for name, each in self.outcomes.items()},
        }

    @property
    def id_columns(self) -> list[str]:
        """The log's columns that rows are matched or grouped by, and those that histories list."""
        return [*self._key_columns, *(each.of for each in self.histories.values())]

    @property
    def _key_columns(self) -> list[str]:
        keyed: list[Join | Outcome | History] = [*self.join, *self.outcomes.values(), *self.histories.values()]
        return [*(name for each in keyed for name in each.by), *(self.request or [])]

    @model_validator(mode="after")
    def _check(self) -> Self:
        timed = {
            "outcomes": self.outcomes,
            "histories": self.histories,
            "a join with as_of": any(each.as_of for each in self.join),
            "a split by dates": any(isinstance(each, datetime) for each in (self.split.valid, self.split.test)),
        }
        if not self.time and (needs := [key for key, is_used in timed.items() if is_used]):
            raise Mistake("time", f"is needed by {needs[0]}. Name the column with each event's time.")
        if self.until and not self.outcomes:
            raise Mistake("until", "would be ignored: there are no outcomes. Remove it.")
        for name, history in self.histories.items():
            self._check_history(f"histories.{name}", history)
        return self

    def _check_history(self, key: str, history: History) -> None:
        outcomes = {name.lower(): name for name in self.outcomes}
        labels = outcomes | {f"{name}_{each.sum}".lower(): name for name, each in self.outcomes.items() if each.sum}
        read = [history.of, *history.by]
        if outcome := outcomes.get((history.when or "").lower()):
            history.when = outcome
            if history.time:
                raise Mistake(f"{key}.time", "would be ignored, because the outcome's time is used. Remove it.")
        elif history.when:
            read.append(re.split("[<>=!]", history.when)[0])
        for column in read:
            if outcome := labels.get(column.strip().lower()):
                raise Mistake(
                    key,
                    f'reads the label "{column.strip()}", which is not known until its window closes. To list the '
                    f"events that had this outcome, set `when: {outcome}`.",
                )
        # Only a key is certain to be known when the event happens. Any other column may be a label.
        unsure = [] if history.of.lower() in map(str.lower, self._key_columns) else [history.of]
        unsure += [history.when] if history.when and history.when not in self.outcomes else []
        if unsure and not history.time and history.delay is None:
            by_time = "" if history.when in self.outcomes else ", or the column with its time, as in `time: clicked_at`"
            raise Mistake(
                key,
                f'must say when "{unsure[-1]}" becomes known, or a value that arrives after its event, such as a '
                "click, would leak into the next rows. Set `delay: 0s` if it is known at the event's time, as an item "
                f"id or a rating is. Otherwise set the longest wait, as in `delay: 30m`{by_time}.",
            )
