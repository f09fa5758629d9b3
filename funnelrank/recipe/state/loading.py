"""Loads a state into a store that may be in use.

The state becomes a new generation, beside the one that is served. The journal then gives it the rows that were posted
and that it lacks, and one write of the head makes it the served one. A load that is killed changes nothing.
"""

import logging
import os
from collections import Counter
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgpack
import pyarrow as pa

from funnelrank.errors import Error, UserError
from funnelrank.recipe.state.changes import LATEST_ARRIVAL, NEVER, Changes, content_of, expiry_of
from funnelrank.recipe.state.filling import GenerationWriter
from funnelrank.recipe.state.head import Head
from funnelrank.recipe.state.keys import (
    GENERATIONS,
    HEAD,
    JOURNAL,
    LOADING,
    generation_prefix,
    journal_key,
    layout_key,
)
from funnelrank.recipe.state.layout import StateLayout, differing_keys, stamp_of
from funnelrank.recipe.state.live_recipe import LiveRecipe
from funnelrank.recipe.state.posting import PostedBody, add_body, merged_bodies, parse_body
from funnelrank.recipe.state.source import StateSource
from funnelrank.recipe.state.sqlite import SqliteStore
from funnelrank.recipe.state.store import Store, all_keys
from funnelrank.recipe.state.value_types import format_time, microseconds
from funnelrank.runs.documents import Damaged
from funnelrank.storage import Location

log = logging.getLogger(__name__)
_BODIES_AT_ONCE = 64
_BYTES_IN_A_GROUP = 2**17
_BODIES_IN_A_TURN = 4  # what may be left to replay when the other writers are made to wait
_ROUNDS_OF_CATCHING_UP = 10


def follow_state(source: StateSource, is_starting: bool) -> dict[str, Any] | None:
    """Loads the state into the embedded store unless it is there already, and returns what `load_into` does.

    At the start, whatever its own folder holds is taken. Later, only a state that can replace the served one is.
    """
    state, store = source.folder, SqliteStore(Path(source.store))
    assert state
    with store.lock("loading", NEVER):
        _, served = _served(store)
        is_its_own = bool(served and served.origin == state.resolved())
        if served and is_its_own and served.stamp == stamp_of(state):
            return None
        return load_into(store, state, force=is_starting and is_its_own)


def load_into(store: Store, state: Location, force: bool) -> dict[str, Any]:
    """Makes the state the one that the store serves, and returns what `funnelrank.load_state` does."""
    try:
        recipe = LiveRecipe(StateLayout.read(state), os.urandom(4))
        if not force:
            _require_successor(recipe.layout, store)
        return _Load(state, recipe, store, force).run()
    except pa.ArrowException as error:
        raise Damaged.at(state) from error


def _served(store: Store) -> tuple[Head | None, StateLayout | None]:
    (packed,) = store.read([HEAD])
    if not packed:
        return None, None
    head = Head.unpack(packed, store)
    (layout,) = store.read([layout_key(head.generation)])
    return head, StateLayout.model_validate_json(content_of(layout)) if layout else None


def _require_successor(layout: StateLayout, store: Store) -> None:
    """Raises `UserError` if the state would break the store's servers, or would lose posted rows."""
    head, served = _served(store)
    if not head or not served:
        return
    cure = "Use another store, or replace this one's state with `funnelrank state load --force`."
    changed = differing_keys(served.description.definitions, layout.description.definitions)
    if served.origin != layout.origin:
        raise UserError(f"{store.name} holds the state of {served.origin}, and not of {layout.origin}. {cure}")
    if changed:
        raise UserError(
            f"{layout.origin}: its recipe differs from that of the served state in {changed}, so the served bundle "
            f"could not use it. {cure}"
        )
    if head.journal_stop and microseconds(layout.description.end) < head.journal_since:
        raise UserError(
            f"{layout.origin}: ends at {layout.description.end}, but {store.name} keeps posted rows only from "
            f"{format_time(head.journal_since)} on, so those between would be lost. Prepare the later days. {cure}"
        )


class _Load:
    def __init__(self, state: Location, recipe: LiveRecipe, store: Store, force: bool) -> None:
        self._force = force
        self._state = state
        self._recipe = recipe
        self._store = store
        end = microseconds(recipe.layout.description.end)
        self._head = Head(recipe.generation, state_end=end, swept_at=end, newest_by_table={"events": end})
        self._first_needed: int | None = None
        """The sequence number of the first body that the state does not wholly have."""
        self._counts: Counter[str] = Counter()

    def run(self) -> dict[str, Any]:
        recipe, store = self._recipe, self._store
        while not store.write({LOADING: recipe.generation}, {LOADING: store.read([LOADING])[0]}):
            continue
        self._drop_the_rest()
        changes = Changes(store, self._head.clock)
        changes.put(layout_key(recipe.generation), recipe.layout.model_dump_json().encode(), NEVER)
        self._write(changes.pending)
        GenerationWriter(self._state, recipe, store, lambda changes: self._write(changes.pending)).fill()
        if stamp_of(self._state) != recipe.layout.stamp:
            raise Error(f"{self._state}: `prepare` replaced it while it was being loaded. Load it again.")
        rounds = 0
        while not self._catch_up(must_finish=rounds >= _ROUNDS_OF_CATCHING_UP):
            rounds += 1
        self._drop_the_rest()
        if self._counts["unfit"]:
            log.warning("%d posted bodies do not fit the new state's tables, and are left out.", self._counts["unfit"])
        end = format_time(self._head.state_end)
        return {"store": store.name, "end": end, "kept": self._counts["new"]}

    def _write(self, changes: Mapping[bytes, bytes | None]) -> None:
        if not self._store.write(changes, {LOADING: self._recipe.generation}):
            raise Error(f"{self._store.name}: another load has begun, or the store was emptied, so this one has ended.")

    def _catch_up(self, must_finish: bool) -> bool:
        """Replays the journal. If little is left, it also replaces the head, and returns whether that worked."""
        served, _ = self._served_head()
        left = served.journal_stop - max(served.journal_start, self._head.journal_stop)
        is_last = must_finish or left <= _BODIES_IN_A_TURN
        with self._store.turn() if is_last else nullcontext():
            served, packed = self._served_head()
            start = max(served.journal_start, self._head.journal_stop)
            for first in range(start, served.journal_stop, _BODIES_AT_ONCE):
                self._replay(range(first, min(first + _BODIES_AT_ONCE, served.journal_stop)))
            self._head.journal_stop = served.journal_stop
            if not is_last:
                return False
            head = replace(
                self._head,
                journal_start=served.journal_stop if self._first_needed is None else self._first_needed,
                journal_since=max(served.journal_since, self._recipe.open_from - 1),
            )
            self._write({})
            return self._store.write({HEAD: head.pack()}, {HEAD: packed, LOADING: self._recipe.generation})

    def _served_head(self) -> tuple[Head, bytes | None]:
        (packed,) = self._store.read([HEAD])
        return Head.unpack(packed, self._store) if packed else Head(b"", 0, 0), packed

    def _replay(self, sequences: range) -> None:
        """Adds the bodies to this generation. Small ones go together, or a busy feed would outrun the load."""
        group: list[PostedBody] = []
        size = 0
        for sequence, entry in zip(sequences, self._store.read(list(map(journal_key, sequences))), strict=True):
            if not entry or expiry_of(entry) - LATEST_ARRIVAL < self._recipe.open_from:
                continue
            if self._first_needed is None:
                self._first_needed = sequence
            body = self._parse(entry)
            if not body:
                continue
            if group and (body.tables or size + len(entry) > _BYTES_IN_A_GROUP):  # earlier events must not see its rows
                self._add(group)
                group, size = [], 0
            group.append(body)
            size += len(entry)
        if group:
            self._add(group)

    def _parse(self, entry: bytes) -> PostedBody | None:
        """Returns a journal entry's body, or None if that does not fit the state and the load is forced."""
        posted_at, packed = msgpack.unpackb(content_of(entry))
        try:
            return parse_body(self._recipe, packed, posted_at, is_replayed=True)
        except UserError as error:
            if not self._force:
                raise UserError(
                    f"{self._state}: a posted body does not fit its tables, and would be lost: {error} To leave such "
                    "bodies out, run `funnelrank state load --force`."
                ) from None
        self._counts["unfit"] += 1
        return None

    def _add(self, group: list[PostedBody]) -> None:
        recipe = self._recipe
        changes = Changes(self._store, self._head.clock)
        stamp = min(group[0].posted_at, self._head.state_end)
        self._counts += add_body(recipe, merged_bodies(group), self._head, changes, recipe.open_from, stamp)
        self._write(changes.pending)

    def _drop_the_rest(self) -> None:
        """Removes all generations but the served one and this one, and the bodies that the served state has."""
        served, _ = self._served_head()
        kept = tuple(generation_prefix(name) for name in (served.generation, self._recipe.generation) if name)

        def is_dropped(key: bytes) -> bool:
            if key.startswith(JOURNAL):
                return not served.generation or int(key.removeprefix(JOURNAL)) < served.journal_start
            return key.startswith(GENERATIONS) and not key.startswith(kept)

        for keys in all_keys(self._store):
            dropped = dict.fromkeys(filter(is_dropped, keys))
            if dropped:
                self._write(dropped)
