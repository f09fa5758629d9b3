"""Defines the types of a recipe's values, such as times, and how they are written."""

from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from funnelrank.job.durations import number_and_unit
from funnelrank.job.section import Name, OneOrMore, Shorthand

MICROSECOND = timedelta(microseconds=1)
_BYTES = {"mb": 10**6, "mib": 2**20, "gb": 10**9, "gib": 2**30, "tb": 10**12, "tib": 2**40}
_LEAST_MEMORY = 10**9


def parse_memory(value: object) -> int:
    number, unit = number_and_unit(value)
    size = int(number * _BYTES.get(unit.lower(), 0))
    if size < _LEAST_MEMORY:
        raise ValueError(f"must be 1GB or more and have a unit, as in 2GB, but is {value!r}.")
    return size


def parse_time(value: object) -> datetime:
    """Parses an ISO date or time, and returns it in UTC with no zone."""
    try:
        moment = datetime.fromisoformat(str(value))
    except ValueError:
        raise ValueError(f"{value!r} is not a date. Write it as 2026-05-01, or 2026-05-01T12:00:00.") from None
    return moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment


def parse_share_or_time(value: object) -> float | datetime:
    if isinstance(value, int | float) and 0 <= value < 1:
        return float(value)
    try:
        return parse_time(value)
    except ValueError:
        raise ValueError(f"must be a share such as 0.1, or a first day such as 2026-05-01, but is {value!r}.") from None


def _refuse_true(value: object) -> object:
    if value is True:
        raise ValueError("must be a column's name, or false.")
    return value


def _false_as_empty(value: object) -> object:
    return [] if value is False else value


def _same_on_both_sides(value: object) -> object:
    """Expands a column's name, or a list of them, to a mapping from each name to itself."""
    if isinstance(value, dict):
        return value
    names = value if isinstance(value, list) else [value]
    return {str(name): name for name in names}


Names = Annotated[list[Name], OneOrMore]
NameOrFalse = Annotated[Name | Literal[False], BeforeValidator(_refuse_true, json_schema_input_type=str | bool)]
FalseForNone = Shorthand(_false_as_empty, {"const": False})
Pairs = Annotated[
    dict[Name, Name],
    Field(min_length=1),
    BeforeValidator(_same_on_both_sides, json_schema_input_type=str | list[str] | dict[str, str]),
]
"""Each column of the events, and the other table's column that it must equal."""
