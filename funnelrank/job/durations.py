"""Reads and writes lengths of time, such as `30m`."""

import re
from datetime import timedelta
from typing import Annotated

from pydantic import BeforeValidator, PlainSerializer, WithJsonSchema

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_SPELT_OUT = {"sec": "s", "second": "s", "min": "m", "minute": "m", "hr": "h", "hour": "h", "day": "d", "week": "w"}


def number_and_unit(value: object) -> tuple[float, str]:
    """Splits text such as `30m` into its number and its unit. Anything else gives 0 and no unit."""
    match = re.fullmatch(r"([0-9]{1,7}(?:\.[0-9]+)?) ?([A-Za-z]+)", str(value))
    return (float(match[1]), match[2]) if match else (0, "")


def _parse_duration(value: object) -> timedelta:
    if isinstance(value, timedelta):
        value = format_duration(value)
    number, unit = number_and_unit(value)
    singular = unit.lower().removesuffix("s")
    seconds = _SECONDS.get(_SPELT_OUT.get(singular, unit))
    if not seconds:
        raise ValueError(f"{value!r} is not a length of time. Write a number and s, m, h, d or w, as in 30m.")
    if number * seconds > 36_500 * _SECONDS["d"]:
        raise ValueError(f"{value} is longer than the limit of 100 years.")
    return timedelta(seconds=number * seconds)


def format_duration(duration: timedelta) -> str:
    """Returns a duration as a user writes it, in the largest unit that divides it."""
    seconds = duration.total_seconds()
    unit = next((unit for unit in "dhm" if seconds and not seconds % _SECONDS[unit]), "s")
    return f"{seconds / _SECONDS[unit]:f}".rstrip("0").rstrip(".") + unit


Duration = Annotated[
    timedelta,
    BeforeValidator(_parse_duration),
    PlainSerializer(format_duration, when_used="json"),
    WithJsonSchema({"type": "string", "format": "time-span"}),  # the format `duration` would mean ISO 8601
]
