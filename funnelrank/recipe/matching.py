"""Builds the conditions that filter rows, and that match the rows of two tables: as SQL, and for posted rows."""

import operator
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from funnelrank.errors import UserError
from funnelrank.recipe.database import Database, SqlColumn, SqlTable, folded
from funnelrank.recipe.state.value_types import ValueType

_COMPARISON = re.compile(r"(.+?)\s*(>=|<=|!=|==|=|>|<)\s*(.+)", re.DOTALL)
_BOOLEANS = {"true": 1, "false": 0}
_OPERATORS = {">=": operator.ge, "<=": operator.le, "!=": operator.ne, ">": operator.gt, "<": operator.lt}
_QUOTED = r"""^(['"])(.*)\1$"""


def tested_column(table: SqlTable, text: str) -> str:
    """Returns the name of the column that a condition tests."""
    parts = None if table.find(text) else _COMPARISON.fullmatch(text)
    return parts[1] if parts else text


def condition_sql(table: SqlTable, text: str, recipe_key: str) -> tuple[str, object]:
    """Turns `COLUMN` or `COLUMN>=VALUE` into a SQL expression, and the value of its parameter `$compared`."""
    parts = None if table.find(text) else _COMPARISON.fullmatch(text)
    name, sign, value = parts.groups() if parts else (text, ">", "0")
    column = table.column(name, recipe_key)
    if not column.is_number and column.type != "BOOLEAN":
        if sign not in ("=", "==", "!="):
            raise UserError(
                f'{recipe_key}: column "{name}" is not numeric, so it must be compared with a value, as in '
                f"{name}=VALUE."
            )
        unquoted = re.sub(_QUOTED, r"\2", value)
        return f"{column.sql}::VARCHAR {sign} $compared", unquoted
    try:
        number = _BOOLEANS[value.lower()] if value.lower() in _BOOLEANS else float(value)
    except ValueError:
        raise UserError(f'{recipe_key}: column "{name}" holds numbers, and "{value}" is not one.') from None
    # A FLOAT's 0.1 is not a DOUBLE's, and DuckDB takes NaN to be above every number.
    kind = "FLOAT" if column.type == "FLOAT" else "DOUBLE"
    if "INT" in column.type and re.fullmatch(r"-?[0-9]{1,30}", value):
        return f"{column.sql} {sign} $compared::HUGEINT", value
    return f"nullif({column.sql}::{kind}, 'NaN') {sign} $compared::{kind}", number


@dataclass(frozen=True)
class Condition:
    """Tests posted values as `condition_sql` tests a table's."""

    column: str
    sign: str
    compared: str

    @classmethod
    def parse(cls, text: str, columns: Collection[str]) -> Self:
        """Returns the condition on one of the `columns`, whose names are folded."""
        parts = None if folded(text) in columns else _COMPARISON.fullmatch(text)
        name, sign, compared = parts.groups() if parts else (text, ">", "0")
        return cls(folded(name), sign, compared)

    @property
    def number(self) -> int | float | None:
        """The compared value, if it is a number."""
        for number_type in (int, float):
            with suppress(ValueError):
                return number_type(self.compared)
        return _BOOLEANS.get(self.compared.lower())

    def test(self, values: list[Any], value_type: ValueType) -> list[bool | None]:
        """Returns whether each value meets the condition. A null gives None."""
        compared: Any = re.sub(_QUOTED, r"\2", self.compared) if value_type.kind == "text" else self.number
        if value_type.kind == "number":
            (compared,) = value_type.parse([compared])
        meets = _OPERATORS.get(self.sign, operator.eq)
        return [None if value is None else meets(value, compared) for value in values]


def key_pairs(
    db: Database, log: SqlTable, table: SqlTable, by: Mapping[str, str], recipe_key: str
) -> list[tuple[str, str]]:
    """Returns a SQL expression on the log's side and one on the table's, for each pair of columns in `by`.

    The two are equal where the ids are: 7, 7.0 and "7".
    """
    pairs = []
    for log_name, table_name in by.items():
        left = log.column(log_name, recipe_key)
        right = table.column(table_name, recipe_key)
        if left.type == right.type or ("INT" in left.type and "INT" in right.type):
            pairs.append((left.sql, right.sql))
            continue
        _refuse_lost_zeros(db, log, left, table, right)
        _refuse_lost_zeros(db, table, right, log, left)
        pairs.append((as_text(left), as_text(right)))
    return pairs


def as_text(column: SqlColumn) -> str:
    """Returns SQL for an id as text that does not depend on the column's type."""
    text = f"{column.sql}::VARCHAR"
    if column.type == "DATE":
        return f"{column.sql}::TIMESTAMP::VARCHAR"
    return rf"regexp_replace({text}, '\.0+$', '')" if column.is_number and "INT" not in column.type else text


def ids_as_text(values: list[Any]) -> list[str | None]:
    """Returns what `as_text` gives for posted numbers or text."""
    whole = (int(value) if isinstance(value, float) and value.is_integer() else value for value in values)
    return [None if value is None else str(value) for value in whole]


def _refuse_lost_zeros(
    db: Database, text_table: SqlTable, texts: SqlColumn, number_table: SqlTable, numbers: SqlColumn
) -> None:
    """Raises UserError if an id such as "007" among the `texts` is 7 among the `numbers`."""
    if texts.type != "VARCHAR" or not numbers.is_number:
        return
    padded = db.first(
        f"SELECT {texts.sql} FROM {text_table.sql} WHERE regexp_full_match({texts.sql}, '0[0-9]+') "
        f"AND TRY_CAST({texts.sql} AS BIGINT) IN (SELECT {numbers.sql} FROM {number_table.sql})"
    )
    if padded:
        (text,) = padded
        raise UserError(
            f'{number_table.origin}: column "{numbers.name}" holds {int(text)} where {text_table.origin} holds '
            f'"{text}". The leading zeros were lost, as happens in a spreadsheet. Export the column as text.'
        )


def equal_keys_sql(pairs: list[tuple[str, str]]) -> str:
    return " AND ".join(f"{left} = {right}" for left, right in pairs)


def require_overlap(
    db: Database, log: SqlTable, table: SqlTable, pairs: list[tuple[str, str]], recipe_key: str
) -> None:
    """Raises UserError, with an example from each side, if no row of the table has an event's key."""
    if db.first(f"SELECT 1 FROM {log.sql} SEMI JOIN {table.sql} ON {equal_keys_sql(pairs)}"):
        return
    event_key = _example_key(db, log, [left for left, _ in pairs])
    table_key = _example_key(db, table, [right for _, right in pairs])
    raise UserError(
        f"{recipe_key}.by: no row of {table.origin} matches an event. For example, an event has "
        f'"{event_key:.60}" and a row of that table has "{table_key:.60}". Set `by` to columns that hold the same ids.'
    )


def _example_key(db: Database, table: SqlTable, expressions: list[str]) -> str:
    return db.value(f"SELECT concat_ws(', ', {', '.join(expressions)}) FROM {table.sql}")
