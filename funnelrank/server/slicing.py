"""Scores a large request a slice at a time. Encoding a text or a list takes over a hundred times its size."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from starlette.exceptions import HTTPException

from funnelrank.errors import UserError
from funnelrank.scorer.completion import Completed
from funnelrank.server import limits
from funnelrank.server.bodies.arrow_stream import SizedTable
from funnelrank.server.bodies.json_text import json_size
from funnelrank.server.live import LoadedBundle

_SLICE_BYTES = 2**18
Candidates = SizedTable | list[Any] | dict[str, Any]


def score_in_slices(bundle: LoadedBundle, request: Completed, context: Any) -> pa.Table:
    """Returns what `Scorer.score` would. Raises a 413 if a candidate, the context or the whole is too large."""
    candidates: Candidates = request.candidates
    _check_row_size("context", json_size(context))
    repeated_size = bundle.repeated_columns.size(context)
    sizes = _row_sizes(candidates)
    if not len(sizes):
        return _score_slice(bundle, without_sizes(request), context, 0)
    _check_row_size(f"candidates[{sizes.argmax()}]", sizes.max())
    if repeated_size * len(sizes) > limits.BODY_BYTES:
        raise HTTPException(
            413,
            f"context: a history there is repeated for each candidate, which makes over {limits.BODY_BYTES:,} bytes. "
            "Move its timestamps and its `now` to the context too, or shorten it.",
        )
    added_size = sum(column.get_total_buffer_size() for column in request.added.values()) // len(sizes)
    slices = list(_slices(sizes + repeated_size + added_size))
    if len(slices) == 1:
        return _score_slice(bundle, without_sizes(request), context, 0)
    return pa.concat_tables([_score_slice(bundle, _rows(request, rows), context, rows.start) for rows in slices])


def without_sizes(request: Completed) -> Completed:
    """Returns the request in a form that a `Scorer` takes."""
    candidates = request.candidates
    return replace(request, candidates=candidates.table) if isinstance(candidates, SizedTable) else request


def _row_sizes(candidates: Candidates) -> np.ndarray:
    """Returns each candidate's size. Columns that are not lists of one length give none: the `Scorer` refuses them."""
    if isinstance(candidates, SizedTable):
        return candidates.row_sizes
    if isinstance(candidates, list):
        return np.fromiter(map(json_size, candidates), np.int64)
    _check_row_size("candidates: the list of columns", json_size(list(candidates)))
    columns = candidates.values()
    if not all(isinstance(column, list) for column in columns) or len(set(map(len, columns))) > 1:
        return np.zeros(0, np.int64)
    return np.fromiter(map(json_size, zip(*columns, strict=True)), np.int64)


def _check_row_size(subject: str, size: int) -> None:
    if size > limits.ROW_BYTES:
        raise HTTPException(413, f"{subject} is over {limits.ROW_BYTES:,} bytes. Shorten its texts and lists.")


def _slices(sizes: np.ndarray) -> Iterator[slice]:
    """Yields the longest runs of rows that fit in a slice. A larger row is alone in its slice."""
    totals = np.append(0, sizes.cumsum())
    start = 0
    while start < len(sizes):
        fitting = int(totals.searchsorted(totals[start] + _SLICE_BYTES, "right")) - 1
        stop = max(fitting, start + 1)
        yield slice(start, stop)
        start = stop


def _rows(request: Completed, rows: slice) -> Completed:
    if not isinstance(request.candidates, dict):
        return without_sizes(request)[rows]
    columns = {name: column[rows] for name, column in request.candidates.items()}
    return replace(replace(request, candidates=[])[rows], candidates=columns)


def _score_slice(bundle: LoadedBundle, candidates: Completed, context: Any, start: int) -> pa.Table:
    """Scores the candidates from `start` on. An error gives a candidate's index in the whole request."""
    try:
        return bundle.scorer.score(candidates, context)
    except UserError as error:
        message = re.sub(r"(?<=^candidates\[)\d+", lambda index: str(start + int(index[0])), str(error))
        raise UserError(message) from None
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise UserError(f"candidates: a column cannot be read: {str(error)[:200]}. Send it in a plain type.") from None
