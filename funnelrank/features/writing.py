"""Encodes features into the matrices of a batch."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from funnelrank.features.batch import Bags, Columns
from funnelrank.features.encoding import Encoding
from funnelrank.features.types.base import Encoded


class Matrices(NamedTuple):
    ids: np.ndarray  # [singles, rows]
    values: np.ndarray  # [width, rows]
    lists: dict[str, Bags]


class FeatureWriter:
    def __init__(self, encoding: Encoding) -> None:
        self._features = {feature.name: feature for feature in encoding.features}
        self._tables, self._singles, self._spans = encoding.tables, encoding.singles, encoding.value_columns

    def write(self, names: Sequence[str], rows: Columns, into: Matrices) -> None:
        """Encodes the features that are named, none of which is derived."""
        self._write(names, rows, into, {})

    def write_derived(self, names: Sequence[str], rows: Columns, into: Matrices) -> None:
        """Encodes features that read the others, which `into` must already hold."""
        others = {
            name: Encoded(into.ids[at], into.values[self._spans[name]] if name in self._spans else None)
            for name, at in self._singles.items()
        }
        self._write(names, rows, into, others)

    def _write(self, names: Sequence[str], rows: Columns, into: Matrices, others: Mapping[str, Encoded]) -> None:
        for name in names:
            ids, values = self._features[name].encode(rows, self._tables, others)
            if isinstance(ids, Bags):
                into.lists[name] = ids
            elif ids is not None:
                into.ids[self._singles[name]] = ids
            if values is not None:
                into.values[self._spans[name]] = values
