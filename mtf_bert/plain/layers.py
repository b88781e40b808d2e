"""The small layers that the others are made of, as in `model/layers.py`."""

from typing import NamedTuple

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.weight_record import Dim, Dims, Part, Place, Role, Weight
from mtf_bert.plain.operations import Operations, Tensor


class PlainLayers(NamedTuple):
    """Makes layers whose weights are named under `scope`, and stand at `place`."""

    ops: Operations
    config: BertConfig
    scope: str
    """Empty, or ends in a slash."""
    place: Place

    def within(self, name: str) -> "PlainLayers":
        return self._replace(scope=f"{self.scope}{name}/")

    def at(self, part: Part, block: int | None = None) -> "PlainLayers":
        return self._replace(place=Place(self.place.encoder, part, block))

    @property
    def hidden(self) -> Dim:
        return ("hidden", self.config.d_model)

    @property
    def embedding(self) -> Dim:
        return ("embedding", self.config.embedding_size) if self.config.embedding_size else self.hidden

    def weight(self, name: str, role: Role, outputs: Dims, inputs: Dims = (), experts: Dims = ()) -> Weight:
        return Weight(self.scope + name, role, self.place, outputs, inputs, experts)

    def dense(self, x: Tensor, inputs: Dims, outputs: Dims, name: str, has_bias: bool | None = None) -> Tensor:
        """Contracts the last dimensions of `x`, which are `inputs`, into `outputs`."""
        inputs = tuple((f"{dim[0]}_in", dim[1]) if dim in outputs else dim for dim in inputs)
        has_bias = self.config.use_bias if has_bias is None else has_bias
        bias = self.weight(f"{name}/bias", Role.BIAS, outputs) if has_bias else None
        return self.ops.dense(x, self.weight(f"{name}/kernel", Role.MATRIX, outputs, inputs), bias)

    def normalize(self, x: Tensor, dim: Dim | None = None) -> Tensor:
        """Normalizes along the last dimension, which by default is the hidden one."""
        config, dims = self.config, (dim or self.hidden,)
        scale = self.weight("layer_norm/scale", Role.NORM, dims)
        bias = self.weight("layer_norm/bias", Role.NORM, dims) if config.use_bias else None
        return self.ops.normalize(x, scale, bias, config.layer_norm_eps, config.subtracts_mean)

    def activate(self, x: Tensor) -> Tensor:
        return self.ops.activate(x, self.config.feedforward_intermediate_act)
