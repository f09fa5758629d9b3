"""Turns events that have one row for each request into one row for each item."""

from collections.abc import Collection
from dataclasses import replace

from funnelrank.errors import UserError
from funnelrank.recipe.database import Database, SqlColumn, SqlTable
from funnelrank.recipe.matching import tested_column
from funnelrank.recipe.recipe import USUAL_REQUEST, Recipe
from funnelrank.recipe.sections import Item
from funnelrank.recipe.state.value_types import Rows

# The types that the items of delimited text may have, each with the pattern that all of them must match.
_WHOLE = {"BIGINT": r"-?(0|[1-9]\d{0,17})"}
_NUMBERS = _WHOLE | {"DOUBLE": r"-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d+)?"}
_USUAL_SEPARATORS = r"[,;|\s]"


def list_sql(events: SqlTable, name: str, split: str | None, key: str) -> str:
    """Returns SQL for a column as a list, in which a single value is a list of one. It may use `$split`."""
    column = events.find(name)
    if not column:
        raise events.missing_column(name, key)
    if column.type.endswith("]"):
        return column.sql
    events.column(name, key)
    if column.type != "VARCHAR" or not split:
        return f"[{column.sql}]"
    # A list that Python or JSON wrote has brackets and quotes.
    items = f"string_split(nullif(trim({column.sql}, '[] '), ''), $split)"
    if split == " ":  # NumPy pads its numbers to one width
        items = f"list_filter({items}, lambda item: item <> '')"
    return f"list_transform({items}, lambda item: nullif(trim(item, ' \"'''), ''))"


def unrolled(db: Database, events: SqlTable, recipe: Recipe, item: Item) -> SqlTable:
    """Returns a table with a row for each item of each event, in order. Its hidden column `event` has the event's row.

    A null item, such as what follows a last separator, has no row. Events that have no request id get one.
    """
    shown = _list_column(events, str(item.from_), item, "item.from")
    if events.find(item.name) not in (None, shown):
        raise UserError(f'item.name: the events already have a column "{item.name}". Give the item another name.')
    parallel = [_list_column(events, name, item, "item.with") for name in item.with_]
    for name, outcome in recipe.outcomes.items():
        label = events.find(tested_column(events, outcome.column)) if outcome.column else None
        if label and (label.type.endswith("]") or (item.split and _is_delimited(db, events, label, item.split))):
            parallel.append(_list_column(events, label.name, item, f"outcomes.{name}.column"))
    lists = {column: list_sql(events, column.name, item.split, "item") for column in (shown, *parallel)}
    for column in parallel:
        _require_equal_lengths(db, events, lists, shown, column, item.split)
    replaced = []
    for column, sql in lists.items():
        if column.type == "VARCHAR":
            sql = _with_item_type(db, events, sql, item.split, _WHOLE if column == shown else _NUMBERS)
        replaced.append(f"unnest({sql}) AS {column.sql}")
    added = []
    selected = f"* REPLACE ({', '.join(replaced)}), rowid AS event"
    if recipe.request is None and not events.find(USUAL_REQUEST):
        added.append((USUAL_REQUEST, db.unique_name("c")))
        selected += f", (hash({', '.join(column.sql for column in events.columns)}) >> 1)::BIGINT AS {added[0][1]}"
    columns = tuple(replace(column, name=item.name) if column == shown else column for column in events.columns)
    query = f"FROM (SELECT {selected} FROM {events.sql}) WHERE {shown.sql} IS NOT NULL"
    items = db.rewrite(replace(events, columns=columns), query, added, split=item.split)
    if not db.first(f"SELECT 1 FROM {items.sql}"):
        raise UserError(f'{events.origin}: every list in column "{shown.name}" is empty. Check the export.')
    return items


def unrolled_rows(events: Rows, shown: str, parallel: Collection[str]) -> Rows:
    """Returns what `unrolled` makes of posted events. The items keep the name of their list.

    A parallel list of one value has it for every item.
    """
    places = [
        (event, index)
        for event, items in enumerate(events[shown])
        for index, item in enumerate(items or ())
        if item is not None
    ]
    rows = {}
    for name, values in events.items():
        if name == shown or name in parallel:
            rows[name] = [
                values[event][index % len(values[event])] if values[event] else None for event, index in places
            ]
        else:
            rows[name] = [values[event] for event, _ in places]
    return rows


def refuse_wrong_split(db: Database, log: SqlTable, item: Item) -> None:
    """Raises UserError if `split` divided none of the lists, and an unrolled item holds another separator."""
    column = log.column(item.name, "item")
    if column.type != "VARCHAR" or db.value(f"SELECT count(*) > count(DISTINCT event) FROM {log.sql}"):
        return
    unsplit = db.first(
        f"SELECT {column.sql}, regexp_extract({column.sql}, $separators) AS separator FROM {log.sql} "
        "WHERE separator <> '' ORDER BY row",
        separators=_USUAL_SEPARATORS,
    )
    if unsplit:
        text, separator = unsplit
        raise UserError(
            f'item.split: {item.split!r} divides no list in column "{item.from_}", so "{text:.60}" would be one item. '
            f"Set it to the separator of the lists, such as {separator!r}. If each row has one item, remove item.from."
        )


def _list_column(events: SqlTable, name: str, item: Item, key: str) -> SqlColumn:
    """Returns a column that must hold lists, or text that the recipe says how to split."""
    column = events.find(name)
    if not column:
        raise events.missing_column(name, key)
    if not column.type.endswith("]") and not (column.type == "VARCHAR" and item.split):
        cure = "Set item.split to its separator, such as '|'" if column.type == "VARCHAR" else "Name a list"
        raise UserError(f'{events.origin}: column "{name}" holds {column.type}, but {key} needs lists. {cure}.')
    return column


def _is_delimited(db: Database, events: SqlTable, column: SqlColumn, split: str) -> bool:
    query = f"SELECT 1 FROM {events.sql} WHERE contains({column.sql}, $split)"
    return column.type == "VARCHAR" and bool(db.first(query, split=split))


def _require_equal_lengths(
    db: Database, events: SqlTable, lists: dict[SqlColumn, str], shown: SqlColumn, other: SqlColumn, split: str | None
) -> None:
    """Raises UserError if a parallel list has another length than the items. A null list gives nulls."""
    unequal = db.first(
        f"SELECT file, rowid + 1, coalesce(len({lists[shown]}), 0) AS items, len({lists[other]}) AS others "
        f"FROM {events.sql} WHERE items <> others ORDER BY rowid",
        split=split,
    )
    if unequal:
        file, row, items, others = unequal
        raise UserError(
            f'{events.files[file].name}: in row {row:,} of the data, "{shown.name}" has {items} items and '
            f'"{other.name}" has {others}. Give a parallel list one value for each item.'
        )


def _with_item_type(db: Database, events: SqlTable, sql: str, split: str | None, types: dict[str, str]) -> str:
    """Returns SQL for lists of text as the first of the types that takes every item, or else as they are."""
    items = f"(SELECT unnest({sql}) AS item FROM {events.sql})"
    for sql_type, pattern in types.items():
        if not db.first(f"FROM {items} WHERE NOT regexp_full_match(item, '{pattern}')", split=split):
            return f"{sql}::{sql_type}[]"
    return sql
