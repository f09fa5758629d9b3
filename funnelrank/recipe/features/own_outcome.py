"""Labels each event with an outcome that its own row holds. The two become known together."""

import re
from dataclasses import dataclass, replace

from funnelrank.errors import UserError
from funnelrank.recipe.database import Database, SqlTable
from funnelrank.recipe.features.outcome import OutcomeLabels
from funnelrank.recipe.matching import Condition, as_text, condition_sql, ids_as_text, tested_column
from funnelrank.recipe.precision import Precision
from funnelrank.recipe.recipe import Recipe
from funnelrank.recipe.state.description import StateDescription
from funnelrank.recipe.state.value_types import Rows, ValueType
from funnelrank.recipe.unrolling import list_sql


def add_own_outcomes(
    db: Database, log: SqlTable, recipe: Recipe, past: StateDescription | None
) -> tuple[SqlTable, dict[str, OutcomeLabels]]:
    """Returns the log with the labels of the outcomes that have no table, and a description of each.

    A list that `in` names leaves the log, and so does a column whose name its outcome takes.
    """
    outcomes = {}
    for name, outcome in recipe.outcomes.items():
        if outcome.table:
            continue
        key = f"outcomes.{name}"
        source = outcome.in_ or tested_column(log, str(outcome.column))
        if log.find(name) not in (None, log.find(source)):
            raise UserError(f'{key}: the events already have a column "{name}". Give the outcome another name.')
        compared = None
        if outcome.column:
            test, compared = condition_sql(log, outcome.column, f"{key}.column")
        else:
            test = _membership_sql(db, log, recipe, source, f"{key}.in")
        label, happened_at = db.unique_name("c"), db.unique_name("c")
        log = db.rewrite(
            log,
            f"SELECT *, ({test})::TINYINT AS {label}, CASE WHEN {label} = 1 THEN time END AS {happened_at} "
            f"FROM {log.sql}",
            [(name, label)],
            compared=compared,
            split=recipe.item and recipe.item.split,
        )
        count = db.value(f"SELECT count(*) FILTER ({label} = 1) FROM {log.sql}")
        happened_before = past and any(file.positives[name] for file in past.log)
        if outcome.in_ and not count and not happened_before:
            _refuse_unmatched_lists(db, log, recipe, source, f"{key}.in")
        summary = {"rows": count, "credited": count, "until": None}
        outcomes[name] = OutcomeLabels([name], label, happened_at, Precision(), summary)
    labels = {outcome.label for outcome in outcomes.values()}
    sources = {log.find(recipe.outcomes[name].in_ or name) for name in outcomes} | set(map(log.find, outcomes))
    kept = tuple(column for column in log.columns if column.sql in labels or column not in sources)
    return replace(log, columns=kept), outcomes


@dataclass(frozen=True)
class LiveOwnOutcome:
    """Labels posted events. Without a `condition`, the `source` lists the items that had the outcome."""

    source: str
    condition: Condition | None
    item: str | None

    @property
    def reads(self) -> list[str]:
        return [self.source] if self.condition or not self.item else [self.source, self.item]

    def labels(self, rows: Rows, types: dict[str, ValueType]) -> list[int | None]:
        if self.condition:
            is_met = self.condition.test(rows[self.source], types[self.source])
            return [None if happened is None else int(happened) for happened in is_met]
        assert self.item
        items, lists = rows[self.item], rows[self.source]
        if types[self.item].kind != types[self.source].kind:
            decimals = r"\.0+$" if types[self.item].kind != "text" else "$"
            items = ids_as_text(items)
            lists = [[re.sub(decimals, "", text) for text in ids_as_text(chosen or []) if text] for chosen in lists]
        return [int(item is not None and item in (chosen or ())) for item, chosen in zip(items, lists, strict=True)]


def _membership_sql(db: Database, log: SqlTable, recipe: Recipe, source: str, key: str) -> str:
    """Returns the SQL condition that the row's item is in the list. A null list is empty."""
    assert recipe.item
    item = log.column(recipe.item.name, "item")
    chosen = list_sql(log, source, recipe.item.split, key)
    listed = log.find(source)
    assert listed
    if listed.type == "VARCHAR" and item.is_number:
        _require_split(db, log, chosen, source, recipe.item.split)
    member = replace(listed, sql="member", type=listed.type.partition("[")[0])
    if member.is_number and item.is_number:
        return f"coalesce(list_contains({chosen}, {item.sql}), false)"
    # pandas writes the id 7 as 7.0 in a column that has nulls.
    as_id = r"regexp_replace(member::VARCHAR, '\.0+$', '')" if item.is_number else as_text(member)
    return f"coalesce(list_contains(list_transform({chosen}, lambda member: {as_id}), {as_text(item)}), false)"


def _refuse_unmatched_lists(db: Database, log: SqlTable, recipe: Recipe, source: str, key: str) -> None:
    """Raises UserError, with an example from each side, if any of the lists that matched nothing has an item."""
    assert recipe.item
    item = log.column(recipe.item.name, "item")
    chosen = list_sql(log, source, recipe.item.split, key)
    example = db.first(
        f"SELECT coalesce({item.sql}::VARCHAR, ''), member::VARCHAR FROM (SELECT row, {item.sql}, unnest({chosen}) AS "
        f"member FROM {log.sql}) WHERE member::VARCHAR NOT IN ('', '[]', 'nan') ORDER BY row",
        split=recipe.item.split,
    )
    if example:
        shown, listed = example
        raise UserError(
            f'{key}: no list in column "{source}" holds an item that was shown, so every label would be 0. For '
            f'example, a row shows "{shown:.60}" and its list has "{listed:.60}". Set item.split to the separator of '
            "the lists, and check that both columns hold the same ids."
        )


def _require_split(db: Database, log: SqlTable, chosen: str, source: str, split: str | None) -> None:
    """Raises UserError if the items are numbers and the list has other text, which would silently match nothing."""
    misfit = db.first(
        f"FROM (SELECT unnest({chosen}) AS item FROM {log.sql}) WHERE item <> '' AND TRY_CAST(item AS HUGEINT) IS NULL",
        split=split,
    )
    if misfit:
        raise UserError(
            f'{log.origin}: column "{source}" holds "{misfit[0]:.60}", but the items are numbers. Set item.split to '
            "the separator of its lists."
        )
