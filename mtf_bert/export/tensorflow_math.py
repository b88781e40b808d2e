"""The forward pass's operations in plain TensorFlow."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from mtf_bert.compat import tf2
from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.weight_record import Weight
from mtf_bert.model.experts import EVALUATION_CAPACITY_FACTOR, route
from mtf_bert.plain.operations import Expert, Tensor

_FUNCTIONS = {
    "gelu": tf2.nn.gelu,
    "gelu_tanh": lambda x: tf2.nn.gelu(x, approximate=True),
    "silu": lambda x: x * tf2.sigmoid(x),
    "relu": tf2.nn.relu,
    "linear": tf2.identity,
    "softmax": tf2.nn.softmax,
}


class TensorFlowMath:
    def __init__(self, config: BertConfig, weights: Mapping[str, Any]) -> None:
        self._config, self._weights, self.names = config, weights, weights.keys()

    def weight(self, name: str) -> Tensor:
        return self._weights[name]

    def dense(self, x: Tensor, kernel: Weight, bias: Weight | None, expert: int | None) -> Tensor:
        values = self._weights[kernel.name] if expert is None else self._weights[kernel.name][expert]
        y = tf2.tensordot(x, tf2.reshape(values, [math.prod(size for _, size in kernel.inputs), -1]), 1)
        return y + tf2.reshape(self._weights[bias.name], [-1]) if bias else y

    def layer_norm(self, x: Tensor, scale: Weight, bias: Weight | None, epsilon: float, centre: bool) -> Tensor:
        x = x - tf2.reduce_mean(x, -1, keepdims=True) if centre else x
        x = x * tf2.math.rsqrt(tf2.reduce_mean(x * x, -1, keepdims=True) + epsilon) * self._weights[scale.name]
        return x + self._weights[bias.name] if bias else x

    def mixture(self, x: Tensor, logits: Tensor, mask: Tensor, expert: Expert) -> Tensor:
        config, gates = self._config, tf2.nn.softmax(logits)
        routes = route(gates, mask, config.moe_num_experts, max(config.moe_capacity_factor, EVALUATION_CAPACITY_FACTOR))
        shares = routes.kept * gates / (tf2.reduce_sum(routes.chosen * gates, -1, keepdims=True) + 1e-9)
        y = tf2.zeros_like(x)
        for number in range(config.moe_num_experts):
            tokens = tf2.where(routes.kept[..., number] > 0)
            own = expert(tf2.gather_nd(x, tokens), number)
            y = tf2.tensor_scatter_nd_add(y, tokens, tf2.gather_nd(shares[..., number], tokens)[:, None] * own)
        return y

    def apply(self, function: str, *arguments: Tensor) -> Tensor:
        return (_FUNCTIONS.get(function) or getattr(tf2, function))(*arguments)

    def reduce(self, function: str, x: Tensor, axis: int) -> Tensor:
        return tf2.cumsum(x, axis) if function == "cumsum" else getattr(tf2, f"reduce_{function}")(x, axis, True)

    def cast(self, x: Tensor, to: type) -> Tensor:
        return tf2.cast(x, tf2.float32 if to is float else tf2.int32)

    def places(self, ids: Tensor) -> Tensor:
        return tf2.cast(tf2.range(tf2.shape(ids)[1]), tf2.float32)

    def gather(self, table: Tensor, ids: Tensor, axis: int = 0) -> Tensor:
        return tf2.gather(table, ids, axis=axis)

    def expand(self, x: Tensor, *axes: int) -> Tensor:
        for axis in axes:
            x = tf2.expand_dims(x, axis)
        return x

    def reshape_last(self, x: Tensor, sizes: Sequence[int]) -> Tensor:
        return tf2.reshape(x, [tf2.shape(x)[0], tf2.shape(x)[1], *sizes])

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        return tf2.transpose(x, order)

    def slice(self, x: Tensor, axis: int, start: int, end: int) -> Tensor:
        return x[(*[slice(None)] * axis, slice(start, end))]

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return tf2.concat(parts, -1)
