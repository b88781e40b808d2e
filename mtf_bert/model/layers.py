"""The small layers that the others are made of."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mtf_bert import ops
from mtf_bert.compat import mtf, tf
from mtf_bert.config.bert_config import BertConfig
from mtf_bert.model.dims import Dims
from mtf_bert.ops.joint_matmul import joint_matmul
from mtf_bert.ops.variables import SeededNormal, logical_size, variable

_FAN_IN_VARIANCE = 0.4


@dataclass(frozen=True)
class Layers:
    """Makes layers that agree with one model's config."""

    config: BertConfig
    dims: Dims
    seed: int
    random: ops.RandomStream | None  # None turns dropout off
    dtype: tf.DType
    rows: mtf.Tensor
    """The number of each row in the step's whole batch. With the next two, it keys dropout."""
    tokens: mtf.Tensor
    positions: mtf.Tensor

    def initializer(self, inputs: Sequence[mtf.Dimension]) -> SeededNormal:
        fan_in = math.prod(map(logical_size, inputs))
        return SeededNormal(self.config.initializer_range or math.sqrt(_FAN_IN_VARIANCE / fan_in), self.seed)

    def dense(
        self,
        x: mtf.Tensor,
        inputs: list[mtf.Dimension],
        outputs: list[mtf.Dimension],
        name: str,
        order: list[mtf.Dimension] | None = None,
        has_bias: bool = False,
    ) -> mtf.Tensor:
        """Contract `inputs` into `outputs`, which come last unless `order` gives the result's shape."""
        for dim in set(inputs) & set(outputs):  # a tensor can't hold one name twice
            renamed = mtf.Dimension(f"{dim.name}_in", dim.size)
            x, inputs = mtf.replace_dimensions(x, dim, renamed), [renamed if d == dim else d for d in inputs]
        with tf.variable_scope(name):
            weights = variable(x.mesh, "kernel", inputs + outputs, self.initializer(inputs))
            y = mtf.einsum([x, ops.cast(weights, x.dtype)], order or x.shape - inputs + outputs)
            y = self.scattered(y) if outputs == [self.dims.hidden] else y
            if not (has_bias or self.config.use_bias):
                return y
            return ops.add_bias(y, variable(x.mesh, "bias", outputs, tf.zeros_initializer()))

    def denses(
        self, x: mtf.Tensor, outputs: list[mtf.Dimension], names: Sequence[str], order: list[mtf.Dimension]
    ) -> list[mtf.Tensor]:
        """Applies several dense layers to the hidden states `x`. A GPU does that in one matmul."""
        inputs = [self.dims.hidden]
        if not self.dims.target.is_gpu or len(names) == 1:
            return [self.dense(x, inputs, outputs, name, order) for name in names]
        kernels, biases = [], []
        for name in names:
            with tf.variable_scope(name):
                kernels.append(
                    ops.cast(variable(x.mesh, "kernel", inputs + outputs, self.initializer(inputs)), x.dtype)
                )
                if self.config.use_bias:
                    biases.append(variable(x.mesh, "bias", outputs, tf.zeros_initializer()))
        return [mtf.transpose(y, order) for y in joint_matmul(x, kernels, biases)]

    def normalize(self, x: mtf.Tensor) -> mtf.Tensor:
        dims = x.shape.dims[-1:]
        with tf.variable_scope("layer_norm"):
            scale = variable(x.mesh, "scale", dims, tf.ones_initializer())
            bias = variable(x.mesh, "bias", dims, tf.zeros_initializer()) if self.config.use_bias else None
            return ops.layer_norm(x, scale, bias, self.config.layer_norm_eps, self.config.subtracts_mean)

    def activate(self, x: mtf.Tensor) -> mtf.Tensor:
        return ops.activation(x, self.config.feedforward_intermediate_act)

    def gathered(self, x: mtf.Tensor, beside: mtf.Dimension) -> mtf.Tensor:
        """Returns `x` for a layer that splits `beside`. If the sequence shares that axis, it is gathered."""
        return _renamed(x, self.dims.seq, self.dims.seq_beside(beside))

    def scattered(self, x: mtf.Tensor) -> mtf.Tensor:
        """Undoes `gathered`. If `x` is a partial sum, this is a reduce-scatter."""
        return _renamed(x, self.dims.whole_seq, self.dims.seq)

    def dropout(self, x: mtf.Tensor, name: str, rate: float | None = None) -> mtf.Tensor:
        if self.random is None:
            return x
        tokens = (
            _renamed(self.tokens, self.dims.seq, self.dims.whole_seq)
            if self.dims.whole_seq in x.shape.dims
            else self.tokens
        )
        places = [each for each in (tokens, self.rows) if {*each.shape} <= {*x.shape}][:1]
        return ops.dropout(
            x, self.config.layer_output_dropout_prob if rate is None else rate, self.random, name, places
        )


def _renamed(x: mtf.Tensor, old: mtf.Dimension, new: mtf.Dimension) -> mtf.Tensor:
    return mtf.replace_dimensions(x, old, new) if old != new and old in x.shape.dims else x
