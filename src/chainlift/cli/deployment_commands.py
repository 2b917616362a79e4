"""The commands that deploy a model without the training stack."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

import chainlift
from chainlift.cli.app import command
from chainlift.cli.output import print_result
from chainlift.errors import require_extra
from chainlift.quoting import escape_controls


@command(sort_key=15)
def export(model: Path, /, *, out: Path) -> None:
    """Write a model as one ONNX file, from raw columns to the funnel, if its predictions agree.

    Args:
        model: A model file.
        out: The ONNX file to write.
    """
    difference = chainlift.to_onnx(model, out)
    print_result(escape_controls(f"Saved {out}. On random rows it differs from the model by {difference:.1g} at most."))


@command(sort_key=16)
def serve(
    model: Path,
    /,
    *,
    plan: Path | None = None,
    ledger: Path | None = None,
    log: Path | None = None,
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65_535))] = 8000,
    token: Annotated[str | None, Parameter(env_var="CHAINLIFT_TOKEN")] = None,
) -> None:
    """Score rows over HTTP, and decide each customer's arm. The page /docs shows how.

    Args:
        model: A file from `chainlift export`.
        plan: The plan.json whose prices decide, within its budget and caps.
        ledger: The SQLite file that holds the campaign's spend and answers. By default it is beside the plan.
        log: A file to append each decision to, as a line of JSON with its key, arm and propensity.
        host: The address to listen on. Any but this machine's own needs a token.
        port: The port to listen on; 0 takes any that is free.
        token: What callers must send as `Authorization: Bearer TOKEN`. The variable hides it from process lists.
    """
    require_extra("serve", "fastapi", "fastapi_offline", "onnxruntime", "prometheus_client", "uvicorn")
    from chainlift.serving.server import serve

    serve(model, plan, host, port, token, log, ledger)
