"""What a store keeps of a state's description, so that a server needs nothing but the store."""

from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from pydantic import BaseModel

from funnelrank.errors import UserError, listing
from funnelrank.recipe.database import folded
from funnelrank.recipe.state.description import DESCRIPTION, StateDescription
from funnelrank.recipe.state.value_types import ValueType
from funnelrank.storage import Location


class StateLayout(BaseModel):
    origin: str
    """The state's folder."""
    stamp: str
    description: StateDescription
    types: dict[str, dict[str, ValueType | None]]
    """For each raw table, its columns' types by their folded names. None is a type that a store cannot keep."""

    @classmethod
    def read(cls, state: Location) -> Self:
        stamp = stamp_of(state)
        description = StateDescription.read(state)
        types = {}
        for key, table in description.tables.items():
            types[key] = {folded(field.name): ValueType.of(field.type) for field in _schema_of(state / table.file)}
            table.inputs, table.spans = {}, {}
        description.log = []
        return cls(origin=state.resolved(), stamp=stamp, description=description, types=types)


def stamp_of(state: Location) -> str:
    """Returns text that changes whenever `prepare` changes the state."""
    if not (state / DESCRIPTION).is_file():
        raise UserError(
            f"{state}: is not a state: it has no {DESCRIPTION}. Give the folder `state` in the output of `prepare`, "
            "which writes it for a recipe that has a `time`."
        )
    return xxhash.xxh3_64_hexdigest((state / DESCRIPTION).read_bytes())


def read_definitions(state: Location) -> dict[str, Any]:
    stamp_of(state)  # which explains a folder that is no state
    return StateDescription.read(state).definitions


def differing_keys(first: dict[str, Any], second: dict[str, Any]) -> str:
    """Returns the keys of the recipe in which two sets of definitions differ."""
    return listing(key for key in sorted(first.keys() | second.keys()) if first.get(key) != second.get(key))


def _schema_of(file: Location) -> pa.Schema:
    with file.error_context("be read"):
        return pq.read_schema(file.path, filesystem=file.filesystem)
