"""Takes candidates in any of the usual Python forms, and gives them as Arrow rows or as a list of dicts."""

from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import pyarrow as pa

from funnelrank.parquet.columns import BadColumn
from funnelrank.parquet.manifest import error_context
from funnelrank.scorer.records import Record

CandidateRows: TypeAlias = pa.Table | pa.RecordBatch | list[Record]


def as_rows(candidates: Any, read_keys: Collection[str] = ()) -> CandidateRows:
    """Returns the candidates as rows. Of a data frame, only the columns among the lower-case `read_keys` are read."""
    if isinstance(candidates, pa.Table | pa.RecordBatch | list):
        return candidates
    with error_context("candidates"):
        if isinstance(candidates, Mapping):
            return _as_records(candidates)
        if not (hasattr(candidates, "__len__") and hasattr(candidates, "columns")):
            raise BadColumn(
                f"is a {type(candidates).__name__}. Give an Arrow table, a data frame, a list of dicts or a dict of "
                "lists."
            )
        return _frame_as_table(candidates, read_keys)


def _frame_as_table(frame: Any, read_keys: Collection[str]) -> pa.Table:
    """Converts the columns of a data frame that may be read.

    The others may hold anything, so they become null. Their names are kept, to be offered for a missing one.
    """
    names = [str(name) for name in frame.columns]
    unread = pa.nulls(len(frame))
    columns = []
    for name in names:
        is_read = name.lower() in read_keys and names.count(name) == 1
        columns.append(_series_as_arrow(name, frame[name]) if is_read else unread)
    return pa.table(columns, names) if names else pa.table({"": unread})


def _as_records(columns: Mapping[str, Any]) -> list[Record]:
    """Turns a dict of lists into a list of dicts."""
    lists: dict[str, Any] = {}
    for name, values in columns.items():
        if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__"):
            raise BadColumn(f'"{name}" is not a list. Give a value for each candidate, or move it to the context.')
        lists[name] = values if isinstance(values, list | tuple) else _as_list(name, values)
        first = next(iter(lists))
        if len(values) != len(lists[first]):
            raise BadColumn(
                f'"{name}" has {len(values)} values, and "{first}" has {len(lists[first])}. '
                "Give a value for each candidate."
            )
    return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]


def _as_list(name: str, array: Any) -> list[Any]:
    """Returns the values of a NumPy or Arrow array, or of a series. Those of a matrix are its rows."""
    if getattr(array, "ndim", 1) > 1:
        return list(array)
    if not hasattr(array, "to_pylist"):
        array = _series_as_arrow(name, array)
    return list(array.to_pylist())


def _series_as_arrow(name: str, series: Any) -> pa.Array | pa.ChunkedArray:
    try:
        return series.to_arrow() if hasattr(series, "to_arrow") else pa.array(series)
    except (pa.ArrowException, OverflowError) as error:
        raise BadColumn(f'column "{name}" cannot be converted to a single Arrow type: {error}. Cast it.') from error
