"""The small layers that the others are made of."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mtf_bert import ops
from mtf_bert.compat import mtf, tf
from mtf_bert.config.bert_config import BertConfig
from mtf_bert.model.dims import Dims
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
            if not (has_bias or self.config.use_bias):
                return y
            return ops.add_bias(y, variable(x.mesh, "bias", outputs, tf.zeros_initializer()))

    def normalize(self, x: mtf.Tensor) -> mtf.Tensor:
        dims = x.shape.dims[-1:]
        with tf.variable_scope("layer_norm"):
            scale = variable(x.mesh, "scale", dims, tf.ones_initializer())
            bias = variable(x.mesh, "bias", dims, tf.zeros_initializer()) if self.config.use_bias else None
            return ops.layer_norm(x, scale, bias, self.config.layer_norm_eps, self.config.subtracts_mean)

    def activate(self, x: mtf.Tensor) -> mtf.Tensor:
        return ops.activation(x, self.config.feedforward_intermediate_act)

    def as_memory(self, x: mtf.Tensor) -> mtf.Tensor:
        return mtf.replace_dimensions(x, self.dims.seq, self.dims.memory_seq)

    def dropout(self, x: mtf.Tensor, name: str, rate: float | None = None) -> mtf.Tensor:
        if self.random is None:
            return x
        places = [each for each in (self.tokens, self.rows) if {*each.shape} <= {*x.shape}][:1]
        places += [self.as_memory(self.positions)] if self.dims.memory_seq in x.shape.dims else []
        return ops.dropout(
            x, self.config.layer_output_dropout_prob if rate is None else rate, self.random, name, places
        )
