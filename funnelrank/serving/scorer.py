"""`Scorer`."""

import os
from typing import Any

import pyarrow as pa

from funnelrank.errors import UserError
from funnelrank.parquet.columns import BadColumn
from funnelrank.serving.model import ServedModel, load_model
from funnelrank.storage import locate

_ORIGIN = "the table to score"


class Scorer:
    """Scores rows with a bundle that `export` wrote. Any number of threads can share one."""

    def __init__(self, model: ServedModel) -> None:
        """Use `Scorer.load`."""
        self._model = model
        paths = [name.lower().split(".") for name in model.encoder.columns]
        self._wanted = {".".join(path[: depth + 1]) for path in paths for depth in range(len(path))}

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Scorer":
        """Checks the bundle's files against their checksums, and maps its tables into memory."""
        return cls(load_model(locate(path)))

    def score(self, table: Any) -> pa.Table:
        """The prediction columns, in the rows' order, for an Arrow table or a data frame."""
        try:
            return pa.Table.from_batches(list(self._model.score(self._as_arrow(table))), self._model.schema)
        except BadColumn as error:
            raise UserError(f"{_ORIGIN}: {error}") from None

    def _as_arrow(self, table: Any) -> pa.Table | pa.RecordBatch:
        if isinstance(table, pa.Table | pa.RecordBatch):
            return table
        if not (hasattr(table, "__len__") and hasattr(table, "columns")):
            raise UserError(f"{_ORIGIN}: is a {type(table).__name__}. Give an Arrow table or a data frame.")
        # A frame's other columns may hold anything. Their names are kept, to be offered for a missing one.
        names, unread = [str(name) for name in table.columns], pa.nulls(len(table))
        columns = [
            _converted(name, table[name]) if name.lower() in self._wanted and names.count(name) == 1 else unread
            for name in names
        ]
        return pa.table(columns, names) if names else pa.table({"": unread})


def _converted(name: str, series: Any) -> pa.Array | pa.ChunkedArray:
    try:
        return series.to_arrow() if hasattr(series, "to_arrow") else pa.array(series)
    except (pa.ArrowException, OverflowError) as error:
        raise BadColumn(f'column "{name}" has no one type that Arrow knows: {error}. Cast it.') from error
