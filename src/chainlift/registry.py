"""Every model by name. A class is imported on first access."""

import gc
from collections.abc import Iterator, Mapping
from functools import cache
from importlib import import_module
from typing import Any

from chainlift.errors import require_extra

DEFAULT_MODEL = "auto"

# name: (module of chainlift.models, class)
MODEL_CLASSES = {
    "auto": ("auto", "Auto"),
    "ecup": ("neural.ecup", "ECUP"),
    "shared-bottom": ("neural.shared_bottom", "SharedBottom"),
    "moe": ("neural.mixture_of_experts", "MoE"),
    "mmoe": ("neural.mixture_of_experts", "MMoE"),
    "ple": ("neural.ple", "PLE"),
    "esmm": ("neural.esmm", "ESMM"),
    "tarnet": ("neural.tarnet", "TARNet"),
    "cfrnet": ("neural.cfrnet", "CFRNet"),
    "dragonnet": ("neural.dragonnet", "DragonNet"),
    "descn": ("neural.descn", "DESCN"),
    "efin": ("neural.efin", "EFIN"),
    "anu": ("neural.anu", "ANUStyle"),
    "cevae": ("neural.cevae", "CEVAE"),
    "causal-forest": ("trees.causal_forest", "CausalForest"),
    "s-learner": ("trees.meta_learners", "SLearner"),
    "t-learner": ("trees.meta_learners", "TLearner"),
    "x-learner": ("trees.meta_learners", "XLearner"),
    "dr-learner": ("trees.meta_learners", "DRLearner"),
    "r-learner": ("trees.meta_learners", "RLearner"),
}


@cache
def load_module(name: str, prefix: str = "chainlift.") -> Any:
    """Import a module with garbage collection paused, which saves a fifth of the import time."""
    if name.startswith("models.neural."):
        require_extra("torch", "torch")
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        module = import_module(prefix + name)
        import_module("chainlift.parallel.threads").limit_native_pools()  # after the import, which may load some
        return module
    finally:
        if was_enabled:
            gc.enable()


class Registry(Mapping[str, Any]):
    def __getitem__(self, name: str) -> Any:
        module, cls = MODEL_CLASSES[name]
        return getattr(load_module(f"models.{module}"), cls)

    def __contains__(self, name: object) -> bool:
        return name in MODEL_CLASSES

    def __iter__(self) -> Iterator[str]:
        return iter(MODEL_CLASSES)

    def __len__(self) -> int:
        return len(MODEL_CLASSES)

    def __repr__(self) -> str:
        return f"MODELS({', '.join(self)})"

    def get_name(self, model: object) -> str:
        """Return the name of the class of `model`, or of its nearest registered base class."""
        names = {cls: name for name, (_, cls) in MODEL_CLASSES.items()}
        return next(names[base.__name__] for base in type(model).__mro__ if base.__name__ in names)


MODELS = Registry()
