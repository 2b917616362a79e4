"""A builder of ONNX graphs, which refers to tensors by name."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET, ML_DOMAIN, ML_OPSET, IR_VERSION = 20, "ai.onnx.ml", 5, 10
_BATCH_DIM = "rows"


class GraphBuilder:
    """Each of `columns` becomes an input of the same name, so generated names get a prefix that no column has."""

    def __init__(self, columns: Sequence[str]) -> None:
        self.proto, self._counter = onnx.GraphProto(name="chainlift"), count()
        self._prefix = "_" * max((len(name) - len(name.lstrip("_")) for name in columns), default=0) + "_"

    def generate_name(self) -> str:
        return f"{self._prefix}{next(self._counter)}"

    def add_input(self, name: str, dtype: type) -> str:
        self.proto.input.append(helper.make_tensor_value_info(name, _get_element_type(dtype), [_BATCH_DIM]))
        return name

    def add_output(self, tensor: str, name: str, shape: Sequence[int]) -> None:
        """Output `tensor` as (rows, *shape). Underscores are appended to `name` while an input has it."""
        while any(name == graph_input.name for graph_input in self.proto.input):
            name += "_"
        self.proto.node.append(helper.make_node("Reshape", [tensor, self.add_constant([-1, *shape])], [name]))
        self.proto.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.DOUBLE, [_BATCH_DIM, *shape]))

    def add_constant(self, values: Any) -> str:
        array = np.asarray(values)
        array = array.astype(object) if array.dtype.kind == "U" else array
        self.proto.initializer.append(numpy_helper.from_array(array, name := self.generate_name()))
        return name

    def add_node(self, operator: str, *inputs: str, output_count: int = 1, **attributes: Any) -> str:
        """Return the name of the new node's first output."""
        names = [self.generate_name() for _ in range(output_count)]
        self.proto.node.append(helper.make_node(operator, inputs, names, **attributes))
        return names[0]

    def cast(self, tensor: str, dtype: type, **attributes: Any) -> str:
        return self.add_node("Cast", tensor, to=_get_element_type(dtype), **attributes)

    def concatenate(self, tensors: Sequence[str], axis: int) -> str:
        return tensors[0] if len(tensors) == 1 else self.add_node("Concat", *tensors, axis=axis)

    def gather_columns(self, tensor: str, indices: Any) -> str:
        return self.add_node("Gather", tensor, self.add_constant(indices), axis=1)

    def inline_graph(self, subgraph: onnx.GraphProto, tensor: str) -> str:
        """Apply `subgraph`, which has one input and one output, to `tensor`."""
        subgraph = onnx.compose.add_prefix_graph(subgraph, f"{self.generate_name()}/")
        self.proto.node.append(helper.make_node("Identity", [tensor], [subgraph.input[0].name]))
        for node in subgraph.node:
            del node.metadata_props[:]  # stack traces, which hold this machine's paths
        self.proto.node.extend(subgraph.node)
        self.proto.initializer.extend(subgraph.initializer)
        return subgraph.output[0].name

    def build_model(self) -> onnx.ModelProto:
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(ML_DOMAIN, ML_OPSET)]
        return helper.make_model(self.proto, opset_imports=opsets, ir_version=IR_VERSION, producer_name="chainlift")


def _get_element_type(dtype: type) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
