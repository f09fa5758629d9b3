"""How each kind of table turns values into its row numbers. `MISSING` looks nothing up."""

from collections.abc import Sequence
from functools import cached_property
from itertools import repeat
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, ConfigDict, Field

from funnelrank.errors import UserError
from funnelrank.features.hashing import hash_integers, hash_to_rows, salt_of
from funnelrank.parquet.columns import KeyKind, as_keys, is_null

MISSING = -1
UNKNOWN = 0
_FEW_KEYS = 512


class Stored(BaseModel):
    """A part of `encoding.json`."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class _Table(Stored):
    name: str
    rows: int
    dim: int

    def rows_of(self, name: str, column: pa.Array) -> np.ndarray:
        raise NotImplementedError


class _KeyedTable(_Table):
    keys: KeyKind

    def rows_of(self, name: str, column: pa.Array) -> np.ndarray:
        if self.keys == "text" and pa.types.is_dictionary(column.type) and len(column.dictionary) < len(column):
            rows = np.append(self.rows_of(name, column.dictionary), np.int32(MISSING))
            return rows.take(column.indices.cast(pa.int32()).fill_null(-1).to_numpy())
        # FBGEMM folds an id that is out of range on to a real row, so the range is guaranteed here.
        keys = as_keys(name, column, self.keys)
        rows = self._find(keys)
        if keys.null_count:
            rows[is_null(keys)] = MISSING
        return rows

    def _find(self, keys: pa.Array) -> np.ndarray:
        raise NotImplementedError


class Hashed(_KeyedTable):
    kind: Literal["hashed"] = "hashed"
    sketch: str = Field(default="", repr=False)
    """A sample of the ids that this run and the earlier ones met. See `fitting.id_sketch`."""

    def _find(self, keys: pa.Array) -> np.ndarray:
        return hash_to_rows(keys, self.name, self.rows)


class Vocabulary(_KeyedTable):
    """Row 0 is for unknown values. The rows after the last value are reserved for growth."""

    kind: Literal["vocabulary"] = "vocabulary"
    values: list[int] | list[str]

    @cached_property
    def _known(self) -> pa.Array:
        return pa.array(self.values, pa.int64() if self.keys == "integers" else pa.large_binary())

    @cached_property
    def _row_of(self) -> dict[int | bytes, int]:
        return {key: row for row, key in enumerate(self._known.to_pylist(), UNKNOWN + 1)}

    def _find(self, keys: pa.Array) -> np.ndarray:
        if len(keys) > max(_FEW_KEYS, len(self.values) // 4):
            return np.asarray(pc.index_in(keys, self._known).fill_null(UNKNOWN - 1).to_numpy() + 1)
        # Arrow hashes the whole vocabulary anew on each call, which would cost a request more than its own keys do.
        return np.fromiter(map(self._row_of.get, keys.to_pylist(), repeat(UNKNOWN)), np.int32, len(keys))


class Direct(_Table):
    """A table whose one feature works out the row itself: a number's bin, or a tree's leaf."""

    kind: Literal["direct"] = "direct"


Table = Annotated[Hashed | Vocabulary | Direct, Field(discriminator="kind")]


class StackedTables:
    """Vocabularies with one kind of key, or hashed tables of integers."""

    def __init__(self, tables: Sequence[Any]) -> None:
        self._keys = tables[0].keys
        self._vocabularies = np.array([each._row_of for each in tables if isinstance(each, Vocabulary)], object)
        self._salts = np.array([salt_of(each.name) for each in tables], np.uint64)
        self._rows = np.array([[each.rows] for each in tables], np.uint64)

    def rows_of(self, columns: pa.Array) -> np.ndarray:
        """[tables, rows], for a column for each table, end to end."""
        keys, count = as_keys("", columns, self._keys), len(self._rows)
        if len(self._vocabularies):
            found = map(dict.get, self._vocabularies.repeat(len(keys) // count), keys.to_pylist(), repeat(UNKNOWN))
            rows = np.fromiter(found, np.int32, len(keys))
        else:
            rows = (hash_integers(keys, self._salts) % self._rows).astype(np.int32).ravel()
        if keys.null_count:
            rows[is_null(keys)] = MISSING
        return rows.reshape(count, -1)


def by_frequency(keys: pa.ChunkedArray) -> pa.Array:
    """The distinct keys, commonest first. Ties go by value, so the order of rows does not matter."""
    counts = pa.Table.from_struct_array(pc.value_counts(keys.drop_null()))
    return counts.sort_by([("counts", "descending"), ("values", "ascending")])["values"].combine_chunks()


def plain_keys(feature: str, column: str, keys: pa.Array) -> Any:
    """As `encoding.json` holds them."""
    try:
        return (keys if pa.types.is_integer(keys.type) else keys.cast(pa.large_string())).to_pylist()
    except pa.ArrowInvalid as error:
        raise UserError(
            f'features.{feature}: "{column}" holds bytes that are not UTF-8 text, so it cannot be a category. Use '
            "type: id."
        ) from error
