"""Reads the posted rows of one of a recipe's raw tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import pyarrow as pa

from funnelrank.errors import UserError, did_you_mean
from funnelrank.recipe.database import folded
from funnelrank.recipe.matching import Condition
from funnelrank.recipe.state.value_types import BadValue, Rows, ValueType

ROW_ID = "_id"
"""A key that tells equal rows apart."""
LONGEST_ID = 1000  # characters


def spellings_of(records: Sequence[Mapping[Any, Any]]) -> dict[str, list[str]]:
    """Returns how the records spell each of their keys, by its folded name."""
    spellings: dict[str, list[str]] = {}
    for key in set().union(*records):
        spellings.setdefault(folded(str(key)), []).append(key)
    return spellings


def values_of(records: Sequence[Mapping[Any, Any]], spellings: list[str], absent: Any) -> list[Any]:
    """Returns each record's value under any of a key's spellings, or `absent`."""
    first, *others = sorted(spellings, key=str)
    values = [record.get(first, absent) for record in records]
    for key in others:
        values = [record.get(key, value) for record, value in zip(records, values, strict=True)]
    return values


def kept(rows: Rows, is_kept: Sequence[object]) -> Rows:
    return rows if all(is_kept) else {name: list(compress(values, is_kept)) for name, values in rows.items()}


@dataclass(frozen=True)
class RawTable:
    """Its columns go by their folded names."""

    types: dict[str, ValueType]
    required: list[str]
    """The columns that features read. A row must have each of them, so that a misspelt key is an error."""
    time: str
    """Empty for a join that has no `as_of`."""
    ids: list[str]
    never_null: list[str]
    when: Condition | None

    def parse(self, records: Any, subject: str, is_replayed: bool) -> tuple[Rows, list[int]]:
        """Returns the rows that meet the table's `when`, and their indices. An error names its row after `subject`.

        In rows that are replayed, a column that no feature reads may have a type that the table has since left.
        """
        if not isinstance(records, list):
            raise UserError(f"{subject}: must be a list of rows, each an object of columns.")
        for index, record in enumerate(records):
            if not isinstance(record, dict):
                raise UserError(f"{subject}[{index}]: is not an object. Give an object of columns for each row.")
        indices = list(range(len(records)))
        if self.when:
            tested = self._parse_columns(records, indices, subject, [self.when.column], False)[self.when.column]
            indices = list(compress(indices, self.when.test(tested, self.types[self.when.column])))
        return self._parse_columns([records[index] for index in indices], indices, subject, None, is_replayed), indices

    def from_arrow(self, rows: pa.RecordBatch | pa.Table) -> Rows:
        """Returns the required columns of rows that a state has kept."""
        columns = {folded(name): rows[name] for name in rows.schema.names}
        return {name: self.types[name].from_arrow(columns[name]) for name in self.required if name != ROW_ID}

    def _parse_columns(
        self, records: list[Any], indices: list[int], subject: str, names: list[str] | None, is_replayed: bool
    ) -> Rows:
        """Returns the named columns, or else the required ones and any others of the table that the records have."""
        spellings = spellings_of(records)
        absent = object()
        rows = {}
        for name in names or dict.fromkeys([*self.required, *(name for name in self.types if name in spellings)]):
            is_required = bool(names) or name in self.required
            values = values_of(records, spellings.get(name, [name]), absent if is_required else None)
            try:
                if is_required and absent in values:
                    index = values.index(absent)
                    unknown = [str(key) for key in records[index] if folded(str(key)) not in self.types]
                    raise BadValue(index, f"is absent. {self._cure_for_absence(name, unknown[:100])}")
                rows[name] = self.types[name].parse(values)
                self._check(name, rows[name])
            except BadValue as error:
                if is_replayed and not is_required:
                    rows[name] = values
                    continue
                raise UserError(f'{subject}[{indices[error.index]}]: column "{name}" {error}') from None
        return rows

    def _cure_for_absence(self, name: str, unknown_keys: list[str]) -> str:
        if name == ROW_ID:
            return "The recipe has `repeats: keep`, so each row needs text of its own there, to tell it from a retry."
        hint = did_you_mean(name, unknown_keys).replace("Did you mean", "Is it misspelt as")
        return f"{hint} Add it." if hint.endswith("?") else "Add it, with null for a missing value."

    def _check(self, name: str, values: list[Any]) -> None:
        if name in self.never_null and None in values:
            raise BadValue(values.index(None), "is null. Give its value.")
        if name in self.ids and self.types[name].kind == "text":
            for index, value in enumerate(values):
                items = value if isinstance(value, list) else [value]
                if any(item and len(item) > LONGEST_ID for item in items):
                    raise BadValue(index, f"holds an id of over {LONGEST_ID:,} characters. Shorten it.")
