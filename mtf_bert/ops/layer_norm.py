"""Layer normalisation."""

from mtf_bert.compat import mtf, tf
from mtf_bert.ops.bias import bias_gradient
from mtf_bert.ops.kernel import aligned, kernel, like, wide, with_gradient


def _standardise(x: tf.Tensor, axis: int, epsilon: float, centre: bool) -> tuple[tf.Tensor, tf.Tensor]:
    if centre:
        x -= tf.reduce_mean(x, axis, keepdims=True)
    inverse_deviation = tf.rsqrt(tf.reduce_mean(x * x, axis, keepdims=True) + epsilon)
    return x * inverse_deviation, inverse_deviation


def _layer_norm(x: tf.Tensor, scale: tf.Tensor, *bias: tf.Tensor, axis: int, epsilon: float, centre: bool) -> tf.Tensor:
    y = _standardise(wide(x), axis, epsilon, centre)[0] * aligned(scale, (axis,), x.shape.rank)
    if bias:
        y += aligned(bias[0], (axis,), x.shape.rank)
    return tf.cast(y, x.dtype)


def _layer_norm_gradient(
    x: tf.Tensor, scale: tf.Tensor, dy: tf.Tensor, *, axis: int, epsilon: float, centre: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    standard, inverse_deviation = _standardise(wide(x), axis, epsilon, centre)
    scaled = wide(dy) * aligned(scale, (axis,), x.shape.rank)
    dx = scaled - standard * tf.reduce_mean(scaled * standard, axis, keepdims=True)
    if centre:
        dx -= tf.reduce_mean(scaled, axis, keepdims=True)
    dscale = tf.reduce_sum(wide(dy) * standard, [other for other in range(x.shape.rank) if other != axis])
    return tf.cast(dx * inverse_deviation, x.dtype), tf.cast(dscale, scale.dtype)


def layer_norm(x: mtf.Tensor, scale: mtf.Tensor, bias: mtf.Tensor | None, epsilon: float, centre: bool) -> mtf.Tensor:
    """Normalizes along the one dimension of `scale`. Without `centre` the mean stays, which is RMS norm."""
    (dim,) = scale.shape.dims
    biases = [] if bias is None else [bias]
    options = {"whole": [dim], "axis": x.shape.dims.index(dim), "epsilon": epsilon, "centre": centre}

    def gradient(dy: mtf.Tensor) -> list[mtf.Tensor]:
        dx, dscale = kernel(_layer_norm_gradient, [x, scale, dy], [like(x), like(scale)], **options)
        return [dx, dscale, *(bias_gradient(dy, each) for each in biases)]

    (y,) = kernel(_layer_norm, [x, scale, *biases], [like(x)], **options)
    return with_gradient(y, [x, scale, *biases], gradient)
