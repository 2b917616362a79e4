"""The metadata of an exported file, and inference on one. This needs ONNX Runtime, and no training dependency."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from chainlift.errors import DataError, summarize_error
from chainlift.files import StrPath
from chainlift.parallel.threads import split_range
from chainlift.stats.potential_outcomes import Outcomes

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or else ONNX Runtime sends telemetry once it is imported
import onnxruntime

FORMAT_VERSION = 1
METADATA_KEY = "chainlift"
ROW_COUNT_INPUT = "rows"  # the only input of a model without features
ISO_DATE = (
    r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
    r"([T ]([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9](\.[0-9]{1,9})?)?(Z|[-+][01][0-9](:[0-5][0-9])?)?)?"
)
# The stored JSON keys, in the order of the fields of `ModelMetadata` and `InputColumn`. They are the file format.
_MODEL_KEYS = ("model", "arms", "stages", "value", "stamp", "columns")
_COLUMN_KEYS = ("name", "kind", "example")
_BATCH_SIZE = 256  # because ONNX Runtime never releases its peak memory
_LOG_LEVEL_FATAL = 4  # messages of lower severity may quote a row


def get_input_name(column: str) -> str:
    return column or "(unnamed)"  # in ONNX an empty name means no input


def get_input_dtype(kind: str) -> type:
    return object if kind in ("category", "date") else np.float64


class InputColumn(NamedTuple):
    name: str
    kind: str  # "number", "boolean", "date" or "category"
    example: Any


class ModelMetadata(NamedTuple):
    model: str
    arms: Sequence[str]
    stages: Sequence[str]
    value: str | None  # the column that the value model was fitted on
    signature: Sequence[float]  # a few predictions, by which a plan identifies its model
    columns: Sequence[InputColumn]  # in the order of the inputs

    def to_json(self) -> str:
        columns = [dict(zip(_COLUMN_KEYS, column, strict=True)) for column in self.columns]
        return json.dumps(dict(zip(_MODEL_KEYS, self, strict=True)) | {"columns": columns, "format": FORMAT_VERSION})

    @classmethod
    def from_json(cls, text: str) -> Self:
        stored = json.loads(text)
        if (version := stored["format"]) > FORMAT_VERSION:
            raise DataError(f"it has format {version}, and this chainlift reads up to {FORMAT_VERSION}: upgrade it")
        stored["columns"] = [InputColumn(*(column[key] for key in _COLUMN_KEYS)) for column in stored["columns"]]
        return cls(*(stored[key] for key in _MODEL_KEYS))


class OnnxModel:
    """An inference session on an exported file. It is thread-safe, and a call uses one thread."""

    def __init__(self, content: bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, _LOG_LEVEL_FATAL
        options.enable_mem_pattern = False  # it would cache a pattern for every batch size
        self._session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        self.metadata = ModelMetadata.from_json(self._session.get_modelmeta().custom_metadata_map[METADATA_KEY])
        outputs = [output.name for output in self._session.get_outputs()]
        self._outputs = [outputs[0], outputs[-1]] if self.metadata.value else outputs[:1]

    @classmethod
    def load(cls, path: StrPath) -> Self:
        content = Path(path).expanduser().read_bytes()
        try:
            exported = cls(content)
            exported.predict({column.name: [column.example] for column in exported.metadata.columns}, 1)
        except Exception as error:  # ONNX Runtime's errors have no common base class
            raise DataError(
                f"{path} is damaged, or is not an exported model ({summarize_error(error)}). "
                "Create one with `chainlift export MODEL --out FILE.onnx`."
            ) from error
        return exported

    def predict(self, columns: Mapping[str, Sequence[Any] | np.ndarray], row_count: int) -> Outcomes:
        """Predict from `columns` of floats, with NaN or None for a missing value, or of text, with "" for one."""
        inputs: dict[str, np.ndarray] = {
            get_input_name(name): np.array(columns[name], get_input_dtype(kind))
            for name, kind, _ in self.metadata.columns
        }
        inputs = inputs or {ROW_COUNT_INPUT: np.zeros(row_count)}
        batches = split_range(row_count, _BATCH_SIZE)
        outputs = [self._session.run(self._outputs, {name: inputs[name][rows] for name in inputs}) for rows in batches]
        return Outcomes(*map(np.concatenate, zip(*outputs, strict=True)))
