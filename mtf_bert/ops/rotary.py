"""Rotary positions (Su et al., 2021). A head's two halves are the two coordinates of the pairs that turn."""

from typing import NamedTuple

from mtf_bert.compat import mtf, tf
from mtf_bert.config.positions import Rotary
from mtf_bert.ops.kernel import aligned, kernel, like, wide, with_gradient


class Rotation(NamedTuple):
    """The angles of each position's pairs. They are computed once, for all layers and heads."""

    cos: mtf.Tensor
    sin: mtf.Tensor


def angles(positions: tf.Tensor, *, width: int, rotary: Rotary) -> tuple[tf.Tensor, tf.Tensor]:
    radians = wide(positions)[..., None] * rotary.frequencies(width)
    return tf.cos(radians) * rotary.amplitude, tf.sin(radians) * rotary.amplitude


def rotation(positions: mtf.Tensor, width: int, rotary: Rotary) -> Rotation:
    output = (positions.shape + mtf.Dimension("rotary_pairs", width // 2), tf.float32)
    return Rotation(*kernel(angles, [positions], [output, output], width=width, rotary=rotary))


def turned(x: tf.Tensor, cos: tf.Tensor, sin: tf.Tensor) -> tf.Tensor:
    first, second = tf.split(x, 2, -1)
    return tf.concat([first * cos - second * sin, second * cos + first * sin], -1)


def _rotate(x: tf.Tensor, cos: tf.Tensor, sin: tf.Tensor, *, axes: tuple[int, ...], sign: float) -> tf.Tensor:
    cos, sin = (aligned(each, axes, x.shape.rank) for each in (cos, sin))
    return tf.cast(turned(wide(x), cos, sign * sin), x.dtype)


def rotate(x: mtf.Tensor, by: Rotation) -> mtf.Tensor:
    """Turns `x` along its last dimension. The gradient turns back, so nothing is kept for it."""
    axes = (*(x.shape.dims.index(dim) for dim in by.cos.shape.dims[:-1]), x.shape.ndims - 1)

    def turn(values: mtf.Tensor, sign: float) -> list[mtf.Tensor]:
        return kernel(_rotate, [values, *by], [like(x)], whole=x.shape.dims[-1:], axes=axes, sign=sign)

    return with_gradient(turn(x, 1.0)[0], [x], lambda dy: turn(dy, -1.0))
