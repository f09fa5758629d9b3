"""Turns a state's files into the keys of a new generation, as `prepare` would go on from them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from funnelrank.recipe.database import folded
from funnelrank.recipe.state.changes import Changes
from funnelrank.recipe.state.description import history_file, updates_file
from funnelrank.recipe.state.intake import CounterUpdates, take_in
from funnelrank.recipe.state.keys import KeyColumns
from funnelrank.recipe.state.live_recipe import LiveRecipe
from funnelrank.recipe.state.posting import mark_as_prepared
from funnelrank.recipe.state.reading import count_columns, key_columns, stored_rows, tallies_in
from funnelrank.recipe.state.store import Store
from funnelrank.recipe.state.value_types import microseconds
from funnelrank.storage import Location

_KEYS_AT_ONCE = 10_000  # so that no write holds the store for long
_EVENTS_AT_ONCE = 2000
_IS_SETTLED = [("is_settled", "=", True)]


@dataclass(frozen=True)
class _InTimeOrder:
    rows: pa.Table
    order: np.ndarray
    times: np.ndarray

    @classmethod
    def of(cls, rows: pa.Table, time: str) -> "_InTimeOrder":
        column = next(name for name in rows.column_names if folded(name) == time)
        timed = rows.filter(rows[column].is_valid()).combine_chunks()
        times = timed[column].cast(pa.int64()).to_numpy()
        order = np.argsort(times, kind="stable")
        return cls(timed, order, times[order])

    def between(self, start: int, stop: int) -> pa.Table:
        first, last = np.searchsorted(self.times, [start, stop])
        return self.rows.take(self.order[first:last])


@dataclass(frozen=True)
class GenerationWriter:
    state: Location
    recipe: LiveRecipe
    store: Store
    write: Callable[[Changes], None]

    def fill(self) -> None:
        """Writes what is settled, and then takes in the rows that are not."""
        recipe, description = self.recipe, self.recipe.layout.description
        settled = microseconds(description.settled_before)
        for index, join in enumerate(recipe.joins):
            key = f"join.{index}.table"
            for rows in self._batches(description.tables[key].file):
                with self._changing(settled) as changes:
                    join.update(recipe.tables[key].from_arrow(rows), changes, microseconds(description.end))
        for index, history in enumerate(recipe.histories):
            for rows in self._batches(history_file(index)):
                rows = rows.filter(rows["is_settled"])
                items = recipe.types[history.name].item.from_arrow(rows["item"])
                known = rows["known"].cast(pa.int64()).to_pylist()
                updates = zip(self._keys(history.key, rows), known, items, [1] * len(rows), strict=True)
                with self._changing(settled) as changes:
                    history.update(updates, changes)
        for live, stored in zip(recipe.counters, description.counters, strict=True):
            for segment in stored.segments:
                for rows in self._batches(segment.file):
                    with self._changing(settled) as changes:
                        live.replace(self._keys(live.key, rows), tallies_in(rows), changes)
        if recipe.counters or recipe.histories:
            self._take_in_open_rows()

    def _take_in_open_rows(self) -> None:
        """Goes through the rows in the order of time, since a counter forgets a key in what seems to be a silence."""
        recipe = self.recipe
        events = self._open_rows("events")
        outcomes = {name: self._open_rows(f"outcomes.{name}.table") for name in recipe.outcomes}
        settled_updates = []
        for index in range(len(recipe.counters)):
            file = self.state / updates_file(index)
            with file.error_context("be read"):
                settled = pq.read_table(file.path, filesystem=file.filesystem, partitioning=None, filters=_IS_SETTLED)
            settled_updates.append(_InTimeOrder.of(settled, "happened"))
        times = np.sort(np.concatenate([rows.times for rows in (events, *outcomes.values(), *settled_updates)]))
        starts = np.unique(times[::_EVENTS_AT_ONCE]).tolist()
        end = microseconds(recipe.layout.description.end)
        for start, stop in zip(starts, [*starts[1:], 2**63 - 1], strict=False):
            with self._changing(min(start, end)) as changes:
                changes.advance(min(stop, end))
                new_events = recipe.tables["events"].from_arrow(events.between(start, stop))
                mark_as_prepared(recipe, "events", new_events, changes)
                new_outcomes = {}
                for name, rows in outcomes.items():
                    key = f"outcomes.{name}.table"
                    new_outcomes[name] = recipe.tables[key].from_arrow(rows.between(start, stop))
                    mark_as_prepared(recipe, key, new_outcomes[name], changes)
                updates = [
                    self._updates(index, rows.between(start, stop)) for index, rows in enumerate(settled_updates)
                ]
                take_in(recipe, new_events, new_outcomes, changes, updates)

    def _updates(self, index: int, rows: pa.Table) -> CounterUpdates:
        live = self.recipe.counters[index]
        counts = np.column_stack([rows[name].to_numpy() for name in count_columns(live.counter)])
        happened, known = (rows[name].cast(pa.int64()).to_numpy() for name in ("happened", "known"))
        updates = CounterUpdates()
        updates.add(self._keys(live.key, rows), known.astype(np.float64), live.counter.tallies_of(happened, counts))
        return updates

    def _keys(self, key: KeyColumns, rows: pa.RecordBatch | pa.Table) -> list[bytes | None]:
        names = zip(key.names, key_columns(len(key.names)), strict=True)
        return key.pack({name: self.recipe.types[name].from_arrow(rows[stored]) for name, stored in names})

    def _open_rows(self, key: str) -> _InTimeOrder:
        table = self.recipe.tables[key]
        stored = self.recipe.layout.description.tables[key]
        columns = [name for name in stored.columns if folded(name) in table.required]
        file = self.state / stored.file
        with file.error_context("be read"), pq.ParquetFile(file.path, filesystem=file.filesystem) as parquet:
            return _InTimeOrder.of(parquet.read(columns), table.time)

    def _batches(self, name: str) -> Iterator[pa.RecordBatch]:
        for rows in stored_rows(self.state / name):
            for start in range(0, len(rows), _KEYS_AT_ONCE):
                yield rows.slice(start, _KEYS_AT_ONCE)

    @contextmanager
    def _changing(self, clock: int) -> Iterator[Changes]:
        changes = Changes(self.store, clock)
        yield changes
        self.write(changes)
