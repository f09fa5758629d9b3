"""The file that `predict` writes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa

from funnelrank.errors import UserError
from funnelrank.parquet.writer import footer_of, parquet_file, written_by
from funnelrank.storage import Location
from funnelrank.storage.outputs import require_own_file

_COMMAND = "predict"


def require_replaceable(out: Location, schema: pa.Schema) -> None:
    """Predictions are known by their mark, or by having exactly the columns that would replace them."""

    def is_own(file: Location) -> bool:
        footer = footer_of(file)
        return bool(footer and footer.schema.to_arrow_schema().names == schema.names) or written_by(_COMMAND)(file)

    require_own_file(out, "a file of predictions", is_own)


@contextmanager
def predictions_file(out: Location, schema: pa.Schema, kept: int) -> Iterator[Callable[[pa.RecordBatch], None]]:
    """Gives a function that takes the next rows. All but their first `kept` columns must be finite."""
    rows_before = 0

    def write_finite(rows: pa.RecordBatch) -> None:
        nonlocal rows_before
        for name in schema.names[kept:]:
            values = rows[name].to_numpy(zero_copy_only=False)
            if len(bad := np.flatnonzero(~np.isfinite(values))):
                raise UserError(
                    f"DATA: row {rows_before + bad[0] + 1:,} gets {name} = {values[bad[0]]}, so nothing was written. "
                    "Look in that row for an extreme value, or in the model for a module of your own that can fail."
                )
        rows_before += len(rows)
        write(rows)

    with parquet_file(out, schema, _COMMAND) as write:
        yield write_finite
