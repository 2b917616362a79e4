"""Serializing a task, with its large arrays in Ray's object store, where one copy serves a whole machine."""

import io
import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import ray
from ray import cloudpickle

from chainlift.parallel.context import DiskBuffer

_MAX_INLINE_BYTES = 2**17

type BufferCache = WeakKeyDictionary[DiskBuffer, ray.ObjectRef]  # the buffers that earlier tasks have uploaded


@dataclass(frozen=True)
class SerializedTask:
    pickled: ray.ObjectRef
    external: list[tuple[ray.ObjectRef, bool]]  # each array outside the pickle, and whether it is a DiskBuffer

    def deserialize(self) -> Callable:
        """Load in a worker, which has one core. A buffer is fetched only while in use, so Ray may spill the others."""
        os.environ["LOKY_MAX_CPU_COUNT"] = "1"
        external = self.external

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, index: int) -> Any:
                reference, is_buffer = external[index]
                return partial(ray.get, reference) if is_buffer else ray.get(reference)

        return Unpickler(io.BytesIO(ray.get(self.pickled))).load()


def serialize_task(function: Callable, buffers: BufferCache) -> SerializedTask:
    external: list[tuple[ray.ObjectRef, bool]] = []
    memo: dict[int, tuple[int, Any]] = {}  # holds the value too, so that its id is not reused

    class Pickler(cloudpickle.CloudPickler):
        def persistent_id(self, value: Any) -> int | None:
            is_buffer = isinstance(value, DiskBuffer)
            if not (is_buffer or (isinstance(value, np.ndarray) and value.nbytes > _MAX_INLINE_BYTES)):
                return None
            if id(value) not in memo:
                memo[id(value)] = len(external), value
                if is_buffer and value not in buffers:
                    buffers[value] = ray.put(value())
                external.append((buffers[value] if is_buffer else ray.put(value), is_buffer))
            return memo[id(value)][0]

    Pickler(file := io.BytesIO()).dump(function)
    return SerializedTask(ray.put(file.getvalue()), external)
