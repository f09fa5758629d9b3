"""Reads and writes the state that a store holds, while other processes do too, and while a newer one is loaded."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import msgpack

from funnelrank.errors import UserError
from funnelrank.recipe.state.changes import LATEST_ARRIVAL, OLDEST_REQUEST, Changes, content_of, expiry_of
from funnelrank.recipe.state.head import Head
from funnelrank.recipe.state.keys import HEAD, JOURNAL, journal_key, layout_key
from funnelrank.recipe.state.layout import StateLayout
from funnelrank.recipe.state.live_recipe import LiveRecipe
from funnelrank.recipe.state.posting import RESULTS, PostedBody, add_body, pack_body, parse_body
from funnelrank.recipe.state.request import Read
from funnelrank.recipe.state.store import Store, StoreUnavailable
from funnelrank.recipe.state.value_types import format_time

T = TypeVar("T")
_TRIES = 4
_BETWEEN_SWEEPS = 86_400 * 10**6  # by the clock


class StateReplaced(Exception):
    """A newer state was loaded meanwhile."""


def current_time() -> int:
    return time.time_ns() // 1000


class LiveState:
    """Threads can share one. Each method raises `StoreUnavailable` unless the store holds a whole state."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._recipe: LiveRecipe | None = None

    def head(self) -> Head:
        (packed,) = self.store.read([HEAD])
        return Head.unpack(packed, self.store)

    def recipe(self) -> LiveRecipe:
        """Returns the recipe of the generation that the store serves now."""
        for _ in range(_TRIES):
            generation = self.head().generation
            recipe = self._recipe
            if recipe and recipe.generation == generation:
                return recipe
            (layout,) = self.store.read([layout_key(generation)])
            if layout:
                recipe = LiveRecipe(StateLayout.model_validate_json(content_of(layout)), generation)
                self._recipe = recipe
                return recipe
        raise StoreUnavailable(f"The store {self.store.name} has lost keys. Run `funnelrank state load`.")

    def compute(self, computation: Callable[[LiveRecipe, Read], T]) -> T:
        """Returns what a computation gives on one generation. It runs again if it raises `StateReplaced`."""
        recipe = self._recipe or self.recipe()
        for _ in range(_TRIES):
            try:
                return computation(recipe, partial(self._read, recipe.generation))
            except StateReplaced:
                recipe = self.recipe()
        raise self._too_busy()

    def _read(self, generation: bytes, request_time: int, keys: Sequence[bytes | None]) -> list[bytes]:
        # The head comes with the values, so an emptied store or a dropped generation cannot pass for unseen keys.
        packed, *values = self.store.read([HEAD, *filter(None, keys)])
        head = Head.unpack(packed, self.store)
        if head.generation != generation:
            raise StateReplaced
        if request_time < head.clock - OLDEST_REQUEST:
            raise UserError(
                f"time: {format_time(request_time)} is over a minute before the newest events, at "
                f"{format_time(head.clock)}, so the features would know its future. Give a later time."
            )
        contents = map(content_of, values)
        return [next(contents) if key else b"" for key in keys]

    def record(self, body: Any, check: Callable[[LiveRecipe, PostedBody], None] | None = None) -> dict[str, int]:
        """Adds all of a body's new rows or none, and counts its rows by what became of them. `check` may refuse it."""
        packed = pack_body(body)
        now = current_time()
        for _ in range(_TRIES):
            recipe = self.recipe()
            posted = parse_body(recipe, packed, now)
            if check:
                check(recipe, posted)
            with self.store.turn():
                counts = self._write(recipe, posted, packed)
            if counts:
                return counts
        raise self._too_busy()

    def _write(self, recipe: LiveRecipe, posted: PostedBody, packed: bytes) -> dict[str, int] | None:
        """Writes a body and its journal entry, and returns the counts, or None if another writer came between."""
        (before,) = self.store.read([HEAD])
        head = Head.unpack(before, self.store)
        if head.generation != recipe.generation:
            return None
        changes = Changes(self.store, head.clock)
        oldest = max(recipe.open_from, changes.oldest_accepted)
        counts = add_body(recipe, posted, head, changes, oldest, head.state_end)
        if counts["new"] or posted.tables:
            entry = msgpack.packb([posted.posted_at, packed])
            changes.put(journal_key(head.journal_stop), entry, posted.last_time + LATEST_ARRIVAL)
            head.journal_stop += 1
            self._sweep(recipe, head, changes)
        if not self.store.write(changes.pending | {HEAD: head.pack()}, {HEAD: before}):
            return None
        return {result: counts[result] for result in RESULTS}

    def _sweep(self, recipe: LiveRecipe, head: Head, changes: Changes) -> None:
        """Removes some expired keys. Once a day, the writes go through all the keys, faster than they add any."""
        if not head.sweep_cursor and head.clock < head.swept_at + _BETWEEN_SWEEPS:
            return
        head.sweep_cursor, keys = self.store.scan(head.sweep_cursor, 2 * len(changes.pending) + 100)
        keys = [key for key in keys if key.startswith((recipe.prefix, JOURNAL)) and key not in changes.pending]
        for key, value in zip(keys, self.store.read(keys) if keys else (), strict=True):
            if value and expiry_of(value) < changes.earliest_request:
                changes.pending[key] = None
        head.swept_at = head.clock
        head.journal_since = max(head.journal_since, changes.oldest_accepted)

    def _too_busy(self) -> StoreUnavailable:
        return StoreUnavailable(f"The store {self.store.name} kept changing meanwhile. Try again.")
