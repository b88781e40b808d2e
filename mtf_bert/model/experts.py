"""A mixture of experts with top-2 gating (Lepikhin et al., 2020).

Each row is a group of its own, so which tokens an expert takes depends on neither the mesh nor the rest of the batch.
"""

from typing import NamedTuple

from mtf_bert import ops
from mtf_bert.compat import mtf, tf
from mtf_bert.config.derived import FEWEST_SEATS, expert_capacity, expert_seats
from mtf_bert.config.weight_record import Role
from mtf_bert.model.layers import Layers
from mtf_bert.ops.kernel import kernel, like, wide
from mtf_bert.ops.variables import logical_size

EVALUATION_CAPACITY_FACTOR = 4.0


class Routes(NamedTuple):
    """Each of [batch, sequence, experts]."""

    first: tf.Tensor
    chosen: tf.Tensor
    kept: tf.Tensor
    """Chosen, and with room for the token."""
    place: tf.Tensor


def route(gates: tf.Tensor, mask: tf.Tensor, experts: int, factor: float) -> Routes:
    """First choices are seated before second ones, and earlier tokens before later. Padding takes no seat."""
    width, mask = gates.shape.as_list()[-1], tf.cast(mask, tf.int32)[..., None]
    first = tf.one_hot(tf.argmax(gates, -1, output_type=tf.int32), width, dtype=tf.int32)
    second = tf.one_hot(
        tf.argmax(gates - 2 * tf.cast(first, tf.float32), -1, output_type=tf.int32), width, dtype=tf.int32
    )
    first, second = first * mask, second * mask
    room = tf.maximum(expert_capacity(tf.reduce_sum(mask, 1, keepdims=True), experts, factor), FEWEST_SEATS)
    place = first * tf.cumsum(first, 1, exclusive=True)
    place += second * (tf.cumsum(second, 1, exclusive=True) + tf.reduce_sum(first, 1, keepdims=True))
    kept = (first + second) * tf.cast(place < room, tf.int32)
    return Routes(wide(first), wide(first + second), wide(kept), place)


def _seat(gates: tf.Tensor, mask: tf.Tensor, *, experts: int, factor: float, seats: int) -> tuple[tf.Tensor, ...]:
    routes = route(gates, mask, experts, factor)
    return routes.first, routes.chosen, tf.one_hot(routes.place, seats) * routes.kept[..., None]


def _apply_experts(layers: Layers, x: mtf.Tensor) -> mtf.Tensor:
    dims = layers.dims

    def project(source: mtf.Tensor, inputs: mtf.Dimension, outputs: mtf.Dimension, name: str) -> mtf.Tensor:
        kernels = layers.kernel(name, [inputs], [outputs], [dims.experts])
        return mtf.einsum([source, ops.cast(kernels, x.dtype)], source.shape - inputs + outputs)

    inner = layers.activate(project(x, dims.hidden, dims.expert_intermediate, "intermediate"))
    return project(inner, dims.expert_intermediate, dims.hidden, "output")


def mixture_of_experts(layers: Layers, x: mtf.Tensor, mask: mtf.Tensor) -> tuple[mtf.Tensor, mtf.Tensor]:
    """With its balancing loss. Splitting `experts` costs one all-reduce; on the batch's axis, two all-to-alls."""
    dims, config = layers.dims, layers.config
    choices, count = dims.expert_choices, logical_size(dims.experts)
    factor = (
        config.moe_capacity_factor if layers.random else max(config.moe_capacity_factor, EVALUATION_CAPACITY_FACTOR)
    )
    seats = mtf.Dimension("seats", expert_seats(dims.seq.size, count, factor))

    router = layers.kernel("router", [dims.hidden], [choices], role=Role.ROUTER)
    logits = mtf.einsum([ops.cast(x, tf.float32), router], [dims.batch, dims.seq, choices])
    gates = ops.softmax(logits, choices, ops.padding_bias(x.mesh, choices))
    outputs = [like(gates), like(gates), (gates.shape + seats, tf.float32)]
    first, chosen, seating = kernel(
        _seat, [gates, mask], outputs, whole=[dims.seq], experts=count, factor=factor, seats=seats.size
    )
    weights = gates * chosen
    weights /= mtf.reduce_sum(weights, reduced_dim=choices) + 1e-9
    dispatch, combine = (ops.cast(each, x.dtype) for each in (seating, seating * weights))

    if dims.expert_batch == dims.batch:
        dispatch, combine = (mtf.replace_dimensions(each, choices, dims.experts) for each in (dispatch, combine))
        y = _apply_experts(layers, mtf.einsum([x, dispatch], [dims.experts, dims.batch, seats, dims.hidden]))
    else:
        seated = mtf.einsum([x, dispatch], [choices, dims.batch, seats, dims.hidden])
        y = _apply_experts(layers, mtf.reshape(seated, [dims.experts, dims.expert_batch, seats, dims.hidden]))
        y = mtf.reshape(y, seated.shape)

    mask = mtf.to_float(mask)
    tokens = mtf.maximum(mtf.reduce_sum(mask, reduced_dim=dims.seq), 1.0)
    load, appeal = (mtf.reduce_sum(each, reduced_dim=dims.seq) / tokens for each in (first, gates * mask))
    balance = mtf.reduce_sum(load * appeal) * (config.moe_loss_coef * count / dims.batch.size)
    return mtf.einsum([y, combine], x.shape), balance
