"""Computes a request's columns from its ids, in as many round trips as the recipe's longest chain of joins needs."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any, Protocol, Self

import numpy as np
import pyarrow as pa

from funnelrank.recipe.database import folded
from funnelrank.recipe.features.age import hours_since
from funnelrank.recipe.features.clock import clock_columns
from funnelrank.recipe.features.counter import LiveCounter, counter_columns
from funnelrank.recipe.features.history import LiveHistory
from funnelrank.recipe.features.join import LiveJoin
from funnelrank.recipe.features.ranks import SIZE_COLUMN, list_columns
from funnelrank.recipe.state.live_recipe import LiveRecipe
from funnelrank.recipe.state.value_types import ValueType

Stored = LiveJoin | LiveHistory | LiveCounter
Read = Callable[[int, Sequence[bytes | None]], list[bytes]]
"""Returns each key's content for a request at a time, in one round trip."""


class SentColumns(Protocol):
    """What the caller sent, by folded names. A column of one value stands for every candidate."""

    size: int

    def column(self, name: str, value_type: ValueType) -> list[Any]:
        """Returns a column that the caller must have sent."""

    def over(self, name: str, value_type: ValueType, computed: Any) -> Any:
        """Returns a computed column, with the value of any candidate that has its own."""


@dataclass(frozen=True)
class RequestPlan:
    """Says how to get the columns that a model wants, when the caller has sent some for every candidate."""

    recipe: LiveRecipe
    asked: list[str]
    """The caller's columns that others are computed from."""
    computed: set[str]
    added: list[str]
    """Those of the computed ones that the model wants."""
    rounds: list[list[Stored]]

    @classmethod
    def of(cls, recipe: LiveRecipe, wanted: Collection[str], sent: Collection[str]) -> Self:
        added = sorted(name for name in wanted if name in recipe.sources and name not in sent)
        needed = recipe.closure(added, sent)
        computed = {name for name in needed if name in recipe.sources and name not in sent}
        counters = [live for live in recipe.counters if not computed.isdisjoint(_columns_of(live))]
        if any(live.counter.outcomes for live in counters):
            counters.insert(0, recipe.counters[0])  # which has the base rates
        joins = [join for join in recipe.joins if not computed.isdisjoint(join.columns.values())]
        features: list[Stored] = [*joins, *counters, *(live for live in recipe.histories if live.name in computed)]

        def depth(names: Sequence[str]) -> int:
            """Returns how many joins lie behind the columns."""
            joined = [name for name in names if name in computed and recipe.sources[name]]
            return max((1 + depth(recipe.sources[name]) for name in joined), default=0)

        def round_of(feature: Stored) -> int:
            return depth(feature.key.names)

        rounds = [list(group) for _, group in groupby(sorted(features, key=round_of), round_of)]
        return cls(recipe, sorted(needed - computed), computed, added, rounds)

    def run(self, sent: SentColumns, time: int, read: Read) -> dict[str, pa.Array]:
        """Returns the `added` columns. Each has a value for each candidate, or one for them all."""
        recipe = self.recipe
        columns: dict[str, Any] = {name: sent.column(name, recipe.types[name]) for name in self.asked}

        def add(found: dict[str, Any]) -> None:
            for spelling, values in found.items():
                name = spelling.lower()
                if name in self.computed:
                    columns[name] = sent.over(name, recipe.types[name], values)

        add({recipe.time: [time], **clock_columns(recipe.clock, [time])})
        readings = {}
        for features in self.rounds:
            keys = [feature.key.pack(columns) for feature in features]
            contents = iter(read(time, [key for own in keys for key in own]))
            for feature, own in zip(features, keys, strict=True):
                stored = list(islice(contents, len(own)))
                if isinstance(feature, LiveCounter):
                    readings[feature.counter] = feature.readings(own, stored, time)
                else:
                    add(feature.read(stored, [time] * len(own)))
        add(counter_columns(list(readings), list(readings.values())))
        now = np.array([time], "datetime64[us]")
        ages = {name: source for name, source in recipe.ages.items() if name in self.computed}
        add({name: hours_since(np.array(columns[source], now.dtype), now) for name, source in ages.items()})
        ranked = [source for name, source in recipe.ranks.items() if name in self.computed]
        if ranked or SIZE_COLUMN in self.computed:
            numbers = {name: _for_each_candidate(columns[name], sent.size) for name in ranked}
            add(list_columns(numbers, np.array([0, sent.size])))
        return {name: _as_arrow(columns[name], recipe.types[name]) for name in self.added}


def _columns_of(live: LiveCounter) -> list[str]:
    counter = live.counter
    return [folded(name) for name in (*counter.count_columns, *counter.rate_columns)] if counter.by else []


def _for_each_candidate(values: Any, size: int) -> np.ndarray:
    numbers = np.asarray(values, np.float32)
    return numbers if len(numbers) == size else numbers.repeat(size)


def _as_arrow(values: Any, value_type: ValueType) -> pa.Array:
    if isinstance(values, np.ndarray):
        return pa.array(values.astype(np.float32, order="C", copy=False))
    return value_type.to_arrow(values)
