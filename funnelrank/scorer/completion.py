"""Completes a request that has only ids, with the columns that a state gives."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import pyarrow as pa

from funnelrank.errors import UserError
from funnelrank.recipe.database import folded
from funnelrank.recipe.state.layout import differing_keys
from funnelrank.recipe.state.live import LiveState, StateReplaced, current_time
from funnelrank.recipe.state.live_recipe import LiveRecipe
from funnelrank.recipe.state.raw_tables import RawTable
from funnelrank.recipe.state.request import Read, RequestPlan
from funnelrank.recipe.state.store import StoreUnavailable
from funnelrank.recipe.state.value_types import BadValue, ValueType
from funnelrank.scorer.description import Description
from funnelrank.scorer.posted import require_readable
from funnelrank.scorer.sent import SentRequest

_TIME = ValueType("time")
_EXAMPLES = {
    "integer": 0,
    "boolean": False,
    "number": 0.0,
    "text": "",
    "time": "2026-05-01T12:00:00Z",
    "date": "2026-05-01",
}


class OtherDefinitions(UserError):
    """The state's recipe is not the one that the model was trained on."""


@dataclass(frozen=True)
class Completed:
    """Candidates, with the columns that a state has added, under the names that the model reads them by."""

    candidates: Any
    added: Mapping[str, pa.Array] = field(default_factory=dict)
    """A value for each candidate. It takes the place of any that the candidate has."""
    shared: Mapping[str, pa.Array] = field(default_factory=dict)
    """One value for them all."""

    def __len__(self) -> int:
        return len(self.candidates)

    def __getitem__(self, rows: slice) -> "Completed":
        added = {name: column[rows] for name, column in self.added.items()}
        return replace(self, candidates=self.candidates[rows], added=added)


def require_same_definitions(description: Description, definitions: dict[str, Any], origin: str) -> None:
    """Raises `OtherDefinitions` unless the state at `origin`, which has these, can serve the bundle."""
    trained_on = description.encoding.definitions
    if trained_on is None:
        raise OtherDefinitions(
            "The bundle does not record a recipe, so no state can serve it. Train on the files that `prepare` writes "
            "from one recipe, and export again."
        )
    if trained_on != definitions:
        raise OtherDefinitions(
            f"{origin}: its recipe differs from the one that the bundle was trained on, in "
            f"{differing_keys(trained_on, definitions)}. Serve the state of that recipe, or train on this one's log."
        )


class Completer:
    """Computes what one model reads, from one state. Threads can share it."""

    def __init__(self, description: Description, state: LiveState) -> None:
        self.state = state
        self._description = description
        self._encoder = description.encoder()
        self._inputs = {folded(name): name for name in self._encoder.inputs}
        # Not a method: a cycle of references would keep a replaced bundle's encoding until the next collection.
        self._plan: Callable[[LiveRecipe, frozenset[str]], RequestPlan] = lru_cache(16)(partial(_plan, self._inputs))

    def require_fitting(self, recipe: LiveRecipe) -> None:
        require_same_definitions(self._description, recipe.layout.description.definitions, recipe.layout.origin)

    def recipe(self) -> LiveRecipe:
        """Returns the recipe that the store serves now. Raises `StoreUnavailable` if that is not the model's."""
        recipe = self.state.recipe()
        try:
            self.require_fitting(recipe)
        except OtherDefinitions as error:
            raise StoreUnavailable(str(error)) from None
        return recipe

    def __call__(self, candidates: Any, context: Any, time: Any) -> Completed:
        """Completes candidates that are Arrow rows or a list of dicts."""
        sent = SentRequest(candidates, context)

        def complete(recipe: LiveRecipe, read: Read) -> dict[str, pa.Array]:
            if recipe.layout.description.definitions != self._description.encoding.definitions:
                self.recipe()
                raise StateReplaced
            plan = self._plan(recipe, sent.everywhere(recipe.sources))
            return plan.run(sent, _request_time(time, sent, recipe), read)

        added: dict[str, pa.Array] = {}
        shared: dict[str, pa.Array] = {}
        for name, column in self.state.compute(complete).items():
            (added if len(column) == sent.size else shared)[self._inputs[name]] = column
        return Completed(candidates, added, shared)

    def record(self, body: Any) -> dict[str, int]:
        """Adds a posted body to the state, unless it has a value that the model could not read."""
        return self.state.record(body, partial(require_readable, self._encoder))

    def schema(self) -> dict[str, Any]:
        """Returns what `Scorer.schema` gives with a state."""
        recipe = self.recipe()
        schema = self._description.columns()
        plan = self._plan(recipe, frozenset())
        inputs = {name: column | {"from_state": False} for name, column in schema["inputs"].items()}
        for name in plan.added:
            inputs[self._inputs[name]] |= {"required": False, "from_state": True}
        for name in plan.asked:
            value_type = recipe.types[name]
            key = _column_schema(value_type) | {"length": None, "example": _EXAMPLES[value_type.kind]}
            inputs.setdefault(self._inputs.get(name, name), key).update(required=True, from_state=False)
        outcomes = recipe.layout.description.recipe.outcomes
        first_names = {index: name for name, index in reversed(recipe.join_names.items())}
        posted = {
            "events": _table_schema(recipe.tables["events"]),
            "outcomes": {
                name: _table_schema(recipe.tables[f"outcomes.{name}.table"])
                for name, outcome in outcomes.items()
                if outcome.table
            },
            "tables": {
                name: _table_schema(recipe.tables[f"join.{index}.table"]) for index, name in first_names.items()
            },
        }
        return schema | {"inputs": dict(sorted(inputs.items())), "posted": posted}


def _plan(wanted: Collection[str], recipe: LiveRecipe, sent: frozenset[str]) -> RequestPlan:
    return RequestPlan.of(recipe, wanted, sent)


def _request_time(time: Any, sent: SentRequest, recipe: LiveRecipe) -> int:
    """Returns the request's `time`, or else the earliest in its column of times, or else now.

    A `time` with no zone is in that of the events, as a posted one is. A column is in UTC, as the log's are.
    """
    try:
        times = replace(_TIME, zone=recipe.precision.zone).parse([time])
    except BadValue as error:
        raise UserError(f"time: {error}") from None
    if times == [None]:
        times = sent.over(recipe.time, _TIME, [None])
    return min((moment for moment in times if moment is not None), default=current_time())


def _column_schema(value_type: ValueType) -> dict[str, Any]:
    return {"type": "time" if value_type.kind == "date" else value_type.kind, "list": value_type.is_list}


def _table_schema(table: RawTable) -> dict[str, Any]:
    required = {*table.required, *([table.when.column] if table.when else [])}
    return {name: _column_schema(kept) | {"required": name in required} for name, kept in table.types.items()}
