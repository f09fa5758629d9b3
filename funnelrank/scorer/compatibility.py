"""Which changes from one bundle to the next would break a client, and which of them the user has allowed."""

from collections.abc import Collection, Mapping
from typing import Any

from funnelrank.errors import listing
from funnelrank.runs.documents import Format
from funnelrank.storage import Location

Schema = Mapping[str, Any]
"""What `Description.columns` gives."""
# These two lie in a bundle's folder, for the servers that watch it. They are no part of the bundle.
CYCLE_METRICS = ".cycle.prom"
_ALLOWED = ".allowed.json"
CYCLE_PREFIX = "funnelrank_cycle_"  # of the metrics' names
_FORMAT = Format()


def changed_inputs(old: Schema, new: Schema, allowed: Collection[str] = ()) -> list[str]:
    """Returns a phrase for each kind of change that would make the `old` schema's requests fail."""
    old_inputs = old["inputs"]
    new_inputs = {name: column for name, column in new["inputs"].items() if name not in allowed}
    already_required = {name for name, column in old_inputs.items() if column["required"]}
    needed = [name for name, column in new_inputs.items() if column["required"] and name not in already_required]
    retyped = [name for name in new_inputs if name in old_inputs and not _same_type(old_inputs[name], new_inputs[name])]
    changes = {"needs the columns": needed, "has another type for": retyped}
    return [f"{change} {listing(names)}" for change, names in changes.items() if names]


def dropped_outputs(old: Schema, new: Schema, allowed: Collection[str] = ()) -> list[str]:
    return [name for name in old["outputs"] if name not in new["outputs"] and name not in allowed]


def incompatibilities(old: Schema, new: Schema, allowed: Collection[str] = ()) -> list[str]:
    """Returns a phrase for each kind of change that would break a client written for the `old` schema."""
    dropped = dropped_outputs(old, new, allowed)
    return changed_inputs(old, new, allowed) + ([f"drops the outputs {listing(dropped)}"] if dropped else [])


def read_allowed(bundle: Location) -> list[str]:
    """Returns the columns whose changes the servers of this folder accept."""
    file = bundle / _ALLOWED
    return list(_FORMAT.read(file)["columns"]) if file.is_file() else []


def add_allowed(bundle: Location, columns: Collection[str]) -> None:
    """Tells the servers of this folder that their clients are ready for changes to these columns."""
    earlier = set(read_allowed(bundle))
    if not earlier.issuperset(columns):
        _FORMAT.write(bundle / _ALLOWED, {"columns": sorted(earlier.union(columns))})


def _same_type(old_column: Mapping[str, Any], new_column: Mapping[str, Any]) -> bool:
    return all(old_column[key] == new_column[key] for key in ("type", "list", "length"))
