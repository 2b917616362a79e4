"""Numba decorators for this package's kernels, and three vectorisable operations that Numba lacks."""

import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic, register_jitable

from chainlift.parallel.threads import get_thread_count

# Without forceinline, the process that compiles the kernels rounds differently from those that load the cache.
_OPTIONS: dict[str, Any] = {"fastmath": True, "forceinline": True, "error_model": "numpy", "no_cfunc_wrapper": True}
# Numba invalidates a kernel's cache only when its own file changes, so its name includes a checksum of the package.
_SOURCE_CHECKSUM = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a `function` that Python calls. It releases the GIL."""
    function.__qualname__ += f"_{_SOURCE_CHECKSUM:x}"
    dispatcher = njit(nogil=True, **_OPTIONS)(function)
    with suppress(RuntimeError):  # no cache directory is writable, as in a read-only container: each process compiles
        dispatcher.enable_caching()
    return cast(Function, dispatcher)


def inline_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` into the kernels that call it. A call from Python is interpreted."""
    return register_jitable(**_OPTIONS)(function)


def parallel_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` so that its `prange` loop uses the threads of `claim_threads`."""
    options: dict[str, Any] = _OPTIONS | {"parallel": True, "forceinline": False}
    return cast(Function, njit(**options)(function))


def claim_threads(max_count: int) -> int | None:
    """Give this thread's parallel kernels its share of the cores, up to `max_count`. Return None if they cannot run.

    Numba's fallback thread pool aborts when two chains use it at once, and its OpenMP pool aborts after a fork.
    """
    count = min(get_thread_count(), max_count, numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
    if count < 2 or _launch_pool() != os.getpid() or numba.threading_layer() == "workqueue":
        return None
    numba.set_num_threads(count)
    return count


@cache
def _launch_pool() -> int:
    """Return the id of the process that launched Numba's thread pool."""
    numba.get_num_threads()
    return os.getpid()


@inline_kernel
def approximate_tanh(x: np.float32) -> np.float32:
    """Lambert's continued fraction, accurate to 1e-4. Unlike a library call or a table, it lets a loop vectorise."""
    x = min(max(x, np.float32(-4.972)), np.float32(4.972))
    y = x * x
    numerator = np.float32(135135) + y * (np.float32(17325) + y * (np.float32(378) + y))
    return x * numerator / (np.float32(135135) + y * (np.float32(62370) + y * (np.float32(3150) + y * np.float32(28))))


@inline_kernel
def approximate_exp(x: np.float32) -> np.float32:
    """The 32nd power of a Padé approximant, accurate to 1e-5 and vectorisable. It is constant beyond ±30."""
    x = min(max(x, np.float32(-30)), np.float32(30)) / np.float32(32)
    y = x * x
    even, odd = np.float32(1680) + y * (np.float32(180) + y), x * (np.float32(840) + y * np.float32(20))
    power = (even + odd) / (even - odd)
    for _ in range(5):
        power *= power
    return power


def _add_float4(_: Any, target: Any, target_row: Any, addend: Any, addend_row: Any) -> Any:
    """`target[target_row] += addend[addend_row]` in one SIMD addition, for contiguous (n, 4) float32 arrays."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def get_pointer(index: int) -> Any:
            data = context.make_array(signature.args[index])(context, builder, args[index]).data
            return builder.gep(builder.bitcast(data, ir.VectorType(ir.FloatType(), 4).as_pointer()), [args[index + 1]])

        left, right = get_pointer(0), get_pointer(2)
        builder.store(builder.fadd(builder.load(left, align=4), builder.load(right, align=4)), left, align=4)

    return types.void(target, types.intp, addend, types.intp), generate_code


add_float4: Any = intrinsic(_add_float4)
