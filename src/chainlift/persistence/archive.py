"""The model file: a zip archive of a JSON manifest, arrays as safetensors and boosters as LightGBM text.

A file is not trusted. Nothing in one is run or unpacked to disk, its manifest can name only the types in `schema.py`,
and the memory and time that loading takes stay in proportion to its size.
"""

import json
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from chainlift.config.validation import validate_type
from chainlift.errors import DataError, MissingExtraError, summarize_error
from chainlift.files import StrPath, replace_atomically
from chainlift.persistence.schema import RECORD_SCHEMAS, get_stored_type
from chainlift.persistence.validation import validate_fitted_model
from chainlift.predictors.booster_text import BoosterText
from chainlift.predictors.trees import Booster
from chainlift.registry import MODELS, load_module
from chainlift.version import __version__

FORMAT = 2
MAX_BYTES = 2**30  # unpacked
_ALWAYS_ALLOWED_BYTES = 2**24  # unpacked
_MAX_COMPRESSION_RATIO = 20  # for larger files
_MAX_CONTAINERS, _MAX_DEPTH = 1_000_000, 128  # of the manifest's JSON
_MANIFEST, _ARRAYS = "manifest.json", "arrays.safetensors"


class _NewerReleaseError(Exception):
    """The file seems to come from a later release."""


def save(model: Any, path: StrPath) -> None:
    """Write a fitted estimator of a class in the registry."""
    write_archive(path, model=MODELS.get_name(model), settings=model.get_params(), fitted=model.fitted)


def write_archive(path: StrPath, **entries: Any) -> None:
    """Write `entries`, which may hold arrays, boosters and the classes in `RECORD_SCHEMAS`, atomically."""
    arrays: dict[str, np.ndarray] = {}
    boosters: dict[str, str] = {}

    def serialize(value: Any) -> Any:
        if is_dataclass(value):
            attributes = RECORD_SCHEMAS[stored_type := get_stored_type(value)].attributes
            return {"type": stored_type, **{key: serialize(getattr(value, name)) for key, name in attributes.items()}}
        if isinstance(value, np.ndarray):
            arrays[name := str(len(arrays))] = np.array(value, order="C")
            return {"type": "array", "name": name}
        if isinstance(value, Booster):
            boosters[name := f"booster-{len(boosters)}.txt"] = BoosterText.read(value.model_to_string()).write()
            return {"type": "booster", "name": name}
        if isinstance(value, dict):
            return {"type": "dict", "items": {key: serialize(item) for key, item in value.items()}}
        if isinstance(value, tuple | list):
            return [serialize(item) for item in value]
        return value.item() if isinstance(value, np.generic) else value

    manifest = {"format": FORMAT, "chainlift": __version__} | {key: serialize(item) for key, item in entries.items()}
    text = json.dumps(manifest, indent=1, default=str)
    members: dict[str, str | bytes] = {_MANIFEST: text, _ARRAYS: safetensors.numpy.save(arrays), **boosters}
    if (size := sum(map(len, members.values()))) > MAX_BYTES:
        raise DataError(f"The model would take {size:,} bytes, and the limit is {MAX_BYTES:,}. Fit a smaller one.")
    # A large file is not compressed, so that it cannot exceed the compression ratio that loading allows.
    method = zipfile.ZIP_DEFLATED if size <= _ALWAYS_ALLOWED_BYTES else zipfile.ZIP_STORED
    with replace_atomically(path) as (temporary_path,), zipfile.ZipFile(temporary_path, "w") as archive:
        for name, content in members.items():
            # A fixed date, so that equal models are equal files.
            archive.writestr(zipfile.ZipInfo(name), content, method, compresslevel=1)


def load(path: StrPath) -> Any:
    """Return the fitted estimator that `model.save(path)` wrote. Raise DataError if the file is damaged.

    >>> uplift = chainlift.load("out/model.chainlift").predict(customers)  # (rows, arms - 1)
    """
    with _open_archive(path) as (manifest, deserialize):
        if manifest["model"] not in MODELS:
            raise _NewerReleaseError(f"contains the unknown model {manifest['model']!r:.60}")
        model = MODELS[manifest["model"]](**deserialize(manifest["settings"]))
        model.fitted_ = deserialize(manifest["fitted"])
        validate_fitted_model(model.fitted_)
        return model


def load_entry(path: StrPath, name: str) -> Any:
    with _open_archive(path) as (manifest, deserialize):
        return deserialize(manifest[name])


@contextmanager
def _open_archive(path: StrPath) -> Iterator[tuple[dict[str, Any], Callable[[Any], Any]]]:
    """Yield the manifest and a function that deserializes its entries. Any error in the block counts as damage."""
    try:
        with zipfile.ZipFile(file := Path(path).expanduser()) as archive:
            _check_size(archive, file.stat().st_size)
            yield _read_manifest(archive)
    except _NewerReleaseError as error:
        raise DataError(f"{path} {error}. Upgrade chainlift; if it is the latest, the file is damaged.") from None
    except MissingExtraError as error:
        raise MissingExtraError(f"{path} holds a neural network. {error}") from None
    except FileNotFoundError:
        raise DataError(f"There is no model file {path}. Make one with `chainlift fit` or `chainlift run`.") from None
    except Exception as error:  # damage can surface as almost any error, in zip, JSON, safetensors, LightGBM or torch
        raise DataError(
            f"{path} is damaged, or is not a chainlift model ({summarize_error(error)}). "
            "Copy it again, or fit the model again."
        ) from error


def _check_size(archive: zipfile.ZipFile, file_size: int) -> None:
    size = sum(member.file_size for member in archive.infolist())
    if size > (limit := min(max(_ALWAYS_ALLOWED_BYTES, _MAX_COMPRESSION_RATIO * file_size), MAX_BYTES)):
        raise ValueError(f"it would unpack to {size:,} bytes, and the limit for a file of its size is {limit:,}")
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in archive.infolist()):
        raise ValueError("it is compressed in another way than deflate")


def _check_nesting(text: bytes) -> None:
    """Limit the count and depth of JSON containers before parsing, whose own limit depends on the stack size."""
    if text.count(b"[") + text.count(b"{") > _MAX_CONTAINERS:
        raise ValueError(f"its manifest has more than {_MAX_CONTAINERS:,} lists and records")
    characters = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), "S1")
    unquoted = characters[~np.logical_xor.accumulate(characters == b'"')]
    opening = (unquoted == b"[") | (unquoted == b"{")
    # The first unmatched closing bracket ends parsing, so later ones need not be counted.
    brackets = opening[opening | (unquoted == b"]") | (unquoted == b"}")][: 2 * _MAX_CONTAINERS]
    if np.where(brackets, 1, -1).cumsum().max(initial=0) > _MAX_DEPTH:
        raise ValueError(f"its manifest is nested more than {_MAX_DEPTH} deep")


def _read_manifest(archive: zipfile.ZipFile) -> tuple[dict[str, Any], Callable[[Any], Any]]:
    # Members and arrays can each be read only once, so that a small manifest cannot multiply a large one.
    members = {member.filename: member for member in archive.infolist()}

    def read_member(name: str) -> bytes:
        with archive.open(member := members.pop(name)) as stream:
            return stream.read(member.file_size)  # and no further, whatever the stream holds

    _check_nesting(text := read_member(_MANIFEST))
    manifest = json.loads(text.decode())
    if manifest["format"] > FORMAT:
        raise _NewerReleaseError(f"has format {manifest['format']}, and this chainlift reads up to {FORMAT}")
    arrays = safetensors.numpy.load(read_member(_ARRAYS))

    def deserialize(value: Any) -> Any:
        match value:
            case {"type": "array", "name": name}:
                return arrays.pop(name)
            case {"type": "booster", "name": name}:
                lgb = load_module("lightgbm", prefix="")  # only for a model that has trees
                return lgb.Booster(model_str=BoosterText.read(read_member(name).decode()).write())
            case {"type": "dict", "items": entries}:
                return {key: deserialize(item) for key, item in entries.items()}
            case {"type": stored_type} if schema := RECORD_SCHEMAS.get(stored_type):
                arguments = {schema.attributes[key]: deserialize(item) for key, item in value.items() if key != "type"}
                record = schema.import_class()(**arguments)
                validate_type(vars(record), type(record), type(record).__name__)
                return record
            case dict():
                raise _NewerReleaseError(f"contains a record of the unknown type {value['type']!r:.60}")
            case list():
                return tuple(deserialize(item) for item in value)
        return value

    return manifest, deserialize
