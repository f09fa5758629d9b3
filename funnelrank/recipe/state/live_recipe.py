"""Puts together the online forms of a recipe's features, for one generation of a store."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import pyarrow as pa

from funnelrank.errors import UserError
from funnelrank.recipe.database import folded
from funnelrank.recipe.features.age import age_column
from funnelrank.recipe.features.clock import clock_names
from funnelrank.recipe.features.counter import LiveCounter, counters_of
from funnelrank.recipe.features.history import LiveHistory
from funnelrank.recipe.features.join import LiveJoin
from funnelrank.recipe.features.outcome import LiveOutcome
from funnelrank.recipe.features.own_outcome import LiveOwnOutcome
from funnelrank.recipe.features.ranks import SIZE_COLUMN, rank_column
from funnelrank.recipe.matching import Condition
from funnelrank.recipe.precision import Precision
from funnelrank.recipe.sections import Files
from funnelrank.recipe.state.keys import KeyColumns, MatchedKeys, generation_prefix
from funnelrank.recipe.state.layout import StateLayout
from funnelrank.recipe.state.raw_tables import ROW_ID, RawTable
from funnelrank.recipe.state.value_types import ValueType, microseconds
from funnelrank.recipe.values import MICROSECOND

_INTEGER = ValueType("integer")
_COMPUTED = ValueType("number", is_float32=True)
_COMPARABLE = ("integer", "number", "text")


class LiveRecipe:
    """Making one raises `UserError` if a feature cannot be computed exactly. Columns go by their folded names."""

    def __init__(self, layout: StateLayout, generation: bytes) -> None:
        description = layout.description
        recipe = description.recipe
        self.layout = layout
        self.generation = generation
        self.prefix = generation_prefix(generation)
        self.time = folded(str(recipe.time))
        self.delay = recipe.wait // MICROSECOND
        self.precision = Precision(round(description.event_precision * 1e6) * MICROSECOND, recipe.events.zone)
        self.item = folded(recipe.item.name) if recipe.item else None
        self.shown = folded(recipe.item.from_) if recipe.item and recipe.item.from_ else None
        self.parallel: list[str] = []
        """With `shown`, the events' lists that have a value for each item."""
        self.may_be_single: list[str] = []
        """Those that are text with an outcome, which may also be one value for the whole event."""
        self.posted_types = self._raw_types("events")
        self.types = dict(self.posted_types)
        """Of the log's columns."""
        self.sources: dict[str, tuple[str, ...]] = {self.time: ()}
        """For each column that is computed for a request, the columns that it is computed from."""
        self.tables: dict[str, RawTable] = {}
        """By their keys in the recipe."""
        self._add_lists()
        logged = (layout.types["events"].keys() - {self.shown}) | {self.item}
        self.clock = clock_names([name for name in logged if name])
        for name in self.clock:
            self._add_column(name, _INTEGER, ())
        self.joins = [self._join(index) for index in range(len(recipe.join))]
        self.own_outcomes = {
            name: self._own_outcome(name) for name, outcome in recipe.outcomes.items() if not outcome.table
        }
        self.label_types = {folded(name): _INTEGER for name in self.own_outcomes}
        self.histories = [self._history(index, name) for index, name in enumerate(recipe.histories)]
        self.counters = self._counters()
        self.ages = {folded(age_column(name)): folded(name) for name in recipe.ages}
        self.ranks = {folded(rank_column(name)): folded(name) for name in description.ranked}
        for name, source in (self.ages | self.ranks).items():
            self._require_type(source, "ages" if name in self.ages else "list_features")
            self._add_column(name, _COMPUTED, (source,))
        if recipe.list_features:
            self._add_column(SIZE_COLUMN, _COMPUTED, ())
        self.outcomes: dict[str, LiveOutcome] = {}
        """Those from a table that a counter or a history needs."""
        for index, name in enumerate(recipe.outcomes):
            if name not in self.own_outcomes:
                self._add_outcome(index, name)
        self._add_events()

    @property
    def open_from(self) -> int:
        """The state has all the rows before this time, and a posted one is ignored."""
        description = self.layout.description
        return microseconds(description.open_from) + (description.open_from < description.end)

    @property
    def join_names(self) -> dict[str, int]:
        """The join that each name stands for. A table's own name comes first, unless another table has it too."""
        names = [join.name for join in self.layout.description.joins]
        own = {name: index for index, name in enumerate(names) if names.count(name) == 1}
        return own | {f"join.{index}": index for index in range(len(names))}

    def closure(self, columns: Iterable[str], given: Collection[str] = ()) -> set[str]:
        """Returns the columns and all that they are computed from, without looking behind the `given` ones."""
        found = set()
        for name in columns:
            found |= {name} if name in given else {name, *self.closure(self.sources.get(name, ()), given)}
        return found

    def _raw_types(self, key: str) -> dict[str, ValueType]:
        return {name: value_type for name, value_type in self.layout.types[key].items() if value_type}

    def _add_column(self, name: str, value_type: ValueType, sources: Iterable[str]) -> None:
        self.types[name] = value_type
        self.sources[name] = tuple(sources)

    def _require_type(self, name: str, key: str, types: Mapping[str, ValueType] | None = None) -> ValueType:
        value_type = (self.types if types is None else types).get(name)
        if not value_type:
            raise UserError(
                f'{self.layout.origin}: the recipe\'s {key} reads the column "{name}", which a server cannot keep. '
                "Make it a column of numbers, text or times in the raw table, or serve without a state."
            )
        return value_type

    def _condition(self, text: str, key: str, types: Mapping[str, ValueType]) -> Condition:
        condition = Condition.parse(text, types)
        can_be_tested = {name: kept for name, kept in types.items() if kept.kind not in ("time", "date")}
        self._require_type(condition.column, key, can_be_tested)
        return condition

    def _key(self, kind: bytes, index: int, names: Iterable[str], key: str) -> KeyColumns:
        columns = [folded(name) for name in names]
        for name in columns:
            self._require_type(name, key)
        return KeyColumns(self.prefix + kind + b"%d" % index, columns)

    def _matched_keys(self, kind: bytes, index: int, by: Mapping[str, str], key: str) -> MatchedKeys:
        of_events = self._key(kind, index, by, key)
        table_types = self._raw_types(key)
        names = [folded(name) for name in by.values()]
        differing = {}
        for left, right in zip(of_events.names, names, strict=True):
            kinds = {self.types[left].kind, self._require_type(right, key, table_types).kind}
            if len(kinds) > 1 and not kinds.issubset(_COMPARABLE):
                raise UserError(
                    f'{self.layout.origin}: {key} matches "{left}" with "{right}", whose types a server cannot '
                    "compare. Give the two columns one type, or serve without a state."
                )
            if len(kinds) > 1:
                differing[left] = right
        of_table = KeyColumns(of_events.prefix, names, list(differing.values()))
        return MatchedKeys(replace(of_events, as_text=list(differing)), of_table)

    def _add_table(
        self, key: str, types: dict[str, ValueType], read: Iterable[str], ids: Iterable[str], times: Iterable[str]
    ) -> None:
        """Describes a raw table. Its first time may not be null, and neither may a joined table's ids."""
        recipe = self.layout.description.recipe
        files: Files = recipe.tables[key]
        timed = list(times)
        for name in types.keys() & {*timed, *map(folded, recipe.ages)}:
            types[name] = replace(types[name], zone=files.zone, time_format=files.time_format)
        when = self._condition(files.when, f"{key}.when", types) if files.when else None
        never_null = [*timed[:1], *(ids if key.startswith("join.") else ())]
        required = list(dict.fromkeys([*timed, *ids, *read]))
        self.tables[key] = RawTable(types, required, timed[0] if timed else "", list(ids), never_null, when)

    def _add_lists(self) -> None:
        """Gives the events' lists their posted types, and the log's columns the types of their items."""
        description = self.layout.description
        item = description.recipe.item
        if not item or not self.shown:
            return
        logged = {folded(name): arrow_type for name, arrow_type in description.columns.items()}
        lists = {self.shown: folded(item.name)} | {name: name for name in map(folded, item.with_)}
        item_types = {}
        for name, in_log in lists.items():
            raw = self.posted_types.get(name)
            item_types[name] = raw if not raw or raw.is_list else ValueType.of(pa.type_for_alias(logged[in_log]))
        for outcome in description.recipe.outcomes.values():
            condition = Condition.parse(outcome.column or "", self.posted_types)
            raw = self.posted_types.get(condition.column)
            if raw and raw.is_list:
                item_types.setdefault(condition.column, raw)
            elif raw and raw.kind == "text" and item.split and condition.column not in item_types:
                item_types[condition.column] = raw if condition.number is None else ValueType("number")
                self.may_be_single.append(condition.column)
        for name, item_type in item_types.items():
            self.types.pop(name, None)
            if item_type:
                self.posted_types[name] = replace(item_type, is_list=True, split=item.split)
                self.types[lists.get(name, name)] = item_type.item
        self.parallel = [name for name in item_types if name != self.shown]

    def _join(self, index: int) -> LiveJoin:
        join, stored = self.layout.description.recipe.join[index], self.layout.description.joins[index]
        key = f"join.{index}.table"
        keys = self._matched_keys(b"j", index, join.by, key)
        types = self._raw_types(key)
        columns = {folded(name): folded(added) for name, added in stored.columns.items() if folded(name) in types}
        for name, added in columns.items():
            self._add_column(added, types[name], keys.of_events.names)
        as_of, valid_to = (folded(name) if name else None for name in (join.as_of, join.valid_to))
        self._add_table(key, types, columns, keys.of_table.names, filter(None, (as_of, valid_to)))
        return LiveJoin(keys, columns, as_of, valid_to, stored.end_included, join.table.zone)

    def _own_outcome(self, name: str) -> LiveOwnOutcome:
        recipe = self.layout.description.recipe
        outcome = recipe.outcomes[name]
        if outcome.column:
            condition = self._condition(outcome.column, f"outcomes.{name}", self.types)
            return LiveOwnOutcome(condition.column, condition, None)
        assert recipe.item and self.item
        source = folded(str(outcome.in_))
        raw = self._require_type(source, f"outcomes.{name}", self.posted_types)
        item_type = self._require_type(self.item, "item")
        is_delimited = raw.kind == "text" and not raw.is_list
        listed = replace(item_type if is_delimited else raw, is_list=True, split=recipe.item.split or "")
        self.types[source] = self.posted_types[source] = listed
        return LiveOwnOutcome(source, None, self.item)

    def _history(self, index: int, name: str) -> LiveHistory:
        description = self.layout.description
        history = description.recipe.histories[name]
        key = f"histories.{name}"
        types = self.types | self.label_types
        owner = self._key(b"h", index, history.by, key)
        listed = self._require_type(folded(history.of), key, types)
        self._add_column(folded(name), replace(listed, is_list=True), owner.names)
        is_from_a_table = history.when in description.recipe.outcomes and history.when not in self.own_outcomes
        return LiveHistory(
            name=folded(name),
            key=owner,
            of=folded(history.of),
            length=history.length,
            delay=self.delay if history.delay is None else history.delay // MICROSECOND,
            precision=description.history_precisions[name],
            time=folded(history.time) if history.time else None,
            condition=self._condition(history.when, key, types) if history.when and not is_from_a_table else None,
            outcome=history.when if is_from_a_table else None,
        )

    def _counters(self) -> list[LiveCounter]:
        counters = []
        for index, counter in enumerate(counters_of(self.layout.description.recipe)):
            key = self._key(b"c", index, counter.by, "counters")
            for name in [*counter.count_columns, *counter.rate_columns] if counter.by else []:
                self._add_column(folded(name), _COMPUTED, key.names)
            counters.append(LiveCounter(counter, key))
        return counters

    def _add_outcome(self, index: int, name: str) -> None:
        description = self.layout.description
        outcome = description.recipe.outcomes[name]
        key = f"outcomes.{name}.table"
        keys = self._matched_keys(b"o", index, outcome.by, key)
        time = folded(str(outcome.time))
        self._add_table(key, self._raw_types(key), (), keys.of_table.names, [time])
        needs = [live.key.names for live in self.counters if name in live.counter.outcomes]
        needs += [[*history.key.names, history.of] for history in self.histories if history.outcome == name]
        if needs:
            carried = sorted({column for columns in needs for column in columns}) or [self.time]
            within = outcome.within // MICROSECOND
            self.outcomes[name] = LiveOutcome(keys, time, within, description.precisions[name], carried)

    def _add_events(self) -> None:
        """Finds the log's columns that a posted event must yield, and the raw ones that those come from."""
        keyed: list[LiveCounter | LiveHistory] = [*self.counters, *self.histories]
        ids = {name for feature in keyed for name in feature.key.names} | {history.of for history in self.histories}
        ids |= {name for outcome in self.outcomes.values() for name in outcome.keys.of_events.names}
        times = [self.time, *(history.time for history in self.histories if history.time)]
        tested = [history.condition.column for history in self.histories if history.condition]
        if not keyed:
            self.own_outcomes = {}
        labelled_by = [name for outcome in self.own_outcomes.values() for name in outcome.reads]
        self.needed = self.closure([*ids, *times, *tested, *labelled_by])
        as_posted = {self.item: self.shown} if self.item and self.shown else {}

        def raw(names: Iterable[str]) -> list[str]:
            return sorted({as_posted.get(name, name) for name in names} & self.posted_types.keys())

        read = raw([*self.needed, *as_posted])
        if self.layout.description.recipe.events.repeats == "keep" and keyed:
            read.append(ROW_ID)
        types = self.posted_types | {ROW_ID: ValueType("text")}
        self._add_table("events", types, read, raw(self.closure(ids)), [name for name in times if name in types])
