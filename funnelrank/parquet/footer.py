"""Opens a Parquet file, and reads what its footer's statistics say of the columns."""

from collections.abc import Collection, Iterator
from functools import partial

import pyarrow.parquet as pq

# In nanoseconds, Spark's and Hive's 9999-12-31 would wrap around to 1816.
open_parquet = partial(pq.ParquetFile, coerce_int96_timestamp_unit="us")


def extremes(footer: pq.FileMetaData, columns: Collection[str]) -> dict[str, tuple[float, float]]:
    """The lowest and highest value of each of these columns that holds numbers, and has statistics."""
    paths, found = [leaf.path.lower() for leaf in footer.schema] if columns else [], {}
    for column in columns:
        if paths.count(column.lower()) == 1:
            statistics = (chunk.statistics for chunk in _chunks(footer, paths.index(column.lower())))
            ends = [end for each in statistics if each and each.has_min_max for end in (each.min, each.max)]
            if ends and all(isinstance(end, int | float) for end in ends):
                found[column] = (float(min(ends)), float(max(ends)))
    return found


def blank_columns(footer: pq.FileMetaData, columns: list[str]) -> list[str]:
    """Those of these plain columns that are null or NaN in every row."""
    if not (columns and footer.num_rows):
        return []
    # Arrow gives floats no extremes when all are NaN, and other writers when any is.
    by_arrow = (footer.created_by or "").startswith("parquet-cpp")

    def is_blank(chunk: pq.ColumnChunkMetaData) -> bool:
        if not (known := chunk.statistics):
            return not chunk.num_values
        all_nan = by_arrow and chunk.physical_type in ("FLOAT", "DOUBLE") and not known.has_min_max
        return bool(all_nan or known.null_count == chunk.num_values)

    places = {leaf.path: at for at, leaf in enumerate(footer.schema) if not leaf.max_repetition_level}
    return [name for name in columns if name in places and all(map(is_blank, _chunks(footer, places[name])))]


def _chunks(footer: pq.FileMetaData, column: int) -> Iterator[pq.ColumnChunkMetaData]:
    return (footer.row_group(group).column(column) for group in range(footer.num_row_groups))
