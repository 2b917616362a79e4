"""Resolving a `model` argument, which is a name, a model file or an estimator, with any settings."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_type_hints

from sklearn.base import clone

from chainlift.config.settings import parse_settings, split_model_list, split_model_name
from chainlift.errors import DataError, MissingExtraError
from chainlift.files import StrPath
from chainlift.keywords import Settings
from chainlift.models.base import FunnelModel
from chainlift.persistence.archive import load
from chainlift.registry import MODELS

type Model = FunnelModel | StrPath
type Models = Mapping[str, Model] | Iterable[Model] | Model
type Candidates = Mapping[str, FunnelModel | MissingExtraError]

_WORKFLOW_PARAMETERS = ("control", "random_state")  # set by --control and --seed
_MODEL_NAMES = ", ".join(map(repr, MODELS))


def create_model(model: Model, seed: int, settings: Settings = ()) -> FunnelModel:
    """Return an unfitted model. A model file or an estimator supplies its settings, not its fitted state.

    A name may include settings, as in `ecup:hidden=64:task_gate=false`.
    """
    estimator = clone(model) if isinstance(model, FunnelModel) else _create_from_text(_get_model_text(model))
    return estimator.set_params(random_state=seed, **convert_settings(estimator, settings))


def load_model(model: Model) -> FunnelModel:
    return model if isinstance(model, FunnelModel) else load(_get_model_text(model))


def _get_model_text(model: object) -> str:
    """Return the name or path that identifies a model."""
    if not isinstance(model, str | os.PathLike):
        actual = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise DataError(f"A model is an estimator such as Auto() or a run's .model, a name or a file; not {actual}.")
    return os.fspath(model)


def _create_from_text(text: str) -> FunnelModel:
    name, settings = split_model_name(text)
    if name in MODELS:
        model = MODELS[name]()
        return model.set_params(**convert_settings(model, settings))
    if Path(text).is_file():
        return clone(load(text))
    raise DataError(f"There is no model {text!r}. Use a model file, or one of: {_MODEL_NAMES}.")


def create_models(models: Models, seed: int) -> Candidates:
    """Return unfitted models by display name. A string may list several, separated by commas.

    A model whose extra is not installed maps to that error, so that the others can still be compared.
    """
    if not isinstance(models, Mapping):
        items = [models] if isinstance(models, FunnelModel | str | os.PathLike) else models
        entries = [entry for item in items for entry in (split_model_list(item) if isinstance(item, str) else [item])]
        by_name: dict[str, Model] = {}
        for entry in filter(None, entries):
            name = type(entry).__name__ if isinstance(entry, FunnelModel) else _get_model_text(entry).strip()
            if name in by_name:
                raise DataError(f"Two models are called {name!r}. List each once or, in Python, name them in a dict.")
            by_name[name] = entry if isinstance(entry, FunnelModel) else name
        models = by_name
    if not models:
        raise DataError(f"--models names 0 models. List one or more of: {_MODEL_NAMES}.")
    candidates: dict[str, FunnelModel | MissingExtraError] = {}
    for name, model in models.items():
        try:
            candidates[str(name)] = create_model(model, seed)
        except MissingExtraError as error:
            candidates[str(name)] = error
    return candidates


def get_settings(model: FunnelModel) -> dict[str, Any]:
    """Return the parameters of `model` that the workflow does not set."""
    return {name: value for name, value in model.get_params().items() if name not in _WORKFLOW_PARAMETERS}


def convert_settings(model: FunnelModel, settings: Settings) -> dict[str, Any]:
    """Return `settings`, converted to the types that `model` declares."""
    annotations = get_type_hints(type(model)) if settings else {}
    return parse_settings(settings, {name: annotations.get(name, Any) for name in get_settings(model)})
