"""One worker's routes. Scoring runs on a thread, so the event loop can answer probes and errors meanwhile."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from hmac import compare_digest
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from funnelrank.server import limits
from funnelrank.server.bodies.receiving import CallerLeft, receive_body, wait_for_departure
from funnelrank.server.live import LoadedBundle, WorkerState
from funnelrank.server.metrics import cycle_page
from funnelrank.server.openapi import example_request, openapi_document
from funnelrank.server.scoring import score_body

_TRY_AGAIN = {"Retry-After": "1"}


class _Routes:
    """The handlers of the routes that `make_app` lists."""

    def __init__(self, worker: WorkerState, token: str) -> None:
        self._worker = worker
        self._token = token.encode()
        self._waiting_requests = 0
        self._scoring_thread = ThreadPoolExecutor(1, "scoring")

    async def score(self, request: Request) -> Response:
        """Scores the request, and records its status and duration however it ends."""
        started = time.perf_counter()
        status = 500
        try:
            response = await self._score(request)
            status = response.status_code
            return response
        except HTTPException as error:
            status = error.status_code
            raise
        finally:
            self._worker.metrics.record_request(status, time.perf_counter() - started)

    async def _score(self, request: Request) -> Response:
        self._require_token(request)
        bundle = await self._require_bundle()
        if self._waiting_requests >= limits.WAITING:
            raise HTTPException(503, f"{limits.WAITING} requests are waiting. Try again, or add workers.", _TRY_AGAIN)
        self._waiting_requests += 1
        try:
            return await self._score_unless_caller_leaves(request, bundle, await receive_body(request))
        finally:
            self._waiting_requests -= 1

    async def _score_unless_caller_leaves(self, request: Request, bundle: LoadedBundle, body: bytearray) -> Response:
        """Queues the body for the scoring thread. If the caller leaves before its turn, it is never scored."""
        queued = self._scoring_thread.submit(score_body, bundle, body, request.headers)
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

    async def schema(self, request: Request) -> Response:
        self._require_token(request)
        bundle = await self._require_bundle()
        return JSONResponse({"bundle": bundle.info, **bundle.schema, "example": example_request(bundle.schema)})

    async def openapi(self, request: Request) -> Response:
        self._require_token(request)
        bundle = await self._require_bundle()
        return JSONResponse(openapi_document(bundle.schema, bundle.id, bool(self._token)))

    async def healthz(self, _: Request) -> Response:
        return JSONResponse({"alive": True})

    async def readyz(self, _: Request) -> Response:
        bundle = await self._require_bundle()
        return JSONResponse({"bundle": bundle.id})

    def metrics(self, _: Request) -> Response:
        """Returns the Prometheus page. This is not a coroutine, so Starlette gives it a thread."""
        bundle = self._worker.bundle
        info = bundle.info if bundle else None
        training_shares = bundle.training_shares if bundle else {}
        staged = self._worker.stage.state()
        page = self._worker.metrics.page(info, training_shares, staged.refused) + cycle_page(staged.cycle_metrics)
        return Response(page, media_type=CONTENT_TYPE_LATEST)

    def _require_token(self, request: Request) -> None:
        """Raises a 401 if the server has a token, and the request does not send it."""
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if self._token and not (scheme.lower() == "bearer" and compare_digest(token.strip().encode(), self._token)):
            cure = "Send the server's token in the header `Authorization: Bearer TOKEN`."
            raise HTTPException(401, f"The token is missing or wrong. {cure}", {"WWW-Authenticate": "Bearer"})

    async def _require_bundle(self) -> LoadedBundle:
        """Returns the bundle being served, or raises a 503 if there is none yet."""
        if not self._worker.bundle:  # another worker may have said already that the server is ready
            await asyncio.to_thread(self._worker.refresh)
        bundle = self._worker.bundle
        if not bundle:
            raise HTTPException(503, "No bundle is loaded yet. The server's log says why.", _TRY_AGAIN)
        return bundle


async def _error_response(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)


def make_app(worker: WorkerState, token: str) -> Starlette:
    """Returns the ASGI application of one worker. With an empty token, anyone may call it."""
    routes = _Routes(worker, token)
    return Starlette(
        routes=[
            Route("/score", routes.score, methods=["POST"]),
            Route("/schema", routes.schema),
            Route("/openapi.json", routes.openapi),
            Route("/healthz", routes.healthz),
            Route("/readyz", routes.readyz),
            Route("/metrics", routes.metrics),
        ],
        exception_handlers={HTTPException: _error_response},
    )
