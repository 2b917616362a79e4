"""Who should get which offer, within a budget, what that will earn and how sure that is.

Names load on first use, so that importing the package is fast. `__init__.pyi` declares them for type checkers.
"""

from importlib.util import find_spec
from typing import Any

from chainlift.errors import DataError, DataWarning
from chainlift.registry import MODEL_CLASSES, MODELS, load_module
from chainlift.version import __version__ as __version__

_MODULES = {
    **{cls: f"models.{module}" for module, cls in MODEL_CLASSES.values()},
    "allocate": "decide.allocation",
    "checkpoints": "persistence.checkpoints",
    "load": "persistence.archive",
    "on_ray": "parallel.ray.connection",
    "simulate": "datasets.simulation",
    "to_onnx": "export.api",
    **dict.fromkeys(("audit", "calibrate", "compare", "evaluate", "fit", "plan"), "api"),
    **dict.fromkeys(("rank", "readout", "run", "score", "tune"), "api"),
    **dict.fromkeys(("load_criteo", "load_hillstrom", "load_mt_lift"), "datasets.public"),
}

__all__ = ["MODELS", "DataError", "DataWarning", "metrics"]
# Without PyTorch a network's class raises on access, which must not break `help` or `import *`.
__all__ += [name for name, module in _MODULES.items() if not module.startswith("models.neural.") or find_spec("torch")]


def __getattr__(name: str) -> Any:
    if name == "metrics":
        return load_module("metrics")
    if name not in _MODULES:
        raise AttributeError(f"module 'chainlift' has no attribute {name!r}")
    return getattr(load_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
