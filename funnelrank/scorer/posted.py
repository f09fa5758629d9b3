"""Checks posted rows against a model. A value that it cannot read would fail every request that meets it."""

from collections.abc import Mapping

import pyarrow as pa

from funnelrank.errors import UserError
from funnelrank.features.encoder import Encoder
from funnelrank.parquet.columns import BadColumn
from funnelrank.recipe.database import folded
from funnelrank.recipe.state.live_recipe import LiveRecipe
from funnelrank.recipe.state.posting import PostedBody
from funnelrank.recipe.state.value_types import Rows

_ROWS_AT_ONCE = 500  # since encoding a text or a list takes over a hundred times its size


def require_readable(encoder: Encoder, recipe: LiveRecipe, body: PostedBody) -> None:
    """Raises a `UserError` that names the first row whose joined columns or history items the encoder refuses."""
    served = {"events": _as_histories(recipe, body.events)}
    for index, rows in body.tables.items():
        joined = {added: rows[name] for name, added in recipe.joins[index].columns.items()}
        served[f"join.{index}.table"] = joined | _as_histories(recipe, joined)
    inputs = {folded(name): name for name in encoder.inputs}
    for key, rows in served.items():
        subject, indices = body.origins[key]
        columns = {inputs[name]: recipe.types[name].to_arrow(rows[name]) for name in rows.keys() & inputs.keys()}
        for start in range(0, len(indices), _ROWS_AT_ONCE):
            stop = min(start + _ROWS_AT_ONCE, len(indices))
            if not _error_of(encoder, columns, start, stop):
                continue
            for row in range(start, stop):
                error = _error_of(encoder, columns, row, row + 1)
                if error:
                    raise UserError(f"{subject}[{indices[row]}]: the model could not read it: {error}")


def _as_histories(recipe: LiveRecipe, rows: Rows) -> Rows:
    """Returns each history that lists one of the columns, with only each row's own items."""
    histories = {}
    for history in recipe.histories:
        source = recipe.shown if recipe.shown and history.of == recipe.item else history.of
        if source in rows and source not in recipe.label_types:
            lists = (value if isinstance(value, list) else [value] for value in rows[source])
            histories[history.name] = [[item for item in items if item is not None] for items in lists]
    return histories


def _error_of(encoder: Encoder, columns: Mapping[str, pa.Array], start: int, stop: int) -> BadColumn | None:
    try:
        encoder.require_readable({name: column[start:stop] for name, column in columns.items()}, stop - start)
    except BadColumn as error:
        return error
    return None
