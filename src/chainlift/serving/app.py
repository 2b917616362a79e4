"""The service's routes and their OpenAPI description."""

import asyncio
from collections.abc import Callable
from typing import Any, BinaryIO

from fastapi import FastAPI, HTTPException, Request, Response, Security
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.requests import ClientDisconnect

from chainlift.export.runtime import OnnxModel
from chainlift.serving.endpoints import DecideEndpoint, Runner, ScoreEndpoint
from chainlift.serving.ledger import SpendLedger
from chainlift.serving.metrics import Metrics
from chainlift.serving.middleware import RequestMiddleware
from chainlift.version import __version__

MAX_BYTES = 4 * 2**20
_MAX_INLINE_BYTES = 2**13  # a smaller body takes less time to process than to dispatch to a thread
_MAX_CONCURRENT_BATCHES = 2


def build_app(
    model: OnnxModel, ledger: SpendLedger | None = None, token: str | None = None, decision_log: BinaryIO | None = None
) -> FastAPI:
    """Build the application. `/decide` applies the plan of `ledger`, and is a 404 without one."""
    app = FastAPIOffline(
        title="chainlift",
        version=__version__,
        description="Send one row as an object, or many as a list. Give every column, with null for a missing value.",
        redoc_url=None,
        swagger_ui_parameters={"docExpansion": "full"},
        telemetry={"tracing": False, "metrics": False, "logs": False},  # it would record request data
    )
    metrics = Metrics(ledger)
    app.add_middleware(RequestMiddleware, token=token, metrics=metrics)
    _add_route(app, "score", ScoreEndpoint(model), metrics, bool(token))
    if ledger:
        _add_route(app, "decide", DecideEndpoint(model, ledger, metrics, decision_log), metrics, bool(token))
    else:

        @app.post("/decide", include_in_schema=False)
        async def reject_decision() -> None:
            raise HTTPException(404, "There is no plan to decide by. Start the service with --plan plan.json.")

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Liveness check. It requires no token."""
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    def prometheus_metrics() -> Response:
        """Request counts and latency, rows, decisions, budget and cap usage, and memory, in Prometheus's format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def redirect_to_docs() -> Response:
        return RedirectResponse("docs")

    return app


def _add_route(
    app: FastAPI, name: str, endpoint: ScoreEndpoint | DecideEndpoint, metrics: Metrics, requires_token: bool
) -> None:
    row_counter, batch_semaphore = metrics.rows.labels(f"/{name}"), asyncio.Semaphore(_MAX_CONCURRENT_BATCHES)

    async def respond(body: bytes, run: Runner) -> Response:
        rows, is_list = await run(endpoint.parser.parse_body, body)
        results = await endpoint.handle_rows(rows, run) if rows else []
        row_counter.inc(len(rows))
        content = await run(to_json, results if is_list else results[0], inf_nan_mode="null")
        return Response(content, media_type="application/json")

    async def handle_request(request: Request) -> Response:
        body = await _read_body(request)
        if len(body) <= _MAX_INLINE_BYTES:
            return await respond(body, _run_inline)
        async with batch_semaphore:
            return await respond(body, run_in_threadpool)

    # The plain route matches first and skips FastAPI's dependency resolution. The second supplies the OpenAPI entry.
    app.add_route(f"/{name}", handle_request, methods=["POST"], include_in_schema=False)
    response_schema = endpoint.parser.describe_batch(endpoint.describe_response())
    app.post(
        f"/{name}",
        name=name,
        description=endpoint.__doc__,
        dependencies=[Security(HTTPBearer(auto_error=False))] * requires_token,  # for OpenAPI; the middleware checks it
        openapi_extra={"requestBody": endpoint.parser.describe_body()},
        responses={
            200: {"content": {"application/json": {"schema": response_schema}}},
            413: {"description": f"More than {MAX_BYTES:,} bytes or {endpoint.parser.max_rows:,} rows."},
            422: {"description": "An invalid row. Each item of `detail` has the field in `loc`, the rule in `msg`."},
        },
    )(handle_request)


async def _run_inline[T](function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
    return function(*arguments, **keywords)


async def _read_body(request: Request) -> bytes:
    """Reject an oversized body as early as possible: by its Content-Length, or else while it streams."""
    chunks, size = [], 0
    try:
        if int(request.headers.get("content-length", 0)) <= MAX_BYTES:
            async for chunk in request.stream():
                chunks.append(chunk)
                if (size := size + len(chunk)) > MAX_BYTES:
                    break
            else:
                return b"".join(chunks)
    except ClientDisconnect:
        raise HTTPException(400, "The request was cut short.") from None
    raise HTTPException(413, f"A request may hold {MAX_BYTES:,} bytes at most. Send its rows in parts.")
