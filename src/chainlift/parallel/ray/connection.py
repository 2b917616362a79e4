"""Starting a Ray cluster on this machine, or joining one."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from chainlift.errors import DataError, require_extra, summarize_error
from chainlift.parallel.context import override_execution_context
from chainlift.progress import logger

_LOGGING_OPTIONS: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


@contextmanager
def on_ray(address: str = "local", *, cores: int | None = None) -> Iterator[None]:
    """Within the block, run scoring, training, folds, trials and boosters on Ray. Needs the extra `ray`.

    For example: `with chainlift.on_ray(): scores = chainlift.score(model, "customers.parquet")`.

    Args:
        address: "local" starts a cluster on loopback, and stops it afterwards. HOST:PORT or "auto" joins one. Where Ray
            is already initialised, that connection is used.
        cores: The number that a local cluster uses; all by default.
    """
    require_extra("ray", "ray", "pandas", "pydantic")
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"))
        import ray

        from chainlift.parallel.ray.executor import RayExecutor

        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            if address == "local":
                logger.info("Starting Ray on this machine")
                _restrict_to_loopback(stack)
                ray.init("local", num_cpus=cores, include_dashboard=False, **_LOGGING_OPTIONS)
            else:
                _join_cluster(address)
        stack.enter_context(override_execution_context(executor=RayExecutor()))
        yield


def _restrict_to_loopback(stack: ExitStack) -> None:
    """Ray has no public switch for either of these. If it renames them, `patch` fails before anything starts."""
    # By default, on Linux, it listens on the machine's external address.
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    stack.enter_context(patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", GLOO_SOCKET_IFNAME=loopback))
    stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
    # Without a dashboard this process is only for usage statistics, and even when those are off it asks the cloud
    # providers' metadata addresses where it is running.
    stack.enter_context(patch("ray._private.node.Node.start_api_server"))


def _join_cluster(address: str) -> None:
    import ray

    logger.info("Joining Ray at %s", address)
    if "://" in address:
        raise DataError(
            f"Ray's address is {address!r}, but Ray Data does not work through Ray Client. Run the job on a "
            "machine of the cluster, with the address auto or the HOST:PORT that `ray start` printed."
        )
    try:
        ray.init(address, **_LOGGING_OPTIONS)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise DataError(
            f"Cannot join Ray at {address!r}: {summarize_error(error)}. Use the address that `ray start` printed."
        ) from None
