"""The forward pass's operations as an ONNX graph, in standard operators."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from mtf_bert.config.variable_names import DECODER, WORDS
from mtf_bert.config.weight_record import Weight
from mtf_bert.families.stored import Stored
from mtf_bert.messages import UserError
from mtf_bert.plain.operations import Expert
from mtf_bert.serving.onnx_folder import WEIGHTS

OPSET, _IR_VERSION = 17, 8
_ALIGNMENT = 64
_LARGEST_INT8 = 63  # seven bits: without VNNI, a CPU adds pairs of products in 16 bits, which would overflow
_LARGEST_IN_TABLE = 127  # its rows are floats again before any sum
_OPERATORS = {"matmul": "MatMul", "maximum": "Max", "minimum": "Min"}


class WeightFile:
    """Holds the weights of all an export's graphs, once each, and so beyond the 2 GB that a graph may have."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._written = file, dict[str, list[TensorProto]]()

    def tensors(self, name: str, make: Callable[[], Sequence[np.ndarray]]) -> list[TensorProto]:
        if name not in self._written:
            self._written[name] = [self._write(f"{name}:{n}" if n else name, each) for n, each in enumerate(make())]
        return self._written[name]

    def _write(self, name: str, values: np.ndarray) -> TensorProto:
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        tensor = TensorProto(name=name, dims=values.shape, data_type=helper.np_dtype_to_tensor_dtype(values.dtype))
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in {"location": WEIGHTS, "offset": self._file.tell(), "length": values.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        self._file.write(np.ascontiguousarray(values).data)
        return tensor


def _operator(kind: str, is_reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    return lambda x, y: x.graph.node(kind, *((y, x) if is_reflected else (x, y)))


class Value:
    def __init__(self, graph: "OnnxMath", name: str) -> None:
        self.graph, self.name = graph, name

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("Add", "Sub", "Mul", "Div"))
    __rsub__ = _operator("Sub", is_reflected=True)


def _quantized(kernel: np.ndarray) -> list[np.ndarray]:
    scales = np.maximum(np.abs(kernel).max(0), 1e-20) / np.float32(_LARGEST_INT8)
    return [np.rint(kernel / scales).astype(np.int8), scales]


def _quantized_rows(table: np.ndarray) -> list[np.ndarray]:
    scales = np.maximum(np.abs(table).max(1, keepdims=True), 1e-20) / np.float32(_LARGEST_IN_TABLE)
    return [np.rint(table / scales).astype(np.int8), scales]


class OnnxMath:
    """Builds one graph. It spells GELU and quantized matmuls in the patterns that runtimes know how to fuse."""

    def __init__(self, weights: Mapping[str, Stored], file: WeightFile, int8: bool) -> None:
        self._weights, self._file, self._int8, self.names = weights, file, int8, weights.keys()
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._initializers: dict[str, TensorProto] = {}
        self._rounded_tables: dict[str, tuple[Value, Value]] = {}
        self._quantized_input = functools.cache(lambda x: self._nodes_of("DynamicQuantizeLinear", [x], 3))

    def input(self, name: str, *dims: str, default: np.ndarray | None = None) -> Value:
        self._inputs.append(helper.make_tensor_value_info(name, TensorProto.INT64, dims))
        if default is not None:
            self._initializers[name] = numpy_helper.from_array(default, name)
        return Value(self, name)

    def _constant(self, value: Any) -> Value:
        """A number is a float32. An array keeps its type."""
        name = f"constant_{len(self._initializers)}"
        array = value if isinstance(value, np.ndarray) else np.array(value, np.float32)
        self._initializers[name] = numpy_helper.from_array(array, name)
        return Value(self, name)

    def _nodes_of(self, kind: str, inputs: Sequence[Any], count: int, **attributes: Any) -> list[Value]:
        name = f"{kind}_{len(self._nodes)}"
        names = [(x if isinstance(x, Value) else self._constant(x)).name for x in inputs]
        self._nodes.append(helper.make_node(kind, names, [f"{name}:{n}" for n in range(count)], name, **attributes))
        return [Value(self, each) for each in self._nodes[-1].output]

    def node(self, kind: str, *inputs: Any, **attributes: Any) -> Value:
        return self._nodes_of(kind, inputs, 1, **attributes)[0]

    def _stored(self, name: str, form: Callable[[np.ndarray], Sequence[np.ndarray]]) -> list[Value]:
        tensors = self._file.tensors(name, lambda: form(np.asarray(self._weights[name].read(), np.float32)))
        self._initializers |= {each.name: each for each in tensors}
        return [Value(self, each.name) for each in tensors]

    def weight(self, name: str) -> Value:
        if not self._int8 or name not in (WORDS, DECODER):
            return self._stored(name, lambda x: [x])[0]
        rounded, scales = self._stored(name, _quantized_rows)
        table = self.cast(rounded, float) * scales
        self._rounded_tables[table.name] = rounded, scales
        return table

    def dense(self, x: Value, kernel: Weight, bias: Weight | None, expert: int | None) -> Value:
        rows = math.prod(size for _, size in kernel.inputs)
        if self._int8 and kernel.is_block_matrix:
            rounded, scales = self._stored(kernel.name, lambda w: _quantized(w.reshape(rows, -1)))
            values, scale, zero = self._quantized_input(x)
            products = self.node("MatMulInteger", values, rounded, zero, np.zeros((), np.int8))
            y = self.cast(products, float) * (scale * scales)
        else:
            y = self.node("MatMul", x, *self._stored(kernel.name, lambda w: [w.reshape(rows, -1)]))
        return y + self._stored(bias.name, lambda b: [b.ravel()])[0] if bias else y

    def layer_norm(self, x: Value, scale: Weight, bias: Weight | None, epsilon: float, centre: bool) -> Value:
        gain, shifts = self.weight(scale.name), [self.weight(bias.name)] if bias else []
        if centre:
            return self.node("LayerNormalization", x, gain, *shifts, axis=-1, epsilon=epsilon)
        y = x / self.node("Sqrt", self.node("ReduceMean", self.node("Pow", x, 2), axes=[-1]) + epsilon) * gain
        return y + shifts[0] if shifts else y

    def mixture(self, x: Value, logits: Value, mask: Value, expert: Expert) -> Value:
        raise UserError("an ONNX export can't hold a mixture of experts. Leave out --to onnx, for a SavedModel.")

    def apply(self, function: str, *arguments: Any) -> Value:
        x = arguments[0]
        if function == "gelu":
            return x * (self.node("Erf", x / math.sqrt(2)) + 1) * 0.5
        if function == "silu":
            return x * self.node("Sigmoid", x)
        if function == "gelu_tanh":
            return x * 0.5 * (self.node("Tanh", (x + self.node("Pow", x, 3) * 0.044715) * math.sqrt(2 / math.pi)) + 1)
        return x if function == "linear" else self.node(_OPERATORS.get(function, function.title()), *arguments)

    def reduce(self, function: str, x: Value, axis: int) -> Value:
        if function == "max":  # in this opset, only that takes its axes as an attribute
            return self.node("ReduceMax", x, axes=[axis])
        return (
            self.node("CumSum", x, np.array(axis))
            if function == "cumsum"
            else self.node("ReduceSum", x, np.array([axis]))
        )

    def cast(self, x: Value, to: type) -> Value:
        return self.node("Cast", x, to=TensorProto.FLOAT if to is float else TensorProto.INT64)

    def places(self, ids: Value) -> Value:
        return self.cast(self.node("Range", np.array(0), self.gather(self.node("Shape", ids), 1), np.array(1)), float)

    def gather(self, table: Any, ids: Any, axis: int = 0) -> Value:
        if isinstance(table, Value) and table.name in self._rounded_tables and axis == 0:
            rounded, scales = self._rounded_tables[table.name]  # so that only the rows that are read become floats
            return self.cast(self.gather(rounded, ids), float) * self.gather(scales, ids)
        return self.node("Gather", table, np.array(ids) if isinstance(ids, int) else ids, axis=axis)

    def expand(self, x: Value, *axes: int) -> Value:
        return self.node("Unsqueeze", x, np.array(axes))

    def reshape_last(self, x: Value, sizes: Sequence[int]) -> Value:
        return self.node("Reshape", x, np.array([0, 0, *sizes]))

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        return self.node("Transpose", x, perm=order)

    def slice(self, x: Value, axis: int, start: int, end: int) -> Value:
        return self.node("Slice", x, *(np.array([each]) for each in (start, end, axis)))

    def concat(self, parts: Sequence[Value]) -> Value:
        return self.node("Concat", *parts, axis=-1) if parts[1:] else parts[0]

    def model(self, name: str, outputs: Mapping[str, tuple[Value, Sequence[str | int]]]) -> onnx.ModelProto:
        """Returns the model with only what the `outputs` need. Each comes with its dimensions."""
        nodes = [helper.make_node("Identity", [x.name], [output]) for output, (x, _) in outputs.items()]
        needed = {x.name for x, _ in outputs.values()}
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                nodes.append(node)
                needed.update(node.input)
        inputs, initializers = (
            [x for x in each if x.name in needed] for each in (self._inputs, self._initializers.values())
        )
        ends = [helper.make_tensor_value_info(output, TensorProto.FLOAT, dims) for output, (_, dims) in outputs.items()]
        graph = helper.make_graph(nodes[::-1], name, inputs, ends, initializers)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=_IR_VERSION, producer_name="mtf-bert"
        )
