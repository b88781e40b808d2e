"""Activation functions."""

import math

from mtf_bert.compat import mtf, tf
from mtf_bert.ops.kernel import kernel, like, wide, with_gradient

_TANH_SCALE = math.sqrt(2 / math.pi)
_TANH_CUBIC = 0.044715
_OTHERS = {"relu": mtf.relu, "tanh": mtf.tanh, "linear": lambda x: x}


def _normal_cdf(x: tf.Tensor, exact: bool) -> tf.Tensor:
    if exact:
        return 0.5 + 0.5 * tf.math.erf(x * math.sqrt(0.5))
    return 0.5 + 0.5 * tf.tanh(_TANH_SCALE * (x + _TANH_CUBIC * x * x * x))


def _switch(x: tf.Tensor, name: str) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the share of `x` that GELU or SiLU lets through, and that share's derivative."""
    if name == "silu":
        share = tf.sigmoid(x)
        return share, share * (1 - share)
    share = _normal_cdf(x, exact=name == "gelu")
    if name == "gelu":
        return share, tf.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    return share, share * (1 - share) * (2 * _TANH_SCALE) * (1 + 3 * _TANH_CUBIC * x * x)


def _smooth(x: tf.Tensor, *, name: str) -> tf.Tensor:
    return tf.cast(wide(x) * _switch(wide(x), name)[0], x.dtype)


def _smooth_gradient(x: tf.Tensor, dy: tf.Tensor, *, name: str) -> tf.Tensor:
    share, slope = _switch(wide(x), name)
    return tf.cast(wide(dy) * (share + wide(x) * slope), dy.dtype)


def _gated(x: tf.Tensor, gate: tf.Tensor, *, name: str) -> tf.Tensor:
    return tf.cast(_smooth(wide(x), name=name) * wide(gate), x.dtype)


def _gated_gradient(x: tf.Tensor, gate: tf.Tensor, dy: tf.Tensor, *, name: str) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.cast(_smooth_gradient(x, wide(dy) * wide(gate), name=name), x.dtype), _gated(x, dy, name=name)


def gated(x: mtf.Tensor, gate: mtf.Tensor, name: str) -> mtf.Tensor:
    """Returns `activation(x) * gate`. With GELU or SiLU it is one pass each way, and the activation is never stored."""
    if name in _OTHERS:
        return activation(x, name) * gate
    (y,) = kernel(_gated, [x, gate], [like(x)], name=name)
    return with_gradient(y, [x, gate], lambda dy: kernel(_gated_gradient, [x, gate, dy], [like(x)] * 2, name=name))


def activation(x: mtf.Tensor, name: str) -> mtf.Tensor:
    """Each maps zero to zero, which keeps a padded `intermediate` invisible. `mtf.gelu` is our gelu_tanh."""
    if name in _OTHERS:
        return _OTHERS[name](x)
    (y,) = kernel(_smooth, [x], [like(x)], name=name)
    return with_gradient(y, [x], lambda dy: kernel(_smooth_gradient, [x, dy], [like(x)], name=name))
