"""Reads a column's values from JSON, from Python or from Arrow, into the one form in which a store keeps them."""

import math
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from decimal import Decimal
from types import NoneType
from typing import Any, Literal, Self
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
from pyarrow import types

from funnelrank.parquet.columns import MAX_LIST_LENGTH, is_list, item_type
from funnelrank.recipe import time_formats
from funnelrank.recipe.values import MICROSECOND

Rows = dict[str, list[Any]]
"""Columns by their folded names. A time is in microseconds since 1970, a date in days, and what is missing is None."""
Kind = Literal["integer", "number", "boolean", "text", "time", "date"]
_EPOCH = datetime.fromtimestamp(0, UTC)
_ARROW_TYPES = {
    "integer": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
    "text": pa.large_string(),
    "time": pa.timestamp("us"),
    "date": pa.date32(),
}
_EXPECTED = {
    "integer": "a whole number of up to 64 bits, without quotes",
    "number": "a number",
    "boolean": "true or false",
    "text": "text in quotes",
    "time": 'a time, such as "2026-05-01T12:00:00Z"',
    "date": 'a date, such as "2026-05-01"',
}
_PLAIN_TYPES = {"integer": {int, NoneType}, "text": {str, NoneType}, "boolean": {bool, NoneType}}
_FLOAT32 = struct.Struct("f")


class BadValue(Exception):
    """The value at `index` is not of its column's type."""

    def __init__(self, index: int, fault: str) -> None:
        super().__init__(fault)
        self.index = index


def microseconds(moment: datetime) -> int:
    """Returns a time since 1970. One with no zone is in UTC."""
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // MICROSECOND


def format_time(time: int) -> str:
    return f"{np.datetime64(time, 'us').astype('datetime64[s]')}Z"


@dataclass(frozen=True)
class ValueType:
    kind: Kind
    is_list: bool = False
    is_float32: bool = False
    zone: str | None = None
    time_format: str | None = None
    """With `zone`, as the recipe has them for the column's table."""
    split: str | None = None
    """If it is not None, a list may also be one value, or text with this separator, if that is not empty."""

    @classmethod
    def of(cls, data_type: pa.DataType) -> Self | None:
        """Returns the type of an Arrow column, or None if a store cannot keep it."""
        item = item_type(data_type)
        is_whole_decimal = types.is_decimal(item) and not item.scale
        kinds: dict[Kind, bool] = {
            "integer": types.is_integer(item) or is_whole_decimal,
            "number": types.is_floating(item) or types.is_decimal(item),
            "boolean": types.is_boolean(item),
            "text": types.is_string(item) or types.is_large_string(item) or types.is_string_view(item),
            "time": types.is_timestamp(item),
            "date": types.is_date(item),
        }
        kind = next((kind for kind, is_its_kind in kinds.items() if is_its_kind), None)
        return cls(kind, is_list(data_type), types.is_float32(item)) if kind else None

    @property
    def item(self) -> Self:
        """The type of a list's items."""
        return replace(self, is_list=False, split=None)

    def parse(self, values: list[Any]) -> list[Any]:
        """Returns the values in their stored form. Raises `BadValue` for the first that is of another type."""
        if not self.is_list and self._are_plain(values):
            return values
        parse_one = self._parse_list if self.is_list else self._parse_item
        parsed: list[Any] = []
        try:
            for value in values:
                parsed.append(parse_one(value))
        except (ValueError, TypeError, ArithmeticError):
            expected = _EXPECTED[self.kind]
            if self.is_list:
                expected = f"a list of at most {MAX_LIST_LENGTH:,} items, each {expected}"
            raise BadValue(len(parsed), f"holds {values[len(parsed)]!r:.60}. Give {expected}.") from None
        return parsed

    def from_arrow(self, column: pa.Array | pa.ChunkedArray) -> list[Any]:
        if self.kind == "time" and not self.is_list:
            return list(column.cast(pa.timestamp("us"), safe=False).cast(pa.int64()).to_pylist())
        return self.parse(column.to_pylist())

    def to_arrow(self, values: Sequence[Any]) -> pa.Array:
        single = _ARROW_TYPES[self.kind]
        try:
            return pa.array(values, pa.large_list(single) if self.is_list else single)
        except (OverflowError, pa.ArrowInvalid):  # an unsigned id is read as the signed one with the same bits
            return self.to_arrow([_signed(value) for value in values])

    def _are_plain(self, values: list[Any]) -> bool:
        """Returns whether the values are in their stored form already, which is the fast path."""
        if not set(map(type, values)) <= _PLAIN_TYPES.get(self.kind, {NoneType}):
            return False
        numbers = list(filter(None, values)) if self.kind == "integer" else None
        return not numbers or (min(numbers) >= -(2**63) and max(numbers) < 2**64)

    def _parse_list(self, value: Any) -> list[Any] | None:
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return None
        if isinstance(value, np.ndarray):
            value = value.tolist()
        elif isinstance(value, str) and self.split:
            value = self._split_text(value, self.split)
        elif self.split is not None and not isinstance(value, list | tuple):
            value = [value]
        if not isinstance(value, list | tuple) or len(value) > MAX_LIST_LENGTH:
            raise ValueError
        items = list(value)
        return items if self._are_plain(items) else [self._parse_item(item) for item in items]

    def _split_text(self, text: str, separator: str) -> list[Any]:
        """Returns the items of delimited text, as `unrolling.list_sql` does."""
        inner = text.strip("[] ")
        parts = [part for part in inner.split(separator) if part or separator != " "] if inner else []
        items = [part.strip(" \"'") or None for part in parts]
        if self.kind == "text":
            return items
        return [item and Decimal(item) for item in items]

    def _parse_item(self, value: Any) -> Any:
        if isinstance(value, np.datetime64):
            value = value.astype("datetime64[us]")
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or value != value:
            return None
        if self.kind == "text" and isinstance(value, str):
            return value
        if self.kind == "time":
            return self._parse_time(value)
        if self.kind == "date":
            day = date.fromisoformat(value) if isinstance(value, str) else value
            return (day - _EPOCH.date()).days
        if self.kind == "text" or not isinstance(value, int | float | Decimal):
            raise ValueError
        if self.kind == "number":
            number = float(value) + 0.0  # which has no negative zero
            return _FLOAT32.unpack(_FLOAT32.pack(number))[0] if self.is_float32 else number
        if self.kind == "boolean" and value in (0, 1):
            return bool(value)
        has_lost_digits = isinstance(value, float) and abs(value) >= 2**53
        if self.kind == "boolean" or has_lost_digits or not -(2**63) <= value < 2**64 or value != int(value):
            raise ValueError
        return int(value)

    def _parse_time(self, value: Any) -> int:
        if type(value) in (int, float):
            return self._parse_count(value)
        moment = value if isinstance(value, datetime) else datetime.fromisoformat(str(value))
        if self.zone and not moment.tzinfo:
            # As in DuckDB, the hour that the clocks repeat is the later one, and the one that they skip moves on.
            zone = ZoneInfo(self.zone)
            return max(microseconds(moment.replace(tzinfo=zone, fold=fold)) for fold in (0, 1))
        return microseconds(moment)

    def _parse_count(self, count: int | float) -> int:
        """Reads a Unix time in the table's unit, or else in the one that makes it plausible, as `prepare` does."""
        first_year, last_year = map(int, time_formats.PLAUSIBLE_YEARS.split(" AND "))
        is_stated = self.time_format in time_formats.UNITS
        if not is_stated and any(re.fullmatch(shape, str(count)) for shape in time_formats.DIGITS):
            raise ValueError
        for name, unit in time_formats.UNITS.items():
            time = round(Decimal(str(count)) * Decimal(str(unit.steps))) * unit.microseconds
            years = 1970 + time / (365.25 * 86_400e6)
            is_its_unit = name == self.time_format if is_stated else first_year <= years <= last_year
            if is_its_unit and not unit.at_1970 and abs(time) < 2**62:
                return time
        raise ValueError


def _signed(value: Any) -> Any:
    if isinstance(value, list):
        return [_signed(item) for item in value]
    return value - 2**64 if value is not None and value >= 2**63 else value
