"""The layers that work on each token by itself, as in `model/feedforward.py` and `model/experts.py`."""

from mtf_bert.config.weight_record import Role
from mtf_bert.plain.layers import PlainLayers
from mtf_bert.plain.operations import Tensor


def feedforward(layers: PlainLayers, x: Tensor) -> Tensor:
    config, hidden = layers.config, (layers.hidden,)
    intermediate = (("intermediate", config.feedforward_intermediate_size),)
    wide = layers.dense(x, hidden, intermediate, "intermediate", config.block_has_bias(is_widening=True))
    if config.gated_feedforward:
        gate = layers.dense(x, hidden, intermediate, "gate", config.block_has_bias(is_widening=True))
        wide = layers.ops.gated(wide, gate, config.feedforward_intermediate_act)
    else:
        wide = layers.activate(wide)
    wide = layers.ops.dropout(wide, config.feedforward_intermediate_dropout_prob)
    return layers.dense(wide, intermediate, hidden, "output", config.block_has_bias())


def mixture_of_experts(layers: PlainLayers, x: Tensor) -> Tensor:
    ops, count, hidden = layers.ops, layers.config.moe_num_experts, (layers.hidden,)
    experts, inner = (("experts", count),), (("expert_intermediate", layers.config.moe_intermediate_size),)
    router = layers.weight("router/kernel", Role.ROUTER, (("expert_choices", count),), hidden)
    widen = layers.weight("intermediate/kernel", Role.MATRIX, inner, hidden, experts)
    narrow = layers.weight("output/kernel", Role.MATRIX, hidden, inner, experts)

    def expert(tokens: Tensor, number: int | None) -> Tensor:
        return ops.dense(layers.activate(ops.dense(tokens, widen, None, number)), narrow, None, number)

    return ops.mixture(x, ops.dense(x, router, None), expert)


FEEDFORWARDS = {"feedforward": feedforward, "moe": mixture_of_experts}
"""By their kind in `BertConfig.block_layers`."""
