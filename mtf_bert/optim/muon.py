"""Muon (Jordan et al., 2024): Nesterov momentum, made nearly orthogonal. Tables, heads and vectors take AdamW's step.

The step is scaled to the size of AdamW's (Liu et al., 2025), so that one learning rate and one decay serve both.
"""

import math

from mtf_bert.compat import tf
from mtf_bert.config.derived import MUON_ITERATIONS
from mtf_bert.ops.kernel import kernel, like, wide
from mtf_bert.ops.variables import logical_size
from mtf_bert.optim.adam import adam
from mtf_bert.optim.parameter import Parameter, Updated, UpdateScalars, moved, unless_skipped

MOMENTUM, COEFFICIENTS, ADAMS_SIZE = 0.95, (3.4445, -4.7750, 2.0315), 0.2


def _momentum(old: tf.Tensor, gradient: tf.Tensor, scale: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    gradient = wide(gradient) * scale
    new = unless_skipped(scale, MOMENTUM * old + gradient, old)
    return new, gradient + MOMENTUM * new


def _orthogonalize(values: tf.Tensor, *, matrices: tuple[int, ...]) -> tf.Tensor:
    """Newton-Schulz iterations push every singular value towards 1. Rows and columns of padding stay zero."""
    (a, b, c), is_wide = COEFFICIENTS, matrices[-2] <= matrices[-1]
    x = tf.reshape(values, matrices)
    x /= tf.sqrt(tf.reduce_sum(x * x, [-2, -1], keepdims=True)) + 1e-7
    for _ in range(MUON_ITERATIONS):
        gram = tf.matmul(x, x, transpose_a=not is_wide, transpose_b=is_wide)  # the smaller of the two
        factor = b * gram + c * tf.matmul(gram, gram)
        x = a * x + (tf.matmul(factor, x) if is_wide else tf.matmul(x, factor))
    return tf.reshape(x, values.shape)


def _step(
    weight: tf.Tensor, direction: tf.Tensor, rate: tf.Tensor, scale: tf.Tensor, *, size: float, decay: float
) -> tuple[tf.Tensor, tf.Tensor]:
    return moved(weight, rate * (size * direction + decay * wide(weight)), scale)


def muon(parameter: Parameter, step: UpdateScalars) -> Updated:
    """A split matrix is gathered, so that the layout never changes the step. Each expert is a matrix of its own."""
    if not parameter.record.is_block_matrix:
        return adam(parameter, step)
    weight, old, dims = parameter.weight, parameter.slot("muon_m"), parameter.dims
    experts, *sides = parameter.record.matrix_sides(dims)
    matrices = (*[-1] * len(experts), *(math.prod(size for _, size in side) for side in sides))
    whole = dims[len(experts) :]
    size = ADAMS_SIZE * math.sqrt(max(math.prod(map(logical_size, side)) for side in sides))
    new, ahead = kernel(_momentum, [old, parameter.gradient, step.scale], [like(old)] * 2)
    (direction,) = kernel(_orthogonalize, [ahead], [like(ahead)], whole=whole, fuse=False, matrices=matrices)
    inputs = [weight, direction, step.rate, step.scale]
    new_weight, squared_size = kernel(_step, inputs, [like(weight), like(step.rate)], size=size, decay=parameter.decay)
    return Updated(new_weight, {old: new}, squared_size)
