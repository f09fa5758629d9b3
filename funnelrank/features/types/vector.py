"""`vector`: a ready-made embedding, scaled to a mean square of one. What is missing is zero."""

from collections.abc import Mapping
from typing import Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from funnelrank.errors import UserError
from funnelrank.features.keymaps import Table, by_frequency
from funnelrank.features.types.base import Encoded, Evidence, FeatureColumn, FeatureType, require_same
from funnelrank.parquet.columns import BadColumn, KeyKind, as_lists, as_numbers, list_array


class Vector(FeatureType):
    job_types = ("vector",)
    learnt = ("scale",)

    kind: Literal["vector"] = "vector"
    length: int
    scale: float

    @property
    def width(self) -> int:
        return self.length

    @classmethod
    def sample(cls, name: str, column: pa.Array, keys: KeyKind) -> pa.Array:
        lists = as_lists(name, column)
        return list_array(lists.lengths, as_numbers(name, lists.items))

    @classmethod
    def fit(cls, column: FeatureColumn, evidence: Evidence) -> Self:
        vectors = evidence.values[column.name]
        lengths = by_frequency(pc.list_value_length(vectors)).to_pylist()
        if not (length := column.feature.length or next(filter(None, lengths), None)):
            raise UserError(f"features.{column.source}: the sampled rows hold no vector. State its `length`.")
        numbers = pc.list_flatten(vectors).to_numpy()
        numbers = numbers[np.isfinite(numbers)]
        return cls(**column.names, length=length, scale=float(np.sqrt(np.mean(numbers**2))) if numbers.any() else 1.0)

    def encode(self, rows: pa.RecordBatch, tables: Mapping[str, Table], others: Mapping[str, Encoded]) -> Encoded:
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
        return Encoded(None, vectors.T)

    def grown_from(self, old: Self) -> Self:
        require_same(f'feature "{self.name}"', "length", old.length, self.length)
        return super().grown_from(old)
