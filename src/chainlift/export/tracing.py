"""Tracing of NumPy arithmetic into ONNX nodes, so that no formula is implemented twice.

A traced array represents one row. An element is a constant, or a `ColumnReference` to a tensor in the graph. NumPy
itself slices, concatenates and assigns such arrays; only arithmetic adds nodes, one for a whole array.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from scipy.special import expit

from chainlift.export.graph import GraphBuilder
from chainlift.predictors.base import gather_from_table

_OPERATORS: dict[np.ufunc, str] = {
    np.add: "Add",
    np.subtract: "Sub",
    np.multiply: "Mul",
    np.divide: "Div",
    np.minimum: "Min",
    np.maximum: "Max",
    np.negative: "Neg",
    np.absolute: "Abs",
    np.sign: "Sign",
    np.floor: "Floor",
    np.sqrt: "Sqrt",
    np.exp: "Exp",
    np.log: "Log",
    np.tanh: "Tanh",
    expit: "Sigmoid",
}
# The ufuncs that are not one elementwise float64 operator of ONNX Runtime.
_DECOMPOSITIONS: dict[str, Callable[..., np.ndarray]] = {
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "arcsinh": lambda x: np.sign(x) * np.log(abs(x) + np.sqrt(x * x + 1)),
    "fmin": lambda x, maximum: _fill_nan(np.minimum(x, maximum), float(maximum)),
    "matmul": lambda x, w: _apply_nodes(
        x, lambda graph, name: graph.add_node("MatMul", name, graph.add_constant(w.astype(float))), (1, w.shape[1])
    ),
}


@dataclass(frozen=True)
class SymbolicTensor:
    """A float64 tensor (rows, width) in `graph`."""

    graph: GraphBuilder
    name: str
    width: int


@dataclass(frozen=True)
class ColumnReference:
    tensor: SymbolicTensor
    index: int


class TracedArray(np.ndarray):
    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = super().__array_function__(function, types, args, kwargs)
        return result.view(TracedArray) if isinstance(result, np.ndarray) and result.dtype == object else result

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = (), **options: Any) -> Any:
        if method == "accumulate":
            axis = options.get("axis", 0)
            result = np.stack(list(accumulate(np.moveaxis(inputs[0], axis, 0), ufunc)), axis)
        elif method == "__call__" and ufunc.__name__ in _DECOMPOSITIONS:
            result = _DECOMPOSITIONS[ufunc.__name__](*inputs)
        elif method == "__call__" and ufunc in _OPERATORS:
            result = _apply_ufunc(ufunc, np.broadcast_arrays(*inputs))
        else:
            return NotImplemented
        for target in out:
            target[...] = result
        return out[0] if out else result


def trace_tensor(graph: GraphBuilder, name: str, shape: Sequence[int]) -> np.ndarray:
    """Return the traced array (1, *shape) of the float64 tensor `name`, which has as many columns."""
    tensor = SymbolicTensor(graph, name, math.prod(shape))
    references = [ColumnReference(tensor, index) for index in range(tensor.width)]
    return np.array(references).reshape(1, *shape).view(TracedArray)


def to_tensor(array: np.ndarray, like: SymbolicTensor | None = None) -> str:
    """Return the tensor whose columns are `array`'s elements. If all are constants, `like` must give the row count."""
    elements = list(array.flat)
    tensors = list(dict.fromkeys(element.tensor for element in elements if isinstance(element, ColumnReference)))
    like = like or tensors[0]
    graph = like.graph
    if constants := [float(element) for element in elements if not isinstance(element, ColumnReference)]:
        column_shape = graph.add_node("Shape", graph.gather_columns(like.name, [0]))
        expanded = graph.add_node("Expand", graph.add_constant([constants]), column_shape)
        tensors.append(SymbolicTensor(graph, expanded, len(constants)))
    *starts, width = accumulate((tensor.width for tensor in tensors), initial=0)
    offsets, constant_indices = dict(zip(tensors, starts, strict=True)), iter(range(width - len(constants), width))
    indices = [
        offsets[element.tensor] + element.index if isinstance(element, ColumnReference) else next(constant_indices)
        for element in elements
    ]
    concatenated = graph.concatenate([tensor.name for tensor in tensors], axis=1)
    return concatenated if indices == list(range(width)) else graph.gather_columns(concatenated, indices)


@gather_from_table.register
def _trace_lookup(codes: TracedArray, offsets: np.ndarray, table: np.ndarray) -> np.ndarray:
    def add_gather(graph: GraphBuilder, name: str) -> str:
        return graph.cast(graph.add_node("Gather", graph.add_constant(table), graph.cast(name, np.int64)), np.float64)

    return _apply_nodes(codes + offsets, add_gather)


def _fill_nan(array: np.ndarray, value: float) -> np.ndarray:
    def add_where(graph: GraphBuilder, name: str) -> str:
        return graph.add_node("Where", graph.add_node("IsNaN", name), graph.add_constant(value), name)

    return _apply_nodes(array, add_where)


def _apply_nodes(array: np.ndarray, add_nodes: Callable[[GraphBuilder, str], str], shape: tuple = ()) -> np.ndarray:
    """Apply `add_nodes` to an `array` without constants. The result has `shape`, by default that of `array`."""
    if not array.size:
        return array
    graph, shape = array.flat[0].tensor.graph, shape or array.shape
    return trace_tensor(graph, add_nodes(graph, to_tensor(array)), shape).reshape(shape)


def _apply_ufunc(ufunc: np.ufunc, operands: Sequence[np.ndarray]) -> np.ndarray:
    references = [next((x for x in operand.flat if isinstance(x, ColumnReference)), None) for operand in operands]
    if not any(references):
        return ufunc(*(operand.astype(float) for operand in operands)).astype(object).view(TracedArray)
    graph, shape = next(filter(None, references)).tensor.graph, operands[0].shape
    names = [
        to_tensor(operand) if reference else graph.add_constant(operand.astype(float).ravel())
        for operand, reference in zip(operands, references, strict=True)
    ]
    return trace_tensor(graph, graph.add_node(_OPERATORS[ufunc], *names), shape).reshape(shape)
