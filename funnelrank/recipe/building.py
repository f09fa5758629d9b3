"""Builds a log and its state: from the start, or by going on from the state that `out` holds."""

import logging
from dataclasses import asdict
from itertools import zip_longest
from typing import Any

import pyarrow as pa

from funnelrank.errors import UserError
from funnelrank.recipe.computed import ComputedColumns
from funnelrank.recipe.connection import scratch_database
from funnelrank.recipe.layout import Boundaries, LogLayout, SettledDay, settled_days
from funnelrank.recipe.loading import list_table
from funnelrank.recipe.output import StagedOutput, drafting, finish_interrupted, require_replaceable
from funnelrank.recipe.rebuilding import ReplacedLog
from funnelrank.recipe.recipe import Recipe
from funnelrank.recipe.saving import StateWriter, event_precision, find_horizon
from funnelrank.recipe.sources import CannotContinue, Sources, Stamps
from funnelrank.recipe.splitting import describe_parts, in_order, with_parts
from funnelrank.recipe.state.description import DESCRIPTION, STATE, LogFile, StateDescription, definitions_of
from funnelrank.recipe.state.reading import stored_rows
from funnelrank.recipe.steps import FollowedRecipe, follow_recipe
from funnelrank.recipe.writing import LogRows, write_pieces
from funnelrank.storage import Location, locate

logger = logging.getLogger(__name__)


def build_log(recipe: Recipe) -> dict[str, Any]:
    """Writes the log, and returns what `funnelrank.prepare` does."""
    out = locate(recipe.out)
    inputs = {key: list_table(files, key) for key, files in recipe.tables.items()}
    require_replaceable(out, [file for files in inputs.values() for file in files])
    stamps = {key: {str(file): str(file.stamp()) for file in files} for key, files in inputs.items()}
    finish_interrupted(out)
    past = _read_state(out)
    if not past or not (recipe.is_continued or past.recipe.is_continued):
        return _build(recipe, stamps, None)
    try:
        _require_usable(out, past, recipe)
        return _build(recipe, stamps, past)
    except CannotContinue as error:
        reason = str(error)
    logger.info("Building the whole log again, because %s.", reason)
    return _build(recipe, stamps, None, ReplacedLog(past, reason))


def _read_state(out: Location) -> StateDescription | None:
    return StateDescription.read(out / STATE) if (out / STATE / DESCRIPTION).is_file() else None


def _require_usable(out: Location, past: StateDescription, recipe: Recipe) -> None:
    if past.definitions != definitions_of(recipe):
        raise CannotContinue("the recipe's features have changed")
    if any((file.hour is None) != (recipe.period == "day") for file in past.log):
        raise CannotContinue("the recipe's period has changed")
    if recipe.until and recipe.until < past.open_from:
        raise CannotContinue("until is earlier than the end of a settled window")
    for name in past.files:
        if not (out / STATE / name).is_file():
            raise CannotContinue(f"{out / STATE / name} is missing")


def _build(
    recipe: Recipe, stamps: Stamps, past: StateDescription | None, replaced: ReplacedLog | None = None
) -> dict[str, Any]:
    out = locate(recipe.out)
    with scratch_database(recipe.memory) as db:
        sources = Sources(db, recipe, stamps, past)
        followed = follow_recipe(sources)
        log = followed.log
        if replaced:
            replaced.refuse_losses(sources, followed)
        computed = ComputedColumns(recipe, log, bool(followed.request))
        layout = LogLayout(
            day_key=log.free_name("dt", "event") if recipe.time else None,
            time=log.column(recipe.time, "time").name if recipe.time else None,
            request=[column.name for column in followed.request],
            outcomes=list(followed.outcomes),
        )
        settled = settled_days(out, layout, past.log, past.settled_before) if past else []
        log, boundaries = with_parts(db, log, recipe.split, bool(recipe.time), settled)
        is_hourly = recipe.period == "hour"
        rows = LogRows(
            in_order(db, log), followed.histories, computed, followed.roles, definitions_of(recipe), is_hourly
        )
        schema = rows.schema(db)
        if past:
            _require_same_log(out, past, schema, layout)
        with drafting(out, db.folder) as draft:
            if past and past != _read_state(out):
                raise UserError(f"out: another prepare has just written {out}. Run this one again.")
            files = _write(sources, followed, rows, layout, settled, boundaries, draft)
    return {
        "out": recipe.out,
        "parts": describe_parts(files, layout.outcomes),
        "joins": [join.summary for join in followed.joins],
        "outcomes": {name: outcome.summary for name, outcome in followed.outcomes.items()},
        "labels": followed.labels,
        "continued_from": past.settled_before.date().isoformat() if past else None,
    }


def _column_types(schema: pa.Schema) -> dict[str, str]:
    return {field.name: str(field.type) for field in schema}


def _require_same_log(out: Location, past: StateDescription, schema: pa.Schema, layout: LogLayout) -> None:
    """Raises CannotContinue if the new rows have other columns than the earlier ones, or an earlier file is gone."""
    for old, new in zip_longest(past.columns.items(), _column_types(schema).items()):
        if old != new:
            raise CannotContinue(f'the column "{(new or old)[0]}" is new or has another type')
    for file in past.log:
        if not (out / file.path(layout.day_key)).is_file():
            raise CannotContinue(f"{out / file.path(layout.day_key)} is missing")


def _write(
    sources: Sources,
    followed: FollowedRecipe,
    rows: LogRows,
    layout: LogLayout,
    settled: list[SettledDay],
    boundaries: Boundaries,
    draft: StagedOutput,
) -> list[LogFile]:
    """Fills the draft with the log, and with the state if the events have times. Returns the log's files."""
    db, recipe, past = sources.db, sources.recipe, sources.past
    computed = rows.computed
    if not recipe.time:
        return write_pieces(rows.pieces(db, []), layout, computed.roles, draft.folder)
    horizon = find_horizon(sources, rows.log, followed.outcomes, bool(followed.request))
    precision = event_precision(sources, followed.tables["events"])
    writer = StateWriter(sources, rows.log, followed.outcomes, precision, horizon, draft)
    counted = [writer.counter(index, counter) for index, counter in enumerate(computed.counters)]
    logger.info("Writing %s.", draft.out)
    schema = rows.schema(db)
    files = []
    for day in settled:
        whole = day.whole_files(boundaries)
        for old, new in zip(day.files, whole or [], strict=False):
            draft.keep(old.path(layout.day_key), new.path(layout.day_key))
        files += whole or write_pieces(day.pieces(boundaries, schema), layout, computed.roles, draft.folder)
    pieces = rows.pieces(db, [readings for readings, _ in counted])
    written = write_pieces(pieces, layout, computed.roles, draft.folder)
    for file in written:
        if past and file in past.log:
            _keep_if_unchanged(draft, file.path(layout.day_key))
    description = StateDescription(
        generation=writer.generation,
        definitions=definitions_of(recipe),
        columns=_column_types(schema),
        ranked=computed.ranked,
        event_precision=precision.unit.total_seconds(),
        precisions={name: outcome.precision for name, outcome in followed.outcomes.items()},
        history_precisions={history.name: history.precision for history in followed.histories},
        joins=[join.stored for join in followed.joins],
        **asdict(horizon),
        tables=writer.tables(followed.tables),
        counters=[stored for _, stored in counted],
        histories=writer.histories(followed.histories),
        log=files + written,
    )
    description.write(locate(draft.folder / STATE))
    return description.log


def _keep_if_unchanged(draft: StagedOutput, path: str) -> None:
    """Keeps the earlier file in place of a new one with the same rows, so that its readers see no change."""
    pairs = zip_longest(stored_rows(draft.out / path), stored_rows(locate(draft.folder / path)))
    if all(old == new for old, new in pairs):
        (draft.folder / path).unlink()
        draft.keep(path, path)
