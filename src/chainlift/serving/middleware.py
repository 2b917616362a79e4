"""ASGI middleware for authentication, request metrics and unhandled exceptions."""

import hmac
import ipaddress
import time
import traceback
from base64 import b64decode
from contextlib import suppress

from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from chainlift.progress import logger
from chainlift.serving.metrics import Metrics

_LABELED_PATHS = ("/score", "/decide", "/health", "/metrics")
# A browser responds to this challenge with a password prompt, so that /docs is usable.
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="chainlift"'}


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


class RequestMiddleware:
    def __init__(self, app: ASGIApp, token: str | None, metrics: Metrics) -> None:
        self.app, self.token, self.metrics = app, token, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        path, start, status = scope["path"] if scope["path"] in _LABELED_PATHS else "other", time.perf_counter(), 0

        async def record_and_send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        rejection = None if path == "/health" else self._check_access(scope["method"], dict(scope["headers"]))
        try:
            await (rejection or self.app)(scope, receive, record_and_send)
        except Exception as error:
            # The message may quote a row, so log only the exception's type and location.
            frame = traceback.extract_tb(error.__traceback__)[-1]
            logger.error("%s failed with %s at %s:%s", path, type(error).__name__, frame.filename, frame.lineno)
            if not status:
                await JSONResponse({"detail": "The service failed. See its log."}, 500)(scope, receive, record_and_send)
        self.metrics.requests.labels(path, status).inc()
        self.metrics.latency.labels(path).observe(time.perf_counter() - start)
        return None

    def _check_access(self, method: str, headers: dict[bytes, bytes]) -> Response | None:
        if method == "POST" and headers.get(b"sec-fetch-site") == b"cross-site":  # CSRF could write to the decision log
            return JSONResponse({"detail": "Pages of other sites may not call the service."}, 403)
        if self.token:
            if hmac.compare_digest(_parse_token(headers.get(b"authorization", b"")), self.token.encode()):
                return None
            return JSONResponse({"detail": "Send the header 'Authorization: Bearer TOKEN'."}, 401, _CHALLENGE)
        # Under DNS rebinding, a web page's own host name resolves to this machine, and the browser sends that name.
        host = headers.get(b"host", b"localhost").decode("latin-1")
        if is_loopback(host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]):
            return None
        return JSONResponse({"detail": "Without a token, the service answers only to localhost or 127.0.0.1."}, 403)


def _parse_token(authorization: bytes) -> bytes:
    scheme, _, credentials = authorization.partition(b" ")
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            return b64decode(credentials).partition(b":")[2]
    return credentials if scheme.lower() == b"bearer" else b""
