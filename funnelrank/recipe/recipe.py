"""Defines the recipe file's schema: which tables there are, and how they make one log."""

import re
from datetime import datetime, timedelta
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from funnelrank.errors import did_you_mean
from funnelrank.job.durations import Duration
from funnelrank.job.section import Mistake, Name, OneOrMore, Section, short_for
from funnelrank.job.sources import PathText
from funnelrank.recipe.sections import CounterSpec, Files, HistorySpec, Item, Join, Outcome, SplitSpec, TableFiles
from funnelrank.recipe.values import FalseForNone, Names, parse_memory, parse_time

USUAL_REQUEST = "request_id"
_USUAL_DELAY = timedelta(minutes=1)


def _tested_column(condition: str) -> str:
    return re.split("[<>=!]", condition)[0].strip()


class Recipe(Section):
    events: TableFiles
    """The table of impressions. Each of its rows becomes one row of the log, or one for each item of `item.from`. A
    repeated row counts once."""
    time: Name | None = None
    """The column with each event's time. The log gains the columns `hour` (0 to 23) and `weekday` (Monday is 1), in
    UTC. Without `time` there can be no outcomes, histories or daily partitions, and rows are held out at random."""
    request: Names | None = None
    """The column or columns that identify a request. A request's rows stay adjacent, in the part and the day where it
    began. A request that lasts over a day is an error. Default: `request_id`, if that column exists."""
    user: Name | None = None
    """The column with the user's id. It turns on the user's default counters."""
    item: Annotated[Item, short_for("name")] | None = None
    """The column with the ranked item's id, or the list that it comes from. It turns on the item's default counters."""
    join: Annotated[list[Join], OneOrMore] = Field(default_factory=list)
    """Tables whose columns are added to the events. Joins come first, so outcomes and histories can use the joined
    columns."""
    outcomes: dict[Name, Outcome] = Field(default_factory=dict)
    """Labels, such as clicks and orders, by name."""
    until: Annotated[datetime, BeforeValidator(parse_time)] | None = None
    """The date or time up to which the outcome tables are complete. A label whose window ends later is null. Default:
    for each outcome, the last time in its table or in the events, whichever is later, apart from stray times."""
    histories: dict[Name, HistorySpec] = Field(default_factory=dict)
    """Lists of earlier items, such as a user's last clicks, by name."""
    counters: Annotated[list[Annotated[CounterSpec, short_for("by")]], OneOrMore, FalseForNone] | None = None
    """More counters, such as `[author, [user_id, category]]`. One with the key of a default counter replaces it.
    `false` turns the defaults off. Default: counters for `item`, for `user`, and for the two together."""
    ages: Names = Field(default_factory=list)
    """Columns of times, such as `published_at`. Each adds `hours_since_COLUMN`."""
    list_features: bool | Names = False
    """Adds each request's size, and the ranks within it of the item's counters and of the ages. A list of numeric
    columns ranks those too. Use it only if your service scores the same lists that it logs."""
    delay: Duration | None = None
    """How long your service takes to learn of an event or an outcome. Until then, no counter or history has it.
    Default: `1m` if there are counters, and otherwise `0s`."""
    split: SplitSpec = SplitSpec(valid=0.1, test=0.1)
    """Which of the latest rows go to `valid` and `test`. `{}` holds nothing out. Default: `{valid: 0.1, test: 0.1}`."""
    period: Literal["day", "hour"] = "day"
    """What one partition of the log covers. With `hour`, each day's folder has folders such as `hour=07`, and `cycle`
    makes a model for each."""
    out: PathText
    """The folder or `s3://` URI to write to. It must be new, empty, or an earlier output of `prepare`, which is
    replaced or continued with the new days."""
    memory: Annotated[int, BeforeValidator(parse_memory, json_schema_input_type=str)] | None = None
    """The memory that the process may use, such as `2GB`. The minimum is `1GB`. Default: the machine's or the
    container's memory."""

    @property
    def tables(self) -> dict[str, Files]:
        """Returns every table that the recipe reads, by its key in the recipe."""
        joins = {f"join.{index}.table": join.table for index, join in enumerate(self.join)}
        outcomes = {f"outcomes.{name}.table": outcome.table for name, outcome in self.outcomes.items() if outcome.table}
        return {"events": self.events, **joins, **outcomes}

    @property
    def counter_specs(self) -> list[CounterSpec]:
        """Returns the default counters and the listed ones.

        The user's own counter has no rates. They say nothing of which item to prefer, and they rise just after an
        outcome, which misleads every metric that compares a user's rows.
        """
        if self.counters == []:
            return []
        specs = []
        if self.item:
            specs.append(CounterSpec(by=[self.item.name]))
        if self.user:
            specs.append(CounterSpec(by=[self.user], outcomes=[]))
        if self.user and self.item:
            specs.append(CounterSpec(by=[self.user, self.item.name]))
        by_key = {frozenset(name.lower() for name in spec.by): spec for spec in [*specs, *(self.counters or [])]}
        return list(by_key.values())

    @property
    def is_continued(self) -> bool:
        """Tells whether a second `prepare` goes on from the state, and does not replace the log."""
        return bool(self.user or self.item or self.counters)

    @property
    def wait(self) -> timedelta:
        """Returns `delay`, or its default."""
        if self.delay is not None:
            return self.delay
        return _USUAL_DELAY if self.counter_specs else timedelta()

    @property
    def id_columns(self) -> list[str]:
        """Returns the log's columns that rows are matched or grouped by, and those that histories list."""
        return [*self._key_columns, *(history.of for history in self.histories.values())]

    @property
    def _key_columns(self) -> list[str]:
        keyed: list[Join | Outcome | HistorySpec] = [*self.join, *self.outcomes.values(), *self.histories.values()]
        names = [name for name in (self.user, self.item and self.item.name) if name]
        for section in (*keyed, *self.counter_specs):
            names += section.by
        return names + (self.request or [])

    @model_validator(mode="after")
    def _check(self) -> Self:
        timed = {
            "outcomes": any(outcome.table for outcome in self.outcomes.values()),
            "counters": self.counter_specs,
            "ages": self.ages,
            "period: hour": self.period == "hour",
            "histories": self.histories,
            "a join with as_of": any(join.as_of for join in self.join),
            "a split by dates": any(isinstance(boundary, datetime) for boundary in (self.split.valid, self.split.test)),
        }
        needed_by = [key for key, is_used in timed.items() if is_used]
        if needed_by and not self.time:
            raise Mistake("time", f"is needed by {needed_by[0]}. Name the column with each event's time.")
        if self.until and not timed["outcomes"]:
            raise Mistake("until", "would be ignored: there are no outcomes from a table. Remove it.")
        for name, outcome in self.outcomes.items():
            if outcome.in_ and not self.item:
                raise Mistake("item", f"is needed by outcomes.{name}.in. Name the item's column, or its list.")
        self._check_counters()
        for name, history in self.histories.items():
            self._check_history(f"histories.{name}", history)
        return self

    @property
    def label_columns(self) -> dict[str, str]:
        """Returns the name of the outcome that each label, or each column that one is read from, belongs to."""
        labels: dict[str, str] = {}
        for name, outcome in self.outcomes.items():
            source = outcome.in_ or _tested_column(outcome.column or name)
            labels |= dict.fromkeys([name, source, f"{name}_{outcome.sum}" if outcome.sum else name], name)
        return {label.lower(): name for label, name in labels.items()}

    def _check_counters(self) -> None:
        """Raises Mistake if a counter or a rank would read a label, or a counter names no outcome."""
        for spec in self.counter_specs:
            for name in spec.outcomes or []:
                if name not in self.outcomes:
                    raise Mistake("counters", f'"{name}" is not an outcome. {did_you_mean(name, self.outcomes)}')
        read = {name: "counters" for spec in self.counter_specs for name in spec.by}
        if isinstance(self.list_features, list):
            read |= dict.fromkeys(self.list_features, "list_features")
        for name, key in read.items():
            if name.lower() in self.label_columns:
                raise Mistake(key, f'reads the label "{name}", which is not known at ranking time. Remove it.')

    def _check_history(self, key: str, history: HistorySpec) -> None:
        """Raises Mistake if the history could leak a label. It also respells `when` as the outcome that it names."""
        outcomes = {name.lower(): name for name in self.outcomes}
        labels = {label: name for label, name in self.label_columns.items() if self.outcomes[name].table}
        read = [history.of, *history.by]
        outcome_name = outcomes.get((history.when or "").lower())
        if outcome_name:
            history.when = outcome_name
            if history.time:
                raise Mistake(f"{key}.time", "would be ignored, because the outcome's time is used. Remove it.")
        elif history.when:
            read.append(_tested_column(history.when))
        for column in read:
            outcome_name = labels.get(column.strip().lower())
            if outcome_name:
                raise Mistake(
                    key,
                    f'reads the label "{column.strip()}", which is not known until its window closes. To list the '
                    f"events that had this outcome, set `when: {outcome_name}`.",
                )
        # Only a key is certain to be known when the event happens. Any other column may be a label.
        key_columns = {name.lower() for name in self._key_columns}
        unsure = []
        if history.of.lower() not in key_columns:
            unsure.append(history.of)
        if history.when and history.when not in self.outcomes:
            unsure.append(history.when)
        if history.when in self.outcomes and not self.outcomes[history.when].table and not self.wait:
            unsure.append(history.when)
        if unsure and not history.time and history.delay is None and self.delay is None:
            by_time = "" if history.when in self.outcomes else ", or the column with its time, as in `time: clicked_at`"
            raise Mistake(
                key,
                f'must say when "{unsure[-1]}" becomes known, or a value that arrives after its event, such as a '
                "click, would leak into the next rows. Set `delay: 0s` if it is known at the event's time, as an item "
                f"id or a rating is. Otherwise set the longest wait, as in `delay: 30m`{by_time}.",
            )
