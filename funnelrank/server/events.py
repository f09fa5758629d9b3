"""Turns the body of a request to `/events` into its response."""

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from funnelrank.errors import UserError
from funnelrank.recipe.state.posting import TooManyRows
from funnelrank.scorer.completion import Completer
from funnelrank.server.bodies.json_text import parse_json
from funnelrank.server.state_metrics import StateMetrics


def record_body(completer: Completer, metrics: StateMetrics, body: bytearray) -> Response:
    """Answers once the store has all of the body's rows."""
    try:
        counts = completer.record(parse_json(body, "The body"))
    except UserError as error:
        raise HTTPException(413 if isinstance(error, TooManyRows) else 400, str(error)) from None
    metrics.record_rows(counts)
    return JSONResponse(counts)
