"""Defines a counter: how often and how lately a key was seen, and how often with each outcome.

A key's *tally* is one row of floats. What one event or one outcome adds is a tally too, so `accumulate`, which merges
tallies, is the only way that one changes, and the order in which they arrive does not matter. `Counter.read` and
`Counter.columns` turn a tally into features at a given time. Times are microseconds since 1970.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property

import numpy as np
from numba import types

from funnelrank.features.kernels.compiling import inlined, kernel, reads, writes
from funnelrank.job.durations import format_duration
from funnelrank.recipe.recipe import Recipe
from funnelrank.recipe.state.changes import Changes
from funnelrank.recipe.state.keys import KeyColumns
from funnelrank.recipe.values import MICROSECOND

# A tally has the times of its first and its last event, the time that its sums are decayed to, and the sums. For each
# half-life, those are the events and then each outcome.
FIRST, LAST, DECAYED_TO, SUMS = range(4)
PRIOR_EVENTS = 4
"""A rate is smoothed as if the key had this many more events, at the base rate."""
HALF_LIVES_REMEMBERED = 10
"""A key is forgotten after a silence of this many of its longest half-life, so that the state is bounded."""
HOUR = 3600e6
MOST_ENTRIES = 128
"""Of a live key. Beyond that, updates that become known close together are merged, and are seen with the last."""
_FINEST_MERGE = 2**16  # microseconds


@dataclass(frozen=True)
class Counter:
    by: tuple[str, ...]
    """The columns of its key. The counter of all events has none."""
    half_lives: tuple[timedelta, ...]
    outcomes: tuple[str, ...]

    @property
    def name(self) -> str:
        return "_".join(self.by)

    @property
    def width(self) -> int:
        """Returns the length of a tally."""
        return SUMS + len(self.half_lives) * (1 + len(self.outcomes))

    @cached_property
    def lifetime(self) -> float:
        return HALF_LIVES_REMEMBERED * float(self._half_lives.max())

    @cached_property
    def _half_lives(self) -> np.ndarray:
        return np.array([half_life / MICROSECOND for half_life in self.half_lives])

    def tallies_of(self, times: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Returns what each update adds. `counts` [updates, 1 + outcomes] marks an event, and then each outcome.

        An outcome that comes by itself counts no event. With no count at all, the tally is empty.
        """
        tallies = np.empty((len(times), self.width))
        _fill_tallies(np.ascontiguousarray(times, np.float64), np.ascontiguousarray(counts, np.int8), tallies)
        return tallies

    def empty(self, keys: int) -> np.ndarray:
        """Returns the tallies of keys that were never seen."""
        return self.tallies_of(np.zeros(keys), np.zeros((keys, 1 + len(self.outcomes))))

    def accumulate(self, tallies: np.ndarray, begins_key: np.ndarray) -> None:
        """Merges each tally, in place, with those before it that have its key. A key's tallies are adjacent."""
        _accumulate(begins_key, self._half_lives, self.lifetime, tallies)

    def read(self, tallies: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Returns a reading of each tally at its time: the hours since the first and the last event, and the sums."""
        readings = np.empty((len(times), self.width - 1), np.float32)
        _read(tallies, np.ascontiguousarray(times, np.float64), self._half_lives, self.lifetime, readings)
        return readings

    @cached_property
    def count_columns(self) -> list[str]:
        counts = [f"{self.name}_count_{format_duration(half_life)}" for half_life in self.half_lives]
        return [f"{self.name}_hours_since_first", f"{self.name}_hours_since_last", *counts]

    @cached_property
    def rate_columns(self) -> list[str]:
        spans = [format_duration(half_life) for half_life in self.half_lives]
        return [f"{self.name}_{outcome}_rate_{span}" for outcome in self.outcomes for span in spans]

    def columns(self, readings: np.ndarray, base_rates: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns the features, by name. NaN stands for null.

        A key that was never seen has no rates. The base rate drifts, so in their place it would tell a model the date.
        """
        sums = readings[:, 2:].reshape(len(readings), len(self.half_lives), 1 + len(self.outcomes))
        events = sums[:, :, 0].T
        values = [readings[:, 0], readings[:, 1], *events]
        for index, outcome in enumerate(self.outcomes, 1):
            base_rate = np.where(np.isnan(readings[:, 0]), np.nan, base_rates[outcome])
            values += list((sums[:, :, index].T + PRIOR_EVENTS * base_rate) / (events + PRIOR_EVENTS))
        return dict(zip([*self.count_columns, *self.rate_columns], values, strict=True))

    def base_rates(self, readings: np.ndarray) -> dict[str, np.ndarray]:
        """Returns each outcome's rate in the readings of the counter of all events. It is 0 before any event."""
        events = np.maximum(readings[:, 2], 1)
        return {outcome: readings[:, index] / events for index, outcome in enumerate(self.outcomes, 3)}


def counters_of(recipe: Recipe) -> list[Counter]:
    """Returns the recipe's counters. If any has a rate, the first is the counter of all events."""
    counters = []
    for spec in recipe.counter_specs:
        outcomes = recipe.outcomes if spec.outcomes is None else spec.outcomes
        counters.append(Counter(tuple(spec.by), tuple(spec.half_lives), tuple(outcomes)))
    with_rates = [counter for counter in counters if counter.outcomes]
    if not with_rates:
        return counters
    longest = max(half_life for counter in with_rates for half_life in counter.half_lives)
    return [Counter((), (longest,), tuple(recipe.outcomes)), *counters]


def counter_columns(counters: Sequence[Counter], readings: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the features of all of `counters_of`, given each one's readings for the same rows."""
    base_rates: dict[str, np.ndarray] = {}
    columns: dict[str, np.ndarray] = {}
    for counter, reading in zip(counters, readings, strict=True):
        if counter.by:
            columns |= counter.columns(reading, base_rates)
        else:
            base_rates = counter.base_rates(reading)
    return columns


@dataclass(frozen=True)
class LiveCounter:
    """Keeps a key's entries: rows of floats, each of which is the time when a tally became known, and then the tally.

    All that any request may see is merged into the first entry. The others wait until their `delay` has passed.
    """

    counter: Counter
    key: KeyColumns

    def replace(self, keys: Sequence[bytes | None], tallies: np.ndarray, changes: Changes) -> None:
        """Stores tallies that every request may see, in the place of all that their keys had."""
        entries = np.column_stack([np.full(len(keys), -np.inf), tallies])
        expiries = (tallies[:, DECAYED_TO] + self.counter.lifetime).tolist()
        for key, entry, expiry in zip(keys, entries, expiries, strict=True):
            if key:
                changes.put(key, entry.tobytes(), expiry)

    def update(self, keys: Sequence[bytes | None], known: np.ndarray, tallies: np.ndarray, changes: Changes) -> None:
        """Adds each tally to its key's entries."""
        places: dict[bytes, int] = {}
        owners = np.array([places.setdefault(key, len(places)) if key else -1 for key in keys], np.int64)
        if not places:
            return
        stored, sizes = self._entries(changes.read(list(places)))
        entries = np.concatenate([stored, np.column_stack([known, tallies])[owners >= 0]])
        owners = np.concatenate([np.repeat(np.arange(len(places)), sizes), owners[owners >= 0]])
        order = np.lexsort((entries[:, 0], owners))
        entries, owners = entries[order], owners[order]
        begins_entry = _entry_starts(entries[:, 0], owners, changes.earliest_request)
        merged = np.ascontiguousarray(entries[:, 1:])
        self.counter.accumulate(merged, begins_entry)
        is_last = np.append(begins_entry[1:], True)
        entries = np.column_stack([entries[is_last, 0], merged[is_last]])
        starts = np.searchsorted(owners[is_last], np.arange(len(places) + 1))
        expiries = np.maximum.reduceat(entries[:, 1 + DECAYED_TO], starts[:-1]) + self.counter.lifetime
        content = entries.tobytes()
        offsets = (starts * entries[0].nbytes).tolist()
        for key, start, stop, expiry in zip(places, offsets, offsets[1:], expiries.tolist(), strict=False):
            changes.put(key, content[start:stop], expiry)

    def readings(self, keys: Sequence[bytes | None], stored: Sequence[bytes], time: int) -> np.ndarray:
        """Returns each key's reading of what was known before `time`, given what is stored under it."""
        unseen = self._unseen
        entries, sizes = self._entries([packed or unseen for packed in stored])
        tallies = entries[:, 1:].copy()
        tallies[entries[:, 0] >= time] = np.frombuffer(unseen)[1:]
        if len(tallies) > len(keys):
            stops = sizes.cumsum()
            begins_key = np.zeros(len(tallies), np.bool_)
            begins_key[stops - sizes] = True
            self.counter.accumulate(tallies, begins_key)
            tallies = tallies[stops - 1]
        readings = self.counter.read(tallies, np.full(len(keys), time, np.float64))
        if None in keys:
            readings[[key is None for key in keys]] = np.nan
        return readings

    @cached_property
    def _unseen(self) -> bytes:
        return np.append(-np.inf, self.counter.empty(1)).tobytes()

    def _entries(self, stored: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
        """Returns all the keys' entries, end to end, and how many each key has."""
        sizes = np.fromiter(map(len, stored), np.int64, len(stored)) // len(self._unseen)
        return np.frombuffer(b"".join(stored)).reshape(-1, 1 + self.counter.width), sizes


def _entry_starts(known: np.ndarray, owners: np.ndarray, earliest_request: int) -> np.ndarray:
    """Returns which of the sorted entries are not merged with the one before."""
    groups = np.where(known < earliest_request, -np.inf, known)
    step = _FINEST_MERGE
    while True:
        begins_entry = np.append(True, (owners[1:] != owners[:-1]) | (groups[1:] != groups[:-1]))
        is_crowded = (np.bincount(owners[begins_entry]) > MOST_ENTRIES)[owners]
        if not is_crowded.any():
            return begins_entry
        groups[is_crowded] = np.floor(groups[is_crowded] / step) * step
        step *= 2


@kernel(reads(types.float64), reads(types.int8, 2), writes(types.float64, 2))
def _fill_tallies(times: np.ndarray, counts: np.ndarray, tallies: np.ndarray) -> None:
    kinds = counts.shape[1]
    for row in range(len(times)):
        is_event = counts[row, 0] > 0
        tallies[row, FIRST] = times[row] if is_event else np.inf
        tallies[row, LAST] = times[row] if is_event else -np.inf
        tallies[row, DECAYED_TO] = -np.inf
        for kind in range(kinds):
            if counts[row, kind]:
                tallies[row, DECAYED_TO] = times[row]
            for column in range(SUMS + kind, tallies.shape[1], kinds):
                tallies[row, column] = counts[row, kind]


@inlined
def _share_left(elapsed: float, half_life: float) -> float:
    return 1.0 if elapsed <= 0 else 2.0 ** (-elapsed / half_life)


@kernel(reads(types.boolean), reads(types.float64), types.float64, writes(types.float64, 2))
def _accumulate(begins_key: np.ndarray, half_lives: np.ndarray, lifetime: float, tallies: np.ndarray) -> None:
    kinds = (tallies.shape[1] - SUMS) // len(half_lives)
    for row in range(1, len(tallies)):
        if begins_key[row]:
            continue
        older, newer = row - 1, row
        if tallies[older, DECAYED_TO] > tallies[newer, DECAYED_TO]:
            older, newer = newer, older
        silence = min(tallies[newer, FIRST], tallies[newer, DECAYED_TO]) - tallies[older, DECAYED_TO]
        if not silence <= lifetime:  # it is infinite or NaN if the older tally is empty
            for column in range(tallies.shape[1]):
                tallies[row, column] = tallies[newer, column]
            continue
        elapsed = tallies[newer, DECAYED_TO] - tallies[older, DECAYED_TO]
        tallies[row, FIRST] = min(tallies[older, FIRST], tallies[newer, FIRST])
        tallies[row, LAST] = max(tallies[older, LAST], tallies[newer, LAST])
        tallies[row, DECAYED_TO] = tallies[newer, DECAYED_TO]
        for index in range(len(half_lives)):
            share = _share_left(elapsed, half_lives[index])
            for column in range(SUMS + index * kinds, SUMS + (index + 1) * kinds):
                tallies[row, column] = tallies[newer, column] + share * tallies[older, column]


@kernel(reads(types.float64, 2), reads(types.float64), reads(types.float64), types.float64, writes(types.float32, 2))
def _read(
    tallies: np.ndarray, times: np.ndarray, half_lives: np.ndarray, lifetime: float, readings: np.ndarray
) -> None:
    kinds = (tallies.shape[1] - SUMS) // len(half_lives)
    for row in range(len(times)):
        elapsed = times[row] - tallies[row, DECAYED_TO]
        is_remembered = elapsed <= lifetime
        was_seen = is_remembered and tallies[row, FIRST] < np.inf
        readings[row, 0] = max(times[row] - tallies[row, FIRST], 0) / HOUR if was_seen else np.nan
        readings[row, 1] = max(times[row] - tallies[row, LAST], 0) / HOUR if was_seen else np.nan
        for index in range(len(half_lives)):
            share = _share_left(elapsed, half_lives[index]) if is_remembered else 0.0
            for column in range(SUMS + index * kinds, SUMS + (index + 1) * kinds):
                readings[row, column - 1] = share * tallies[row, column]
