"""One worker's routes. Scoring runs on a thread, so the event loop can answer probes and errors meanwhile."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from hmac import compare_digest

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from funnelrank.server import limits
from funnelrank.server.bodies import answer
from funnelrank.server.live import Live, Loaded
from funnelrank.server.openapi import example_request, openapi

_TRY_AGAIN = {"Retry-After": "1"}


class _Routes:
    def __init__(self, live: Live, token: str) -> None:
        self._live, self._token, self._waiting = live, token.encode(), 0
        self._scoring = ThreadPoolExecutor(1, "scoring")

    async def score(self, request: Request) -> Response:
        started, status = time.perf_counter(), 500
        try:
            response = await self._score(request)
            status = response.status_code
            return response
        except HTTPException as refusal:
            status = refusal.status_code
            raise
        finally:
            self._live.metrics.answered(status, time.perf_counter() - started)

    async def _score(self, request: Request) -> Response:
        self._admit(request)
        loaded = await self._loaded()
        if self._waiting >= limits.WAITING:
            raise HTTPException(503, f"{limits.WAITING} requests are waiting. Try again, or add workers.", _TRY_AGAIN)
        self._waiting += 1
        try:
            body = await _body(request)
            return await asyncio.wrap_future(self._scoring.submit(answer, loaded, body, request.headers))
        finally:
            self._waiting -= 1

    async def schema(self, request: Request) -> Response:
        self._admit(request)
        loaded = await self._loaded()
        return JSONResponse({"bundle": loaded.info, **loaded.schema, "example": example_request(loaded.schema)})

    async def openapi(self, request: Request) -> Response:
        self._admit(request)
        loaded = await self._loaded()
        return JSONResponse(openapi(loaded.schema, loaded.info["id"], bool(self._token)))

    async def healthz(self, _: Request) -> Response:
        return JSONResponse({"alive": True})

    async def readyz(self, _: Request) -> Response:
        return JSONResponse({"bundle": (await self._loaded()).info["id"]})

    def metrics(self, _: Request) -> Response:
        """Not a coroutine, so Starlette gives it a thread."""
        live, loaded = self._live, self._live.loaded
        info, shares = (loaded.info, loaded.shares) if loaded else (None, {})
        return Response(live.metrics.page(info, shares, live.stage.state().refused), media_type=CONTENT_TYPE_LATEST)

    def _admit(self, request: Request) -> None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if self._token and not (scheme.lower() == "bearer" and compare_digest(token.strip().encode(), self._token)):
            cure = "Send the server's token in the header `Authorization: Bearer TOKEN`."
            raise HTTPException(401, f"The token is missing or wrong. {cure}", {"WWW-Authenticate": "Bearer"})

    async def _loaded(self) -> Loaded:
        if not self._live.loaded:  # another worker may have said already that the server is ready
            await asyncio.to_thread(self._live.refresh)
        if not (loaded := self._live.loaded):
            raise HTTPException(503, "No bundle is loaded yet. The server's log says why.", _TRY_AGAIN)
        return loaded


async def _body(request: Request) -> bytearray:
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    try:
        _require_small(declared)
        async with asyncio.timeout(limits.BODY_SECONDS):
            async for chunk in request.stream():
                _require_small(len(body) + len(chunk))
                body += chunk
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"The body did not arrive in full within {limits.BODY_SECONDS} seconds.") from None
    return body


def _require_small(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise HTTPException(
            413,
            f"The body is over {limits.BODY_BYTES:,} bytes. Send fewer candidates, or move the columns that they "
            'share to "context".',
        )


async def _as_json(_: Request, refusal: Exception) -> Response:
    assert isinstance(refusal, HTTPException)
    return JSONResponse({"error": refusal.detail}, refusal.status_code, refusal.headers)


def make_app(live: Live, token: str) -> Starlette:
    """With an empty token, anyone may call it."""
    routes = _Routes(live, token)
    return Starlette(
        routes=[
            Route("/score", routes.score, methods=["POST"]),
            Route("/schema", routes.schema),
            Route("/openapi.json", routes.openapi),
            Route("/healthz", routes.healthz),
            Route("/readyz", routes.readyz),
            Route("/metrics", routes.metrics),
        ],
        exception_handlers={HTTPException: _as_json},
    )
