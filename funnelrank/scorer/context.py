"""Encodes a request's context."""

from collections.abc import Mapping
from functools import lru_cache, partial
from types import NoneType
from typing import Any, NamedTuple

import pyarrow as pa

from funnelrank.features.encoder import Encoder, SharedFeatures
from funnelrank.features.keymaps import Vocabulary
from funnelrank.scorer.records import Record, RecordReader

_REMEMBERED_VALUES = 2**14
_LONGEST_REMEMBERED_TEXT = 100


class _Category(NamedTuple):
    """One value of a category, as a column of one row and as its row of the table."""

    column: pa.Array
    row: int


class ContextEncoder:
    """Encodes contexts, and remembers the latest values of categories.

    To encode one value costs nearly as much as a hundred, and a category has few values, which recur.
    """

    def __init__(self, encoder: Encoder, read_records: RecordReader) -> None:
        self._encoder = encoder
        self._read_records = read_records
        encoding = encoder.encoding
        self._categories = [
            feature.name
            for feature in encoding.looked_up
            if feature.lookup == "single"
            and feature.served is None
            and isinstance(encoding.tables[feature.table], Vocabulary)
        ]
        # Not a method: a cycle of references would keep a replaced bundle's encoding until the next collection.
        self._category = lru_cache(_REMEMBERED_VALUES, typed=True)(partial(_encode_category, encoder, read_records))

    def __call__(self, context: Record, added: Mapping[str, pa.Array]) -> SharedFeatures:
        """Encodes the context, with the columns of one row that a state has `added` to it."""
        categories = {
            name: self._category(name, context[name])
            for name in self._categories
            if name in context and _is_small(context[name])
        }
        columns = self._read_records([context], skipped=categories)
        columns.update(added)
        rows = {}
        for name, category in categories.items():
            columns[name] = category.column
            rows[name] = category.row
        return self._encoder.share(columns, rows)


def _is_small(value: Any) -> bool:
    if type(value) is str:
        return len(value) <= _LONGEST_REMEMBERED_TEXT
    return type(value) in (int, float, bool, NoneType)


def _encode_category(encoder: Encoder, read_records: RecordReader, name: str, value: Any) -> _Category:
    column = read_records([{name: value}])[name]
    ids = encoder.share({name: column}, {}).encoded.ids
    return _Category(column, int(ids[encoder.encoding.singles[name], 0]))
