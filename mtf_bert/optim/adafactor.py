"""Adafactor (Shazeer and Stern, 2018), with the paper's settings. The learning rate is its relative step size."""

import math

from mtf_bert.compat import mtf, tf
from mtf_bert.ops.kernel import aligned, axes_in, kernel, like, wide
from mtf_bert.ops.variables import logical_size
from mtf_bert.optim.parameter import Parameter, Updated, UpdateScalars, moved, unless_skipped

DECAY_POWER, EPSILON_1, EPSILON_2 = 0.8, 1e-30, 1e-3


def _mean_square(gradient: tf.Tensor, scale: tf.Tensor, *, axes: tuple[int, ...], count: int) -> tf.Tensor:
    return tf.reduce_sum(tf.square(wide(gradient) * scale), axes) / count


def _decayed(old: tf.Tensor, new: tf.Tensor, scale: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    share = count**-DECAY_POWER
    return unless_skipped(scale, (1 - share) * old + share * (new + EPSILON_1), old)


def _direction(
    weight: tf.Tensor, gradient: tf.Tensor, scale: tf.Tensor, *factors: tf.Tensor, axes: tuple[tuple[int, ...], ...]
) -> tuple[tf.Tensor, tf.Tensor]:
    direction = wide(gradient) * scale
    for factor, along in zip(factors, axes, strict=True):
        direction *= tf.rsqrt(tf.maximum(aligned(factor, along, weight.shape.rank), EPSILON_1))
    return direction, tf.stack([tf.reduce_sum(tf.square(wide(x))) for x in (weight, direction)])


def _step(
    weight: tf.Tensor,
    direction: tf.Tensor,
    squares: tf.Tensor,
    rate: tf.Tensor,
    scale: tf.Tensor,
    *,
    count: int,
    decay: float,
) -> tuple[tf.Tensor, tf.Tensor]:
    weight_size, direction_size = tf.unstack(tf.sqrt(squares / count))
    change = tf.maximum(weight_size, EPSILON_2) * direction / tf.maximum(direction_size, 1.0) + decay * wide(weight)
    return moved(weight, rate * change, scale)


def adafactor(parameter: Parameter, step: UpdateScalars) -> Updated:
    """Of a tensor with more than two dimensions, the two largest are factored."""
    weight, dims, state = parameter.weight, parameter.dims, {}

    def moment(name: str, averaged: tuple[int, ...]) -> mtf.Tensor:
        old = parameter.slot(name, [dim for axis, dim in enumerate(dims) if axis not in averaged])
        count = math.prod(logical_size(dims[axis]) for axis in averaged)
        (new,) = kernel(_mean_square, [parameter.gradient, step.scale], [like(old)], axes=averaged, count=count)
        (state[old],) = kernel(_decayed, [old, new, step.scale, step.count], [like(old)])
        return state[old]

    if len(dims) < 2:
        factors = [moment("adafactor_v", ())]
    else:
        row, column = sorted(sorted(range(len(dims)), key=lambda axis: -logical_size(dims[axis]))[:2])
        rows = moment("adafactor_rows", (column,))
        mean = mtf.reduce_sum(rows, reduced_dim=dims[row]) / logical_size(dims[row])
        factors = [rows / mtf.maximum(mean, EPSILON_1), moment("adafactor_columns", (row,))]
    direction, squares = kernel(
        _direction,
        [weight, parameter.gradient, step.scale, *factors],
        [(weight.shape, tf.float32), ([mtf.Dimension("norms", 2)], tf.float32)],
        axes=tuple(axes_in(factor, weight) for factor in factors),
    )
    new_weight, size = kernel(
        _step,
        [weight, direction, squares, step.rate, step.scale],
        [like(weight), ([], tf.float32)],
        count=math.prod(map(logical_size, dims)),
        decay=parameter.decay,
    )
    return Updated(new_weight, state, size)
