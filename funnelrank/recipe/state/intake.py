"""Turns new rows into changes to a store. Posted rows and those that a state has kept go the same way."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from funnelrank.recipe.database import folded
from funnelrank.recipe.features.clock import clock_columns
from funnelrank.recipe.features.counter import LiveCounter
from funnelrank.recipe.features.outcome import Credits
from funnelrank.recipe.precision import Precision, coarser
from funnelrank.recipe.state.changes import Changes
from funnelrank.recipe.state.live_recipe import LiveRecipe
from funnelrank.recipe.state.value_types import Rows
from funnelrank.recipe.unrolling import unrolled_rows

SIGN = "Sign"  # which no folded name equals
"""A column that events may have: 1, or -1 for one that is taken back."""


@dataclass
class CounterUpdates:
    """Collects what is added to one counter, so that it is merged in the order in which it became known."""

    keys: list[bytes | None] = field(default_factory=list)
    known: list[np.ndarray] = field(default_factory=list)
    tallies: list[np.ndarray] = field(default_factory=list)

    def add(self, keys: list[bytes | None], known: np.ndarray, tallies: np.ndarray) -> None:
        """Adds tallies. One key stands for all of them."""
        self.keys += keys if len(keys) == len(known) else keys * len(known)
        self.known.append(known)
        self.tallies.append(tallies)

    def merge_into(self, counter: LiveCounter, changes: Changes) -> None:
        if self.keys:
            counter.update(self.keys, np.concatenate(self.known), np.concatenate(self.tallies), changes)


def take_in(
    recipe: LiveRecipe,
    events: Rows,
    outcomes: Mapping[str, Rows],
    changes: Changes,
    updates: list[CounterUpdates] | None = None,
) -> int:
    """Adds raw events that are new, and each outcome's rows. `updates` has more for each counter.

    Returns how many of the events' log rows lacked a joined row that a counter or a history reads.
    """
    updates = updates or [CounterUpdates() for _ in recipe.counters]
    read = {name: values for name, values in events.items() if name in (*recipe.tables["events"].required, SIGN)}
    rows, unjoined = log_rows(recipe, read, changes)
    times = rows[recipe.time]
    signs = rows.get(SIGN) or [1] * len(times)
    known = _known(times, recipe.precision, recipe.delay)
    for live, collected in zip(recipe.counters, updates, strict=True):
        counts = np.zeros((len(times), 1 + len(live.counter.outcomes)), np.int8)
        counts[:, 0] = 1
        for index, name in enumerate(live.counter.outcomes, 1):
            if name in recipe.own_outcomes:
                counts[:, index] = [label == 1 for label in rows[folded(name)]]
        counts *= np.array(signs, np.int8)[:, None]
        collected.add(live.key.pack(rows), known, live.counter.tallies_of(np.array(times), counts))
    for history in recipe.histories:
        if not history.outcome:
            history.add_events(rows, times, signs, recipe.types | recipe.label_types, changes)
    for name, outcome in recipe.outcomes.items():
        _pass_on(recipe, name, outcome.update(rows, times, outcomes[name], changes), updates, changes)
    for live, collected in zip(recipe.counters, updates, strict=True):
        collected.merge_into(live, changes)
    return sum(signs[row] for row in unjoined)


def log_rows(recipe: LiveRecipe, events: Rows, changes: Changes) -> tuple[Rows, set[int]]:
    """Returns the events as the log has them, with the columns that counters, histories and outcomes read.

    It also returns the indices of the rows with a key that a joined table does not have.
    """
    rows = dict(events)
    if recipe.shown and recipe.item:
        rows = unrolled_rows(rows, recipe.shown, recipe.parallel)
        rows[recipe.item] = rows.pop(recipe.shown)
    times = rows[recipe.time]
    if not recipe.needed.isdisjoint(recipe.clock):
        rows |= clock_columns(recipe.clock, times)
    unjoined: set[int] = set()
    for join in recipe.joins:
        if not recipe.needed.isdisjoint(join.columns.values()):
            keys = join.key.pack(rows)
            stored = changes.read(keys)
            unjoined.update(row for row, key in enumerate(keys) if key and not stored[row])
            rows |= join.read(stored, times)
    labels = {folded(name): outcome.labels(rows, recipe.types) for name, outcome in recipe.own_outcomes.items()}
    return rows | labels, unjoined


def _pass_on(recipe: LiveRecipe, name: str, credits: Credits, updates: list[CounterUpdates], changes: Changes) -> None:
    """Gives an outcome's credits to the counters and the histories, at the times that `counting` gives them."""
    if not credits.signs:
        return
    happened = list(map(max, credits.times, credits.firsts))
    known = _known(happened, coarser(recipe.outcomes[name].precision, recipe.precision), recipe.delay)
    for live, collected in zip(recipe.counters, updates, strict=True):
        if name in live.counter.outcomes:
            counts = np.zeros((len(happened), 1 + len(live.counter.outcomes)), np.int8)
            counts[:, 1 + live.counter.outcomes.index(name)] = credits.signs
            collected.add(live.key.pack(credits.events), known, live.counter.tallies_of(np.array(happened), counts))
    for history in recipe.histories:
        if history.outcome == name:
            history.add(credits.events, credits.firsts, credits.signs, changes)


def _known(times: list[int], precision: Precision, delay: int) -> np.ndarray:
    """Returns when a counter learns of what happened at each time."""
    by_time = {time: precision.last_instant(time) + delay for time in set(times)}
    return np.array([by_time[time] for time in times], np.float64)
