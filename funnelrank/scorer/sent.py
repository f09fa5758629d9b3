"""Reads the columns of a request that a state needs: its ids, and any value that takes the place of the state's."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from funnelrank.errors import UserError
from funnelrank.recipe.database import folded
from funnelrank.recipe.state.raw_tables import spellings_of, values_of
from funnelrank.recipe.state.value_types import BadValue, ValueType

_ABSENT: Any = object()


class SentRequest:
    """Columns go by their folded names. One from the context has one value, and any other has each candidate's."""

    def __init__(self, candidates: pa.Table | pa.RecordBatch | list[Any], context: Any) -> None:
        if not isinstance(context, Mapping | None):
            raise UserError(f"context: is a {type(context).__name__}. Give a dict, with one value for each column.")
        self.size = len(candidates)
        self._candidates = candidates
        self._context = {folded(str(key)): value for key, value in (context or {}).items()}
        if not isinstance(candidates, list):
            self._spellings = {folded(name): [name] for name in candidates.schema.names}
            return
        if not all(issubclass(record_type, Mapping) for record_type in set(map(type, candidates))):
            index = [isinstance(record, Mapping) for record in candidates].index(False)
            raise UserError(f"candidates[{index}]: is not an object. Give a dict of columns for each candidate.")
        self._spellings = spellings_of(candidates)

    def everywhere(self, names: Collection[str]) -> frozenset[str]:
        """Returns those of the names that were sent for every candidate."""
        in_all = [name for name in self._spellings if name in names and self._is_in_all(name)]
        return frozenset([*in_all, *(name for name in self._context if name in names)])

    def column(self, name: str, value_type: ValueType) -> list[Any]:
        values = self._values(name)
        if values is None and not self.size:
            return []
        lacking = [0] if values is None else [index for index, value in enumerate(values) if value is _ABSENT]
        if values is None or lacking:
            raise UserError(
                f'candidates[{lacking[0]}]: no column "{name}", from which the state finds other features. Add the '
                "column here or to the context. Use null for a missing value."
            )
        return self._parse(name, value_type, values)

    def over(self, name: str, value_type: ValueType, computed: Any) -> Any:
        values = self._values(name)
        if values is None:
            return computed
        parsed = self._parse(name, value_type, [None if value is _ABSENT else value for value in values])
        others = list(computed) if len(computed) == len(values) else list(computed[:1]) * len(values)
        merged = [other if value is _ABSENT else own for value, own, other in zip(values, parsed, others, strict=True)]
        return np.array(merged, np.float32) if isinstance(computed, np.ndarray) else merged

    def _is_in_all(self, name: str) -> bool:
        return not isinstance(self._candidates, list) or not any(value is _ABSENT for value in self._values(name) or ())

    def _values(self, name: str) -> list[Any] | None:
        if name not in self._spellings:
            return [self._context[name]] if name in self._context else None
        if name in self._context:
            raise UserError(f'candidates: column "{name}" is in the context too. Give it in one place.')
        if isinstance(self._candidates, list):
            return values_of(self._candidates, self._spellings[name], _ABSENT)
        indices = self._candidates.schema.get_all_field_indices(self._spellings[name][0])
        if len(indices) > 1:
            raise UserError(f'candidates: {len(indices)} columns are called "{name}". Rename all but one.')
        try:
            return list(self._candidates.column(indices[0]).to_pylist())
        except (ValueError, OverflowError, pa.ArrowException) as error:
            raise UserError(f'candidates: column "{name}" cannot be read: {error!s:.200}') from None

    def _parse(self, name: str, value_type: ValueType, values: list[Any]) -> list[Any]:
        try:
            return value_type.parse(values)
        except BadValue as error:
            subject = "context" if name in self._context else f"candidates[{error.index}]"
            raise UserError(f'{subject}: column "{name}" {error}') from None
