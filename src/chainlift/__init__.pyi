"""The names that `__init__.py` loads lazily, for type checkers and editors."""

from chainlift import metrics
from chainlift.api import audit, calibrate, compare, evaluate, fit, plan, rank, readout, run, score, tune
from chainlift.datasets.public import load_criteo, load_hillstrom, load_mt_lift
from chainlift.datasets.simulation import simulate
from chainlift.decide.allocation import allocate
from chainlift.errors import DataError, DataWarning
from chainlift.export.api import to_onnx
from chainlift.files import StrPath
from chainlift.models.auto import Auto
from chainlift.models.base import FunnelModel
from chainlift.models.neural.anu import ANUStyle
from chainlift.models.neural.cevae import CEVAE
from chainlift.models.neural.cfrnet import CFRNet
from chainlift.models.neural.descn import DESCN
from chainlift.models.neural.dragonnet import DragonNet
from chainlift.models.neural.ecup import ECUP
from chainlift.models.neural.efin import EFIN
from chainlift.models.neural.esmm import ESMM
from chainlift.models.neural.mixture_of_experts import MMoE, MoE
from chainlift.models.neural.ple import PLE
from chainlift.models.neural.shared_bottom import SharedBottom
from chainlift.models.neural.tarnet import TARNet
from chainlift.models.trees.causal_forest import CausalForest
from chainlift.models.trees.meta_learners import DRLearner, RLearner, SLearner, TLearner, XLearner
from chainlift.parallel.ray.connection import on_ray
from chainlift.persistence.checkpoints import checkpoints
from chainlift.registry import MODELS
from chainlift.version import __version__ as __version__

__all__ = [
    "CEVAE", "DESCN", "ECUP", "EFIN", "ESMM", "MODELS", "PLE", "ANUStyle", "Auto", "CFRNet", "CausalForest",
    "DRLearner", "DataError", "DataWarning", "DragonNet", "MMoE", "MoE", "RLearner", "SLearner", "SharedBottom",
    "TARNet", "TLearner", "XLearner", "allocate", "audit", "calibrate", "checkpoints", "compare", "evaluate", "fit",
    "load", "load_criteo", "load_hillstrom", "load_mt_lift", "metrics", "on_ray", "plan", "rank", "readout", "run",
    "score", "simulate", "to_onnx", "tune",
]  # fmt: skip

def load(path: StrPath) -> FunnelModel: ...
