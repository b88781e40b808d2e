"""Activation functions."""

import math

from mtf_bert.compat import mtf, tf
from mtf_bert.ops.kernel import kernel, like, wide, with_gradient

_TANH_SCALE = math.sqrt(2 / math.pi)
_TANH_CUBIC = 0.044715


def _normal_cdf(x: tf.Tensor, exact: bool) -> tf.Tensor:
    if exact:
        return 0.5 + 0.5 * tf.math.erf(x * math.sqrt(0.5))
    return 0.5 + 0.5 * tf.tanh(_TANH_SCALE * (x + _TANH_CUBIC * x * x * x))


def _gelu(x: tf.Tensor, *, exact: bool) -> tf.Tensor:
    return tf.cast(wide(x) * _normal_cdf(wide(x), exact), x.dtype)


def _gelu_gradient(x: tf.Tensor, dy: tf.Tensor, *, exact: bool) -> tf.Tensor:
    x = wide(x)
    cdf = _normal_cdf(x, exact)
    if exact:
        density = tf.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    else:
        density = cdf * (1 - cdf) * (2 * _TANH_SCALE) * (1 + 3 * _TANH_CUBIC * x * x)
    return tf.cast(wide(dy) * (cdf + x * density), dy.dtype)


def gelu(x: mtf.Tensor, exact: bool = True) -> mtf.Tensor:
    """Released BERT weights want the exact form; `mtf.gelu` is the tanh approximation."""
    (y,) = kernel(_gelu, [x], [like(x)], exact=exact)
    return with_gradient(y, [x], lambda dy: kernel(_gelu_gradient, [x, dy], [like(x)], exact=exact))


def _geglu(x: tf.Tensor, gate: tf.Tensor, *, exact: bool) -> tf.Tensor:
    return tf.cast(_gelu(wide(x), exact=exact) * wide(gate), x.dtype)


def _geglu_gradient(x: tf.Tensor, gate: tf.Tensor, dy: tf.Tensor, *, exact: bool) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.cast(_gelu_gradient(x, wide(dy) * wide(gate), exact=exact), x.dtype), _geglu(x, dy, exact=exact)


def gated(x: mtf.Tensor, gate: mtf.Tensor, name: str) -> mtf.Tensor:
    """Returns `activation(x) * gate`. With GELU it is one pass each way, and the activation is never stored."""
    if not name.startswith("gelu"):
        return activation(x, name) * gate
    exact = name == "gelu"
    (y,) = kernel(_geglu, [x, gate], [like(x)], exact=exact)
    return with_gradient(y, [x, gate], lambda dy: kernel(_geglu_gradient, [x, gate, dy], [like(x)] * 2, exact=exact))


_BY_NAME = {
    "gelu": gelu,
    "gelu_tanh": lambda x: gelu(x, exact=False),
    "relu": mtf.relu,
    "tanh": mtf.tanh,
    "linear": lambda x: x,
}


def activation(x: mtf.Tensor, name: str) -> mtf.Tensor:
    """Each maps zero to zero, which keeps a padded `intermediate` invisible."""
    return _BY_NAME[name](x)
