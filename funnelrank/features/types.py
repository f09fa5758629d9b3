"""One fitted encoder for each type of feature: columns in, row numbers and values out."""

from collections.abc import Mapping
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa

from funnelrank.features.keymaps import MISSING, Direct, Stored, Table
from funnelrank.parquet.columns import (
    BadColumn,
    Logged,
    as_lists,
    as_numbers,
    is_list,
    is_time,
    item_type,
    list_array,
    owners,
)

GAP_BUCKETS = 64
_LARGEST_VALUE = 10.0
_FEW_EDGES, _MANY_NUMBERS = 128, 4096
Encoded = dict[str, np.ndarray | pa.Array]
"""Columns: Arrow for lists, and numpy for single values."""
Tables = Mapping[str, Table]


class FeatureEncoder(Stored):
    name: str
    source: str
    """The feature's key in the job. Several encoders share one where the job says `columns`."""
    served: int | float | str | None = None
    """A bias feature's value when serving."""
    optional: bool = False

    @property
    def columns(self) -> list[str]:
        return [self.name]


def _rows_of(table: Table, name: str, column: pa.Array) -> np.ndarray:
    assert not isinstance(table, Direct)
    return table.rows_of(name, column)


class Keys(FeatureEncoder):
    """An id or a category, or a list of them."""

    kind: Literal["keys"] = "keys"
    table: str
    is_list: bool

    def encode(self, rows: Logged, tables: Tables) -> Encoded:
        column, table = rows[self.name], tables[self.table]
        if not self.is_list:
            if is_list(column.type):
                raise BadColumn(
                    f'column "{self.name}" holds lists, where the training data has single values. '
                    "Write it the same way in all files."
                )
            return {"ids": _rows_of(table, self.name, column)}
        lists = as_lists(self.name, column)
        ids = _rows_of(table, self.name, lists.items)
        kept = ids != MISSING
        lengths = np.bincount(owners(lists.lengths)[kept], minlength=len(rows))
        return {"ids": list_array(lengths, ids[kept])}


class Number(FeatureEncoder):
    """A bin, which has an embedding, and a value that is near linear about the centre and tames outliers."""

    kind: Literal["number"] = "number"
    table: str
    edges: list[float]
    centre: float
    scale: float
    is_time: bool = False

    @cached_property
    def _edges(self) -> np.ndarray:
        return np.array(self.edges)

    def encode(self, rows: Logged, tables: Tables) -> Encoded:
        numbers = _in_one_unit(self.name, rows[self.name], self.is_time)
        missing = np.isnan(numbers)
        bins = _bins(numbers, self._edges)
        with np.errstate(over="ignore"):
            values = np.arcsinh((numbers - self.centre) / self.scale).clip(-_LARGEST_VALUE, _LARGEST_VALUE)
        bins[missing], values[missing] = MISSING, 0.0
        return {"ids": bins, "values": values.astype(np.float32)}


def _bins(numbers: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """How many edges each number has reached. Counting them beats a search, whose branches cannot be predicted."""
    if len(edges) > _FEW_EDGES or len(numbers) < _MANY_NUMBERS:
        return edges.searchsorted(numbers, "right").astype(np.int32)
    reached = np.zeros(len(numbers), np.uint8)
    for edge in edges:
        reached += (numbers >= edge).view(np.uint8)
    return reached.astype(np.int32)


class Vector(FeatureEncoder):
    """A ready-made embedding, scaled to a mean square of one. What is missing is zero."""

    kind: Literal["vector"] = "vector"
    length: int
    scale: float

    def encode(self, rows: Logged, tables: Tables) -> Encoded:
        lists = as_lists(self.name, rows[self.name])
        if (wrong := (lists.lengths != self.length) & (lists.lengths != 0)).any():
            raise BadColumn(
                f'column "{self.name}" holds a vector of length {lists.lengths[wrong][0]}, but feature '
                f'"{self.source}" has length {self.length}. Write vectors of one length, or null.'
            )
        numbers = as_numbers(self.name, lists.items)
        if np.isinf(numbers).any():
            raise BadColumn(f'column "{self.name}" holds a vector with an infinite value. Write null for it.')
        vectors = np.zeros((len(rows), self.length), np.float32)
        vectors[lists.lengths != 0] = np.nan_to_num(numbers / self.scale).reshape(-1, self.length)
        return {"values": pa.FixedSizeListArray.from_arrays(vectors.ravel(), self.length)}


class History(FeatureEncoder):
    """A sequence, logged oldest first. It comes out newest first, cut to `max_length`."""

    kind: Literal["history"] = "history"
    table: str
    max_length: int
    timestamps: str | None
    now: str | None
    is_time: bool = False

    @property
    def columns(self) -> list[str]:
        return [column for column in (self.name, self.timestamps, self.now) if column]

    def encode(self, rows: Logged, tables: Tables) -> Encoded:
        lists = as_lists(self.name, rows[self.name])
        ids, row_of = _rows_of(tables[self.table], self.name, lists.items), owners(lists.lengths)
        items = np.flatnonzero(ids != MISSING)
        if self.timestamps:
            times = self._times(rows, self.timestamps, lists.lengths)
            items = items[_in_time_order(row_of[items], times[items])]
        present = np.bincount(row_of[items], minlength=len(rows))
        lengths = np.minimum(present, self.max_length)
        rows_kept = owners(lengths)
        age = np.arange(len(rows_kept)) - (np.cumsum(lengths) - lengths)[rows_kept]
        newest = (np.cumsum(present) - 1)[rows_kept]
        kept = items[newest - age]
        encoded: Encoded = {"ids": list_array(lengths, ids[kept])}
        if self.timestamps:
            now = _in_one_unit(self.now, rows[self.now], self.is_time)[rows_kept] if self.now else times[items[newest]]
            encoded["gaps"] = list_array(lengths, _gap_buckets(now - times[kept]))
        return encoded

    def _times(self, rows: Logged, column: str, lengths: np.ndarray) -> np.ndarray:
        lists = as_lists(column, rows[column])
        if (wrong := lists.lengths != lengths).any():
            raise BadColumn(
                f'column "{column}" holds {lists.lengths[wrong][0]} timestamps beside a history of '
                f'{lengths[wrong][0]} in "{self.name}". Write one timestamp for each item.'
            )
        return _in_one_unit(column, lists.items, self.is_time)


def _in_one_unit(name: str, column: pa.Array, in_seconds: bool) -> np.ndarray:
    """A time type is read as seconds, while a plain number has a unit that only its writer knows."""
    numbers, kind = as_numbers(name, column), item_type(column.type)
    if not pa.types.is_null(kind) and is_time(kind) != in_seconds:
        expected = "a date or time type" if in_seconds else "plain numbers"
        raise BadColumn(
            f'column "{name}" holds {kind}, where the feature was fitted to {expected}, so their units may '
            f"differ. Cast the column to {expected}."
        )
    return numbers


def _in_time_order(row_of: np.ndarray, times: np.ndarray) -> np.ndarray | slice:
    times = np.nan_to_num(times, nan=-np.inf)  # an item with no time counts as the oldest
    if ((times[1:] >= times[:-1]) | (row_of[1:] != row_of[:-1])).all():
        return slice(None)
    return np.lexsort((times, row_of))


def _gap_buckets(gaps: np.ndarray) -> np.ndarray:
    """A bucket for each doubling, so that any unit of time serves. The last is for an unknown gap."""
    doublings = np.log2(1 + gaps.clip(0)).clip(max=GAP_BUCKETS - 2)
    return np.nan_to_num(doublings, nan=GAP_BUCKETS - 1).astype(np.int32)
