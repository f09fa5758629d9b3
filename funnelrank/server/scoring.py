"""Turns the body of a request to `/score` into its response."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
from starlette.exceptions import HTTPException
from starlette.responses import Response

from funnelrank.errors import UserError, did_you_mean, listing
from funnelrank.job.score import SCORE
from funnelrank.scorer.candidates import as_rows
from funnelrank.scorer.completion import Completed
from funnelrank.server import limits
from funnelrank.server.bodies.arrow_stream import read_stream
from funnelrank.server.bodies.json_text import parse_json
from funnelrank.server.bodies.receiving import ARROW, JSON
from funnelrank.server.live import LoadedBundle
from funnelrank.server.slicing import score_in_slices, without_sizes

_OPTIONAL_KEYS = ("context", "top", "by", "request_id", "time", "explain")
_KEYS = {"candidates", *_OPTIONAL_KEYS}
_USAGE = 'Send {"context": {…}, "candidates": [{…}]}; GET /schema has an example.'
_QUOTED_CHARACTERS = 40  # of an unknown key, which may be as long as the body


def score_body(bundle: LoadedBundle, body: bytearray, headers: Mapping[str, str], may_explain: bool) -> Response:
    """Scores a request's body. The response has the same format, JSON or Arrow, unless `Accept` names the other."""
    is_arrow = ARROW in headers.get("content-type", "").lower()
    accepted = headers.get("accept", "").lower()
    try:
        request = _request_from_arrow(body) if is_arrow else _request_from_json(body)
        top, by = _ranking_options(request, bundle.schema["outputs"])
        about = {"bundle": bundle.id} | _echoed_id(request)
        wants_features = _wants_features(request, may_explain)
        completed = _complete(bundle, request)
        scores = score_in_slices(bundle, completed, request.get("context"))
        if wants_features:
            about["features"] = bundle.scorer.explain(without_sizes(completed), request.get("context"))
    except UserError as error:
        raise HTTPException(400, str(error)) from None
    outputs = {name: column.to_numpy() for name, column in zip(scores.column_names, scores.columns, strict=True)}
    order = np.argsort(-outputs[by], kind="stable")[:top] if by else np.arange(len(scores))
    columns = {"index": order} | {name: values[order] for name, values in outputs.items()}
    if ARROW in accepted or (is_arrow and JSON not in accepted):
        return _arrow_response(columns, about)
    return _json_response(columns, about)


def _complete(bundle: LoadedBundle, request: Mapping[str, Any]) -> Completed:
    """Returns the candidates, with what the state adds. That comes before any slicing, since ranks need them all."""
    sent = Completed(request["candidates"])
    if not bundle.completer:
        if request.get("time") is not None:
            raise UserError(
                "time: would be ignored, because the server has no state. Remove it, or serve with --state."
            )
        return sent
    rows = as_rows(without_sizes(sent).candidates)
    return replace(bundle.completer(rows, request.get("context"), request.get("time")), candidates=sent.candidates)


def _echoed_id(request: Mapping[str, Any]) -> dict[str, Any]:
    request_id = request.get("request_id")
    if request_id is not None and type(request_id) not in (str, int):
        raise UserError("request_id: must be text, or a whole number of up to 64 bits.")
    return {} if request_id is None else {"request_id": request_id}


def _wants_features(request: Mapping[str, Any], may_explain: bool) -> bool:
    explain = request.get("explain")
    if not isinstance(explain, bool | None):
        raise UserError("explain: must be true or false.")
    if explain and not may_explain:
        raise HTTPException(403, "explain: would show anyone what a user did. Start the server with a token.")
    return bool(explain)


def _request_from_json(body: bytearray) -> dict[str, Any]:
    """Returns the request, after checking its keys and its number of candidates."""
    request = parse_json(body, "The body")
    if not isinstance(request, dict):
        raise UserError(f"The body is not a JSON object. {_USAGE}")
    unknown_keys = request.keys() - _KEYS
    if unknown_keys:
        key = unknown_keys.pop()[:_QUOTED_CHARACTERS]
        raise UserError(f'"{key}" is not a key of a request. {did_you_mean(key, _KEYS)}')
    candidates = request.get("candidates")
    if isinstance(candidates, list):
        _check_candidate_count(len(candidates))
    elif isinstance(candidates, dict):  # the candidates by column
        for column in candidates.values():
            if isinstance(column, list):
                _check_candidate_count(len(column))
    else:
        raise UserError(f"candidates: must be a list of objects. {_USAGE}")
    return request


def _request_from_arrow(body: bytearray) -> dict[str, Any]:
    """Returns the request. The stream holds the candidates, and its schema's metadata the other keys, each as JSON."""
    candidates = read_stream(body, limits.CANDIDATES, "candidates")
    metadata = candidates.table.schema.metadata or {}
    request: dict[str, Any] = {"candidates": candidates}
    for key in _OPTIONAL_KEYS:
        if key.encode() in metadata:
            request[key] = parse_json(metadata[key.encode()], f'Metadata "{key}"')
    return request


def _check_candidate_count(count: int) -> None:
    if count > limits.CANDIDATES:
        raise HTTPException(413, f"There are over {limits.CANDIDATES:,} candidates. Send them in several requests.")


def _ranking_options(request: Mapping[str, Any], outputs: list[str]) -> tuple[int | None, str | None]:
    """Returns how many results are wanted, and the output that ranks them.

    With neither, the results keep the candidates' order.
    """
    top = request.get("top")
    by = request.get("by")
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


def _json_response(columns: dict[str, np.ndarray], about: dict[str, Any]) -> Response:
    lists = [values.tolist() for values in columns.values()]
    results = [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]
    return Response(_as_json(about | {"results": results}), media_type=JSON)


def _arrow_response(columns: dict[str, np.ndarray], about: dict[str, Any]) -> Response:
    metadata = {key: value if key == "bundle" else _as_json(value) for key, value in about.items()}
    table = pa.table(columns, metadata=metadata)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    return Response(sink.getvalue().to_pybytes(), media_type=ARROW)


def _as_json(value: Any) -> bytes:
    """Returns JSON. A value of a type that only Arrow has becomes text."""
    return orjson.dumps(value, default=str, option=orjson.OPT_NAIVE_UTC | orjson.OPT_UTC_Z | orjson.OPT_NON_STR_KEYS)
