"""AdamW (Loshchilov and Hutter, 2019) with bias correction, and LAMB (You et al., 2020), which rescales its step."""

import math

from mtf_bert.compat import mtf, tf
from mtf_bert.ops.kernel import Output, kernel, like, wide
from mtf_bert.optim.parameter import Parameter, Updated, UpdateScalars, moved, unless_skipped

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-6
_SCALAR: Output = ([], tf.float32)


def _moments(mean: tf.Tensor, square: tf.Tensor, gradient: tf.Tensor, scale: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    gradient = wide(gradient) * scale
    return (
        unless_skipped(scale, BETA_1 * mean + (1 - BETA_1) * gradient, mean),
        unless_skipped(scale, BETA_2 * square + (1 - BETA_2) * gradient * gradient, square),
    )


def _direction(weight: tf.Tensor, mean: tf.Tensor, square: tf.Tensor, count: tf.Tensor, decay: float) -> tf.Tensor:
    corrections = [-1 / tf.expm1(tf.maximum(count, 1.0) * math.log(beta)) for beta in (BETA_1, BETA_2)]
    return mean * corrections[0] / (tf.sqrt(square * corrections[1]) + EPSILON) + decay * wide(weight)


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
) -> tuple[tf.Tensor, ...]:
    mean, square = _moments(mean, square, gradient, scale)
    new_weight, size = moved(weight, rate * _direction(weight, mean, square, count, decay), scale)
    return new_weight, mean, square, size


def adam(parameter: Parameter, step: UpdateScalars) -> Updated:
    state = [parameter.weight, parameter.slot("adam_m"), parameter.slot("adam_v")]
    inputs, outputs = [*state, parameter.gradient, *step], [*map(like, state), _SCALAR]
    weight, mean, square, size = kernel(_adam, inputs, outputs, decay=parameter.decay)
    return Updated(weight, {state[1]: mean, state[2]: square}, size)


def _lamb_direction(
    weight: tf.Tensor,
    mean: tf.Tensor,
    square: tf.Tensor,
    gradient: tf.Tensor,
    scale: tf.Tensor,
    count: tf.Tensor,
    *,
    decay: float,
) -> tuple[tf.Tensor, ...]:
    mean, square = _moments(mean, square, gradient, scale)
    direction = _direction(weight, mean, square, count, decay)
    return mean, square, direction, tf.stack([tf.reduce_sum(tf.square(wide(x))) for x in (weight, direction)])


def _lamb_step(
    weight: tf.Tensor, direction: tf.Tensor, squares: tf.Tensor, rate: tf.Tensor, scale: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    trust = tf.where_v2(tf.reduce_min(squares) > 0, tf.sqrt(squares[0] / squares[1]), 1.0)
    return moved(weight, rate * trust * direction, scale)


def lamb(parameter: Parameter, step: UpdateScalars) -> Updated:
    """Biases and layer norms take Adam's own step, as in the authors' code."""
    if not parameter.record.decays:
        return adam(parameter, step)
    weight, mean, square = parameter.weight, parameter.slot("adam_m"), parameter.slot("adam_v")
    new_mean, new_square, direction, squares = kernel(
        _lamb_direction,
        [weight, mean, square, parameter.gradient, step.scale, step.count],
        [*[like(mean)] * 3, ([mtf.Dimension("norms", 2)], tf.float32)],
        decay=parameter.decay,
    )
    new_weight, size = kernel(_lamb_step, [weight, direction, squares, step.rate, step.scale], [like(weight), _SCALAR])
    return Updated(new_weight, {mean: new_mean, square: new_square}, size)
