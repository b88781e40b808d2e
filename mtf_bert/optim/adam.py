"""AdamW (Loshchilov and Hutter, 2019), with bias correction."""

import math

from mtf_bert.compat import mtf, tf
from mtf_bert.ops.kernel import kernel, like, wide
from mtf_bert.ops.variables import master_shape, padded_dimension, variable

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-6


def slot(var: mtf.Variable, name: str) -> mtf.Tensor:
    """State that is shaped, padded and split as `var` is."""
    dims = [padded_dimension(dim.name, size, dim.size) for dim, size in zip(var.shape, master_shape(var), strict=True)]
    return variable(var.mesh, f"{var.name}/{name}", dims, tf.zeros_initializer(), trainable=False)


def _adam(
    weight: tf.Tensor,
    mean: tf.Tensor,
    square: tf.Tensor,
    gradient: tf.Tensor,
    rate: tf.Tensor,
    scale: tf.Tensor,
    count: tf.Tensor,
    *,
    decay: float,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    gradient = wide(gradient) * scale
    new_mean = BETA_1 * mean + (1 - BETA_1) * gradient
    new_square = BETA_2 * square + (1 - BETA_2) * gradient * gradient
    mean_correction, square_correction = (-1 / tf.expm1(count * math.log(beta)) for beta in (BETA_1, BETA_2))
    change = new_mean * mean_correction / (tf.sqrt(new_square * square_correction) + EPSILON) + decay * wide(weight)
    new_weight = tf.cast(wide(weight) - rate * change, weight.dtype)
    is_taken = scale > 0
    return (
        tf.where_v2(is_taken, new_weight, weight),
        tf.where_v2(is_taken, new_mean, mean),
        tf.where_v2(is_taken, new_square, square),
    )


def adam(
    var: mtf.Variable, gradient: mtf.Tensor, rate: mtf.Tensor, scale: mtf.Tensor, count: mtf.Tensor, decay: float
) -> mtf.Operation:
    """Update number `count` of `var`, with its gradient multiplied by `scale`. A scale of zero changes nothing."""
    state = [var.value, slot(var, "adam_m"), slot(var, "adam_v")]
    new_state = kernel(_adam, [*state, gradient, rate, scale, count], [like(each) for each in state], decay=decay)
    return mtf.Assign([each.operation for each in state], new_state)
