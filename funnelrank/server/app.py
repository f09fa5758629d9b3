"""One worker's routes. Scoring and events have a thread each, so the event loop can answer probes meanwhile."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from hmac import compare_digest
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from funnelrank.recipe.state.store import StoreUnavailable
from funnelrank.server import limits
from funnelrank.server.access import Access
from funnelrank.server.bodies.receiving import CallerLeft, receive_body, wait_for_departure
from funnelrank.server.events import record_body
from funnelrank.server.live import LoadedBundle, WorkerState
from funnelrank.server.metrics import cycle_page
from funnelrank.server.openapi import example_request, openapi_document
from funnelrank.server.scoring import score_body
from funnelrank.server.state_metrics import StateMetrics, state_gauges

_TRY_AGAIN = {"Retry-After": "1"}


class _Queue:
    """Runs requests on a thread of its own, one at a time."""

    def __init__(self, name: str) -> None:
        self._waiting_requests = 0
        self._thread = ThreadPoolExecutor(1, name)

    async def answer(self, request: Request, handle: Callable[[bytearray], Response]) -> Response:
        if self._waiting_requests >= limits.WAITING:
            raise HTTPException(503, f"{limits.WAITING} requests are waiting. Try again, or add workers.", _TRY_AGAIN)
        self._waiting_requests += 1
        try:
            return await self._answer_unless_caller_leaves(request, handle, await receive_body(request))
        finally:
            self._waiting_requests -= 1

    async def _answer_unless_caller_leaves(
        self, request: Request, handle: Callable[[bytearray], Response], body: bytearray
    ) -> Response:
        """Queues the body for the thread. If the caller leaves before its turn, it is never handled."""
        queued = self._thread.submit(handle, body)
        answer = asyncio.wrap_future(queued)
        departure: asyncio.Future[Any] = asyncio.create_task(wait_for_departure(request))
        try:
            await asyncio.wait([answer, departure], return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                return answer.result()
            raise CallerLeft
        finally:
            departure.cancel()
            if queued.cancel():
                body.clear()  # the thread's queue still refers to it
            answer.cancel()


class _Routes:
    """The handlers of the routes that `make_app` lists."""

    def __init__(self, worker: WorkerState, access: Access) -> None:
        self._worker = worker
        self._access = access
        self._scoring = _Queue("scoring")
        self._recording = _Queue("events")

    async def score(self, request: Request) -> Response:
        return await _counted(self._score(request), self._worker.metrics.record_request)

    async def _score(self, request: Request) -> Response:
        _require_token(request, self._access.token, "the server's token")
        bundle = await self._require_bundle()
        may_explain = self._access.may_explain
        return await self._scoring.answer(request, lambda body: score_body(bundle, body, request.headers, may_explain))

    async def events(self, request: Request) -> Response:
        metrics = self._worker.state_metrics
        if not metrics:
            raise HTTPException(404, "The server has no state to record events in. Start it with --state.")
        return await _counted(self._record(request, metrics), metrics.record_request)

    async def _record(self, request: Request, metrics: StateMetrics) -> Response:
        _require_token(request, self._access.events_token, "the token for events")
        if not self._access.events_token and "origin" in request.headers:  # any page in a browser can reach loopback
            raise HTTPException(403, "A web page may not post events without a token. Set FUNNELRANK_EVENTS_TOKEN.")
        bundle = await self._require_bundle()
        assert bundle.completer
        return await self._recording.answer(request, partial(record_body, bundle.completer, metrics))

    async def schema(self, request: Request) -> Response:
        bundle, schema = await self._require_schema(request)
        return JSONResponse({"bundle": bundle.info, **schema, "example": example_request(schema)})

    async def openapi(self, request: Request) -> Response:
        bundle, schema = await self._require_schema(request)
        return JSONResponse(openapi_document(schema, bundle.id, self._access))

    async def healthz(self, _: Request) -> Response:
        return JSONResponse({"alive": True})

    async def readyz(self, _: Request) -> Response:
        bundle = await self._require_bundle()
        if bundle.completer:
            await asyncio.to_thread(bundle.completer.recipe)
        return JSONResponse({"bundle": bundle.id})

    def metrics(self, _: Request) -> Response:
        """Returns the Prometheus page. This is not a coroutine, so Starlette gives it a thread."""
        bundle = self._worker.bundle
        info = bundle.info if bundle else None
        training_shares = bundle.training_shares if bundle else {}
        staged = self._worker.stage.state()
        of_state = state_gauges(self._worker.state) if self._worker.state else ()
        page = self._worker.metrics.page(info, training_shares, staged.refused, of_state)
        return Response(page + cycle_page(staged.cycle_metrics), media_type=CONTENT_TYPE_LATEST)

    async def _require_schema(self, request: Request) -> tuple[LoadedBundle, dict[str, Any]]:
        """Returns the bundle, and what its callers send."""
        _require_token(request, self._access.token, "the server's token")
        bundle = await self._require_bundle()
        return bundle, await asyncio.to_thread(bundle.completer.schema) if bundle.completer else bundle.schema

    async def _require_bundle(self) -> LoadedBundle:
        """Returns the bundle being served, or raises a 503 if there is none yet."""
        if not self._worker.bundle:  # another worker may have said already that the server is ready
            await asyncio.to_thread(self._worker.refresh)
        bundle = self._worker.bundle
        if not bundle:
            raise HTTPException(503, "No bundle is loaded yet. The server's log says why.", _TRY_AGAIN)
        return bundle


async def _counted(answer: Awaitable[Response], record: Callable[[int, float], None]) -> Response:
    """Returns the answer, and records its status and duration however it ends."""
    started = time.perf_counter()
    status = 500
    try:
        response = await answer
        status = response.status_code
        return response
    except (HTTPException, StoreUnavailable) as error:
        status = error.status_code if isinstance(error, HTTPException) else 503
        raise
    finally:
        record(status, time.perf_counter() - started)


def _require_token(request: Request, expected: str, name: str) -> None:
    """Raises a 401 if a token is expected, and the request does not send it."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if expected and not (scheme.lower() == "bearer" and compare_digest(token.strip().encode(), expected.encode())):
        cure = f"Send {name} in the header `Authorization: Bearer TOKEN`."
        raise HTTPException(401, f"The token is missing or wrong. {cure}", {"WWW-Authenticate": "Bearer"})


async def _error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, StoreUnavailable):
        error = HTTPException(503, str(error), _TRY_AGAIN)
    assert isinstance(error, HTTPException)
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)


def make_app(worker: WorkerState, access: Access) -> Starlette:
    """Returns the ASGI application of one worker."""
    routes = _Routes(worker, access)
    return Starlette(
        routes=[
            Route("/score", routes.score, methods=["POST"]),
            Route("/events", routes.events, methods=["POST"]),
            Route("/schema", routes.schema),
            Route("/openapi.json", routes.openapi),
            Route("/healthz", routes.healthz),
            Route("/readyz", routes.readyz),
            Route("/metrics", routes.metrics),
        ],
        exception_handlers={HTTPException: _error_response, StoreUnavailable: _error_response},
    )
