"""`id` and `category`, or lists of them. They differ only in their table: hashed, or with a vocabulary."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa

from funnelrank.errors import UserError
from funnelrank.features.batch import Bags
from funnelrank.features.keymaps import MISSING, Direct, Table, Vocabulary, by_frequency, plain_keys
from funnelrank.features.types.base import Encoded, Evidence, FeatureColumn, LookedUp
from funnelrank.parquet.columns import BadColumn, as_lists, is_list, owners


class Keys(LookedUp):
    job_types = ("id", "category")
    is_keyed = True

    kind: Literal["keys"] = "keys"
    is_list: bool

    @property
    def lookup(self) -> Literal["single", "mean"]:
        return "mean" if self.is_list else "single"

    @classmethod
    def fit(cls, column: FeatureColumn, evidence: Evidence) -> Self:
        holds_lists, is_bias = any(map(is_list, evidence.manifest.types(column.name).values())), column.feature.role
        if is_bias and holds_lists:
            raise UserError(f"features.{column.source}: a bias feature is served at one value, so it cannot be a list.")
        served = _served(column, evidence.values[column.name], evidence.tables[column.table]) if is_bias else None
        return cls(**column.names, table=column.table, is_list=holds_lists, served=served)

    def encode(self, rows: pa.RecordBatch, tables: Mapping[str, Table], others: Mapping[str, Encoded]) -> Encoded:
        column, table = rows[self.name], tables[self.table]
        if not self.is_list:
            if is_list(column.type):
                raise BadColumn(
                    f'column "{self.name}" holds lists, where the training data has single values. '
                    "Write it the same way in all files."
                )
            return Encoded(table.rows_of(self.name, column))
        lists = as_lists(self.name, column)
        ids = table.rows_of(self.name, lists.items)
        kept = ids != MISSING
        return Encoded(Bags(ids[kept], np.bincount(owners(lists.lengths)[kept], minlength=len(rows))))


def _served(column: FeatureColumn, keys: pa.ChunkedArray, table: Table) -> Any:
    """What the job says, or else the commonest value."""
    assert not isinstance(table, Direct)
    served, seen = column.feature.serve_as, by_frequency(keys)
    if served is None:
        if not len(seen):
            raise UserError(f"features.{column.source}: the sampled rows hold no value. Remove this bias feature.")
        return plain_keys(column.source, column.name, seen[:1])[0]
    fits = isinstance(served, str if table.keys == "text" else int)
    if not fits or (isinstance(table, Vocabulary) and served not in table.values):
        held = plain_keys(column.source, column.name, seen[:10])
        raise UserError(f"features.{column.source}.serve_as: {served!r} is not in the training data. It holds {held}.")
    return int(served) if isinstance(served, bool) else served
