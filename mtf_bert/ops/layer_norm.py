"""Layer normalisation."""

from mtf_bert.compat import mtf, stablehlo, tf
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


def _stored_statistics(x: tf.Tensor, axis: int, epsilon: float, centre: bool) -> list[tf.Tensor]:
    """Returns `x` with its mean and inverse deviation. Past the barrier, XLA can't keep a float32 copy of `x`."""
    mean = tf.reduce_mean(wide(x), axis, keepdims=True) * float(centre)
    variance = tf.reduce_mean(tf.square(wide(x) - mean), axis, keepdims=True)
    return stablehlo.barrier(x, mean, tf.rsqrt(variance + epsilon))


def _gpu_layer_norm(
    x: tf.Tensor, scale: tf.Tensor, *bias: tf.Tensor, axis: int, epsilon: float, centre: bool
) -> tf.Tensor:
    x, mean, inverse_deviation = _stored_statistics(x, axis, epsilon, centre)
    y = (wide(x) - mean) * inverse_deviation * aligned(scale, (axis,), x.shape.rank)
    if bias:
        y += aligned(bias[0], (axis,), x.shape.rank)
    return tf.cast(y, x.dtype)


def _gpu_gradient(
    x: tf.Tensor, scale: tf.Tensor, dy: tf.Tensor, *, axis: int, epsilon: float, centre: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """One pass sums along each token, and one along the tokens. Left alone, XLA hands float32 tensors between them."""
    x, mean, inverse_deviation = _stored_statistics(x, axis, epsilon, centre)

    def terms(x: tf.Tensor, dy: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return (wide(x) - mean) * inverse_deviation, wide(dy) * aligned(scale, (axis,), x.shape.rank)

    standard, scaled = terms(*stablehlo.barrier(x, dy))
    slope, shift = (tf.reduce_mean(each, axis, keepdims=True) for each in (scaled * standard, scaled))
    standard, scaled = terms(x, dy)
    dx = (scaled - standard * slope - shift * float(centre)) * inverse_deviation
    dscale = tf.reduce_sum(wide(dy) * standard, [other for other in range(x.shape.rank) if other != axis])
    return tf.cast(dx, x.dtype), tf.cast(dscale, scale.dtype)


def layer_norm(x: mtf.Tensor, scale: mtf.Tensor, bias: mtf.Tensor | None, epsilon: float, centre: bool) -> mtf.Tensor:
    """Normalizes along the one dimension of `scale`. Without `centre` the mean stays, which is RMS norm."""
    (dim,) = scale.shape.dims
    biases = [] if bias is None else [bias]
    options = {"whole": [dim], "axis": x.shape.dims.index(dim), "epsilon": epsilon, "centre": centre}

    def gradient(dy: mtf.Tensor) -> list[mtf.Tensor]:
        dx, dscale = kernel(
            _layer_norm_gradient, [x, scale, dy], [like(x), like(scale)], on_gpu=_gpu_gradient, **options
        )
        return [dx, dscale, *(bias_gradient(dy, each) for each in biases)]

    (y,) = kernel(_layer_norm, [x, scale, *biases], [like(x)], on_gpu=_gpu_layer_norm, **options)
    return with_gradient(y, [x, scale, *biases], gradient)
