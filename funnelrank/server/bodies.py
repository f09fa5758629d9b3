"""From the body of a request to score, as JSON or as an Arrow stream, to its answer."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from starlette.exceptions import HTTPException
from starlette.responses import Response

from funnelrank.errors import UserError, listing, nearest
from funnelrank.job.score import SCORE
from funnelrank.parquet.columns import is_list, plain
from funnelrank.server import limits
from funnelrank.server.live import Loaded
from funnelrank.server.openapi import ARROW, JSON

_BESIDE_CANDIDATES = ("context", "top", "by")
_FORM = 'Send {"context": {…}, "candidates": [{…}]}; GET /schema has an example.'


def answer(loaded: Loaded, body: bytearray, headers: Mapping[str, str]) -> Response:
    """Answers in the request's format, JSON or Arrow, unless `Accept` names the other."""
    is_arrow, accepted = ARROW in headers.get("content-type", "").lower(), headers.get("accept", "").lower()
    if headers.get("content-encoding", "identity") != "identity":
        raise HTTPException(415, "The body is compressed. Send it without Content-Encoding.")
    try:
        request = _from_arrow(body) if is_arrow else _from_json(body)
        top, by = _order(request, loaded.schema["outputs"])
        scores = loaded.scorer.score(request["candidates"], request.get("context"))
    except UserError as error:
        raise HTTPException(400, str(error)) from None
    columns = {name: each.to_numpy() for name, each in zip(scores.column_names, scores.columns, strict=True)}
    order = np.argsort(-columns[by], kind="stable")[:top] if by else np.arange(len(scores))
    columns = {"index": order} | {name: each[order] for name, each in columns.items()}
    if ARROW in accepted or (is_arrow and JSON not in accepted):
        return _as_arrow(pa.table(columns, metadata={"bundle": loaded.info["id"]}))
    rows = zip(*(each.tolist() for each in columns.values()), strict=True)
    results = [dict(zip(columns, row, strict=True)) for row in rows]
    return Response(orjson.dumps({"bundle": loaded.info["id"], "results": results}), media_type=JSON)


def _from_json(body: bytearray) -> dict[str, Any]:
    request = _parsed(body, "The body")
    if not isinstance(request, dict):
        raise UserError(f"The body is not a JSON object. {_FORM}")
    for key in request.keys() - (known := {"candidates", *_BESIDE_CANDIDATES}):
        raise UserError(f'"{key[:40]}" is not a key of a request. {nearest(key[:40], known)}')
    if not isinstance(candidates := request.get("candidates"), list | dict):
        raise UserError(f"candidates: must be a list of objects. {_FORM}")
    for each in candidates.values() if isinstance(candidates, dict) else [candidates]:
        _require_few(len(each) if isinstance(each, list) else 0)
    return request


def _parsed(text: bytes | bytearray, what: str) -> Any:
    try:
        return orjson.loads(text.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg or "recursion" in error.msg:
            raise HTTPException(413, f"{what} is nested over 1,024 levels deep. {_FORM}") from None
        raise UserError(
            f"{what} is not JSON: {error}. For a missing value, write null rather than NaN. {_FORM}"
        ) from None


def _from_arrow(body: bytearray) -> dict[str, Any]:
    """The stream holds the candidates, and its schema's metadata the other keys, each as JSON."""
    batches, rows, size = [], 0, 0
    try:
        stream = pa.ipc.open_stream(pa.py_buffer(body))
        for batch in stream:
            _require_few(rows := rows + len(batch))
            batch.validate(full=True)  # Arrow's kernels trust offsets, so a damaged one would crash the worker
            size += max(batch.nbytes, sum(map(_items, batch.columns)))
            if size > limits.BODY_BYTES:
                raise HTTPException(413, f"The stream unpacks to over {limits.BODY_BYTES:,} bytes. Send fewer rows.")
            batches.append(batch)
        candidates, metadata = pa.Table.from_batches(batches, stream.schema), stream.schema.metadata or {}
        candidates.column_names  # noqa: B018  (raises if a name is not UTF-8)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise UserError(f"The body is not an Arrow stream: {error}. Write it with pyarrow.ipc.new_stream.") from None
    given = [key for key in _BESIDE_CANDIDATES if key.encode() in metadata]
    return {"candidates": candidates} | {key: _parsed(metadata[key.encode()], f'Metadata "{key}"') for key in given}


def _items(column: pa.Array) -> int:
    """Lists of nulls take no bytes."""
    return int(pc.sum(pc.list_value_length(plain(column))).as_py() or 0) if is_list(column.type) else 0


def _require_few(candidates: int) -> None:
    if candidates > limits.CANDIDATES:
        raise HTTPException(413, f"There are over {limits.CANDIDATES:,} candidates. Send them in several requests.")


def _order(request: Mapping[str, Any], outputs: list[str]) -> tuple[int | None, str | None]:
    """How many results are wanted, and the output that ranks them. With neither, they keep the candidates' order."""
    top, by = request.get("top"), request.get("by")
    if top is not None and (type(top) is not int or top < 1):
        raise UserError("top: must be a whole number, 1 or more. Leave it out to get every candidate, in order.")
    if by is None and top is not None:
        if SCORE not in outputs and len(outputs) > 1:
            raise UserError(
                f'top: the bundle has no score to rank by. Add "by": "{outputs[-1]}" to the request, or run '
                "`funnelrank fuse` and export again."
            )
        by = outputs[-1]
    if by is not None and by not in outputs:
        raise UserError(f"by: must be one of the outputs {listing(outputs, most=20)}.")
    return top, by


def _as_arrow(table: pa.Table) -> Response:
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as stream:
        stream.write_table(table)
    return Response(sink.getvalue().to_pybytes(), media_type=ARROW)
