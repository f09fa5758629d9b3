"""Encodes features into the matrices of a batch.

With few rows, the time goes on calls and not on values. So like features are then stacked: their columns are joined end
to end, and encoded as one.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from funnelrank.features.batch import Bags, Columns
from funnelrank.features.keymaps import Table
from funnelrank.features.types.base import Encoded, FeatureType, Stack, value_columns
from funnelrank.parquet.columns import BadColumn

_FEW_ROWS = 256
_MOST_PLANS = 256


class Matrices(NamedTuple):
    ids: np.ndarray  # [singles, rows]
    values: np.ndarray  # [width, rows]
    lists: dict[str, Bags]


class _Step(NamedTuple):
    names: list[str]
    stack: Stack | None
    ids: Any = None
    """The features' places in the matrix of ids; and next, in that of values."""
    values: Any = None


class FeatureWriter:
    def __init__(
        self, features: Sequence[FeatureType], tables: Mapping[str, Table], singles: Mapping[str, int]
    ) -> None:
        self._features = {each.name: each for each in features}
        self._tables, self._singles, self._spans = tables, singles, value_columns(features)
        self._likeness = {each.name: key for each in features if (key := each.likeness(tables))}
        self._plans: dict[Hashable, list[_Step]] = {}

    def write(self, names: tuple[str, ...], rows: Columns, into: Matrices) -> None:
        """The features that are named, none of which is derived."""
        if not 0 < len(rows) <= _FEW_ROWS:
            self._write_each(names, rows, into, {})
            return
        columns = {name: rows[name] for name in names if name in self._likeness}
        key = (names, *[each.type.id for each in columns.values()])
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._plan(names, columns)
        for step in plan:
            if not (step.stack and _stacked(step, step.stack, [columns[name] for name in step.names], into)):
                self._write_each(step.names, rows, into, {})

    def write_derived(self, names: Sequence[str], rows: Columns, into: Matrices) -> None:
        others = {
            name: Encoded(into.ids[at], into.values[self._spans[name]] if name in self._spans else None)
            for name, at in self._singles.items()
        }
        self._write_each(names, rows, into, others)

    def _write_each(self, names: Sequence[str], rows: Columns, into: Matrices, others: Mapping[str, Encoded]) -> None:
        for name in names:
            ids, values = self._features[name].encode(rows, self._tables, others)
            if isinstance(ids, Bags):
                into.lists[name] = ids
            elif ids is not None:
                into.ids[self._singles[name]] = ids
            if values is not None:
                into.values[self._spans[name]] = values

    def _plan(self, names: Sequence[str], columns: Mapping[str, pa.Array]) -> list[_Step]:
        alike: dict[Hashable, list[str]] = defaultdict(list)
        for name, column in columns.items():
            alike[self._likeness[name], column.type.id].append(name)
        steps = [_Step([name for name in names if name not in columns], None)]
        for group in alike.values():
            features = [self._features[name] for name in group]
            ids = np.array([self._singles[name] for name in group])
            values = np.array([self._spans[name].start for name in group if name in self._spans])
            steps.append(_Step(group, type(features[0]).stack(features, self._tables), ids, values))
        return steps


def _stacked(step: _Step, stack: Stack, columns: list[pa.Array], into: Matrices) -> bool:
    """False if the columns cannot be joined or read. One at a time, they then can be, or the error names its column."""
    with suppress(BadColumn, pa.ArrowException):
        ids, values = stack(pa.concat_arrays(columns))
        into.ids[step.ids] = ids
        if values is not None:
            into.values[step.values] = values
        return True
    return False
