"""Running the HTTP server until it receives SIGINT or SIGTERM."""

import gc
import math
import signal
import socket
from contextlib import ExitStack, closing
from pathlib import Path

import uvicorn

from chainlift.errors import DataError
from chainlift.export.runtime import OnnxModel
from chainlift.files import check_output_paths
from chainlift.policy.online import OnlinePlan
from chainlift.progress import logger
from chainlift.serving.app import build_app
from chainlift.serving.ledger import SpendLedger, get_default_path
from chainlift.serving.middleware import is_loopback

_MIN_TOKEN_LENGTH = 16
_KEEP_ALIVE_TIMEOUT = 75  # seconds; above a load balancer's usual 60, so that it never reuses a closing connection
_SHUTDOWN_TIMEOUT = 20  # seconds for in-flight requests after a signal


def serve(
    model: Path,
    plan: Path | None,
    host: str,
    port: int,
    token: str | None,
    log_path: Path | None,
    ledger_path: Path | None,
) -> None:
    _validate_access(host, token)
    if log_path and not plan:
        raise DataError("--log records decisions, and there are none without a plan. Pass --plan too.")
    if ledger_path and not plan:
        raise DataError("--ledger counts a plan's spend, and there is no plan. Pass --plan too.")
    check_output_paths(filter(None, [log_path, ledger_path]), [model, plan])
    onnx_model = OnnxModel.load(model)
    with ExitStack() as stack:
        ledger = None
        if plan:
            online = OnlinePlan.load(plan, onnx_model.metadata.arms, onnx_model.metadata.signature)
            ledger = stack.enter_context(closing(SpendLedger(ledger_path or get_default_path(plan, online), online)))
            check_output_paths(filter(None, [log_path]), [ledger.path])
        listener = stack.enter_context(_open_listener(host, port))
        decision_log = stack.enter_context(log_path.open("ab")) if log_path else None
        # No access log: a request's URL may contain feature values.
        config = uvicorn.Config(
            build_app(onnx_model, ledger, token, decision_log),
            access_log=False,
            log_level="warning",
            server_header=False,
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_TIMEOUT,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT,
        )
        server = uvicorn.Server(config)
        # Uvicorn re-raises the signal after it stops. With the default handlers, the exit status would be nonzero.
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, signal_number, signal.signal(signal_number, server.handle_exit))
        gc.freeze()  # so that garbage collection never traverses the imported libraries during a request
        summary, warnings = _describe_ledger(ledger) if ledger else ("", [])
        address = f"[{host}]" if ":" in host else host
        logger.info("Serving %s at http://%s:%s/docs%s", model, address, listener.getsockname()[1], summary)
        for warning in warnings:
            logger.warning("Note: %s", warning)
        server.run([listener])
    logger.info("Stopped")


def _describe_ledger(ledger: SpendLedger) -> tuple[str, list[str]]:
    """Return the end of the start-up line, and the warnings that follow it."""
    plan, usage = ledger.plan, ledger.read_usage()
    budget = f" of {plan.budget:,.12g}" if math.isfinite(plan.budget) else ""
    warnings = plan.list_unenforced_limits()
    other_ledgers = [path for path in ledger.path.parent.glob("ledger-*.sqlite") if path != ledger.path]
    if other_ledgers and not usage.key_counts:
        warnings.append(
            "This plan starts a new campaign: the spend and answers in "
            f"{max(other_ledgers, key=lambda path: path.stat().st_mtime)} do not count. "
            "To continue a campaign, serve its plan.json, or plan again with its --campaign name."
        )
    return f" with {usage.spend:,.2f}{budget} spent in {ledger.path}", warnings


def _validate_access(host: str, token: str | None) -> None:
    if not (token or is_loopback(host)):
        raise DataError(
            f"--host {host!r} would expose the model to other machines, which needs a token. "
            "Set CHAINLIFT_TOKEN to a long random string, or leave --host out."
        )
    if token and not (len(token) >= _MIN_TOKEN_LENGTH and all("!" <= char <= "~" for char in token)):
        raise DataError(
            f"The token must be at least {_MIN_TOKEN_LENGTH} ASCII characters, without spaces. "
            "Make one with `openssl rand -hex 16`."
        )


def _open_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise DataError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Nagle's algorithm can add 40 ms per response
    return listener
