"""Counts an event once though it is posted again, with outcomes in its own row that were not known at first.

The rows of one event are its *versions*. The one with the most outcomes counts, in whatever order they come.
"""

from collections import Counter
from collections.abc import Sequence

import msgpack

from funnelrank.recipe.database import folded
from funnelrank.recipe.recipe import USUAL_REQUEST
from funnelrank.recipe.state.changes import LATEST_ARRIVAL, Changes
from funnelrank.recipe.state.intake import SIGN, log_rows
from funnelrank.recipe.state.keys import hashed_keys
from funnelrank.recipe.state.live_recipe import LiveRecipe
from funnelrank.recipe.state.raw_tables import ROW_ID
from funnelrank.recipe.state.value_types import Rows

_PLACE = "Place"  # which no folded name equals


def latest_versions(recipe: LiveRecipe, events: Rows, changes: Changes) -> Rows:
    """Returns the events that count, and then the earlier versions that they replace, with a `SIGN` of -1."""
    keys = _event_keys(recipe, events) if recipe.own_outcomes else []
    if not any(keys):
        return events
    columns = [events[name] for name in recipe.tables["events"].required]
    posted = list(map(msgpack.Packer().pack, zip(*columns, strict=True)))
    stored = dict(zip(keys, changes.read(keys), strict=True))
    versions: dict[bytes, list[bytes]] = {}
    for key, version in zip(keys, posted, strict=True):
        if key:
            versions.setdefault(key, [stored[key]] if stored[key] else []).append(version)
    rivals = [version for own in versions.values() if len(own) > 1 for version in own]
    outcomes = _outcome_counts(recipe, rivals, changes)
    added = [version for key, version in zip(keys, posted, strict=True) if not key]
    replaced = []
    times = dict(zip(keys, events[recipe.time], strict=True))
    for key, own in versions.items():
        latest = max(own, key=lambda version: (outcomes.get(version, 0), version))
        if latest != stored[key]:
            changes.put(key, latest, times[key] + LATEST_ARRIVAL)
            added.append(latest)
            replaced += [stored[key]] if stored[key] else []
    return _unpacked(recipe, added + replaced) | {SIGN: [1] * len(added) + [-1] * len(replaced)}


def _event_keys(recipe: LiveRecipe, events: Rows) -> list[bytes | None]:
    """Returns the key that an event's versions share. A row needs an `_id`, or else its request and its item."""
    nulls = [None] * len(events[recipe.time])
    request = recipe.layout.description.recipe.request or [USUAL_REQUEST]
    item = recipe.shown or recipe.item or ""
    requests = zip(*(events.get(name, nulls) for name in (*map(folded, request), item)), strict=True)
    names = [
        row_id or (None if None in parts else parts)
        for row_id, parts in zip(events.get(ROW_ID, nulls), requests, strict=True)
    ]
    ids = (events[name] for name in (recipe.time, *recipe.tables["events"].ids))
    keys = hashed_keys(recipe.prefix + b"v", "events", zip(names, *ids, strict=True))
    return [key if name else None for name, key in zip(names, keys, strict=True)]


def _outcome_counts(recipe: LiveRecipe, versions: Sequence[bytes], changes: Changes) -> dict[bytes, int]:
    """Returns how many outcomes each version has, over all of its items."""
    rows, _ = log_rows(recipe, _unpacked(recipe, versions) | {_PLACE: list(range(len(versions)))}, changes)
    counts: Counter[int] = Counter()
    for name in recipe.own_outcomes:
        counts.update(place for place, label in zip(rows[_PLACE], rows[folded(name)], strict=True) if label)
    return {version: counts[place] for place, version in enumerate(versions)}


def _unpacked(recipe: LiveRecipe, versions: Sequence[bytes]) -> Rows:
    rows = list(map(msgpack.unpackb, versions))
    return {name: [row[index] for row in rows] for index, name in enumerate(recipe.tables["events"].required)}
