"""The small layers that the others are made of."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from mtf_bert import ops
from mtf_bert.compat import mtf, tf
from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.lora import RANK, Lora
from mtf_bert.config.weight_record import Part, Place, Role, Weight
from mtf_bert.model.dims import Dims
from mtf_bert.ops.joint_matmul import joint_matmul
from mtf_bert.ops.variables import SeededNormal, full_name, logical_size, weight

_FAN_IN_VARIANCE = 0.4
_ADAPTER_VARIANCE = 0.43  # once truncated, it is PEFT's third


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
    place: Place
    """Where the weights that it makes stand."""
    heads_scope: str = ""
    """The start of the names of the model's heads. Empty, or ends in a slash."""
    lora: Lora | None = None

    def at(self, part: Part, block: int | None = None) -> "Layers":
        return replace(self, place=Place(self.place.encoder, part, block))

    def initializer(self, inputs: Sequence[mtf.Dimension]) -> SeededNormal:
        fan_in = math.prod(map(logical_size, inputs))
        return SeededNormal(self.config.initializer_range or math.sqrt(_FAN_IN_VARIANCE / fan_in), self.seed)

    def _weight(self, record: Weight, initializer: Any) -> mtf.Tensor:
        """A frozen matrix is held in the type that it is multiplied in, which changes no result."""
        if not (self.lora and self.lora.freezes(record)):
            return weight(self.rows.mesh, record, initializer)
        return weight(self.rows.mesh, record, initializer, self.dtype if record.is_block_matrix else tf.float32)

    def kernel(
        self,
        name: str,
        inputs: Sequence[mtf.Dimension],
        outputs: Sequence[mtf.Dimension],
        experts: Sequence[mtf.Dimension] = (),
        role: Role = Role.MATRIX,
    ) -> mtf.Tensor:
        record = Weight(f"{name}/kernel", role, self.place, tuple(outputs), tuple(inputs), tuple(experts))
        return self._weight(record, self.initializer(inputs))

    def table(self, name: str, rows: mtf.Dimension, width: mtf.Dimension | None = None) -> mtf.Tensor:
        width = width or self.dims.embedding
        return self._weight(Weight(name, Role.TABLE, self.place, (rows, width)), self.initializer([width]))

    def bias(self, name: str, dims: Sequence[mtf.Dimension], role: Role = Role.BIAS) -> mtf.Tensor:
        return self._weight(Weight(name, role, self.place, tuple(dims)), tf.zeros_initializer())

    def scale(self, name: str, dims: Sequence[mtf.Dimension]) -> mtf.Tensor:
        return self._weight(Weight(name, Role.NORM, self.place, tuple(dims)), tf.ones_initializer())

    def dense(
        self,
        x: mtf.Tensor,
        inputs: list[mtf.Dimension],
        outputs: list[mtf.Dimension],
        name: str,
        order: list[mtf.Dimension] | None = None,
        has_bias: bool | None = None,
    ) -> mtf.Tensor:
        """Contracts `inputs` into `outputs`, which come last unless `order` gives the result's shape."""
        for dim in set(inputs) & set(outputs):  # a tensor can't hold one name twice
            renamed = mtf.Dimension(f"{dim.name}_in", dim.size)
            x, inputs = mtf.replace_dimensions(x, dim, renamed), [renamed if d == dim else d for d in inputs]
        y = mtf.einsum([x, ops.cast(self.kernel(name, inputs, outputs), x.dtype)], order or x.shape - inputs + outputs)
        y = self._with_adapter(y, x, inputs, outputs, name)
        if outputs == [self.dims.hidden]:
            y = self.scattered(y)
        has_bias = self.config.use_bias if has_bias is None else has_bias
        return ops.add_bias(y, self.bias(f"{name}/bias", outputs)) if has_bias else y

    def _with_adapter(
        self, y: mtf.Tensor, x: mtf.Tensor, inputs: list[mtf.Dimension], outputs: list[mtf.Dimension], name: str
    ) -> mtf.Tensor:
        """Adds LoRA's term to the product `y` of `x` and a kernel, if that kernel has one."""
        kernel = Weight(f"{name}/kernel", Role.MATRIX, self.place, tuple(outputs), tuple(inputs))
        if not (self.lora and self.lora.adapts(kernel._replace(name=full_name(kernel.name)))):
            return y
        (down, up), rank = self.lora.matrices(kernel), mtf.Dimension(RANK, self.lora.rank)
        deviation = math.sqrt(_ADAPTER_VARIANCE / math.prod(map(logical_size, inputs)))
        a = self._weight(down._replace(outputs=(rank,)), SeededNormal(deviation, self.seed))
        b = self._weight(up._replace(inputs=(rank,)), tf.zeros_initializer())
        thin = mtf.einsum([x, ops.cast(a, x.dtype)], x.shape - inputs + rank) * self.lora.scale
        return y + mtf.einsum([thin, ops.cast(b, x.dtype)], y.shape)

    def denses(
        self, x: mtf.Tensor, outputs: list[mtf.Dimension], names: Sequence[str], order: list[mtf.Dimension]
    ) -> list[mtf.Tensor]:
        """Applies several dense layers of a block to the hidden states `x`. A GPU does that in one matmul."""
        inputs, has_bias = [self.dims.hidden], self.config.block_has_bias()
        if not self.dims.target.is_gpu or len(names) == 1:
            return [self.dense(x, inputs, outputs, name, order, has_bias) for name in names]
        kernels, biases = [], []
        for name in names:
            kernels.append(ops.cast(self.kernel(name, inputs, outputs), x.dtype))
            if has_bias:
                biases.append(self.bias(f"{name}/bias", outputs))
        products = zip(joint_matmul(x, kernels, biases), names, strict=True)
        return [mtf.transpose(self._with_adapter(y, x, inputs, outputs, name), order) for y, name in products]

    def normalize(self, x: mtf.Tensor) -> mtf.Tensor:
        dims = x.shape.dims[-1:]
        scale = self.scale("layer_norm/scale", dims)
        bias = self.bias("layer_norm/bias", dims, Role.NORM) if self.config.use_bias else None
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
