"""Several dense layers over one input, as one matmul each way."""

from collections.abc import Sequence

from mtf_bert.compat import mtf, tf
from mtf_bert.ops.bias import add_bias
from mtf_bert.ops.kernel import kernel, like, with_gradient


def _unstack(x: tf.Tensor, *, axis: int) -> tuple[tf.Tensor, ...]:
    return tuple(tf.unstack(x, axis=axis))


def _unstacked(dy: mtf.Tensor, parts: Sequence[mtf.Tensor], axis: int) -> list[mtf.Tensor]:
    """Unlike `mtf.unstack`, it lets the all-reduce of a gradient wait."""
    return kernel(_unstack, [dy], list(map(like, parts)), fuse=False, linear_in=dy, axis=axis)


def joint_matmul(x: mtf.Tensor, kernels: Sequence[mtf.Tensor], biases: Sequence[mtf.Tensor]) -> list[mtf.Tensor]:
    """Contracts the last dimension of `x` with the first of each of the `kernels`, and adds any `biases`."""

    def side_by_side() -> mtf.Tensor:
        """The backward pass joins them again, or a copy of split weights would be kept whole."""
        return mtf.stack(kernels, "joined", 1)

    def gradient(dy: mtf.Tensor) -> list[mtf.Tensor]:
        dkernels = _unstacked(mtf.einsum([x, dy], joined.shape), kernels, 1)
        return [mtf.einsum([dy, side_by_side()], x.shape), *dkernels]

    joined = side_by_side()
    y = with_gradient(mtf.einsum([x, joined], x.shape.dims[:-1] + joined.shape.dims[1:]), [x, *kernels], gradient)
    if biases:
        y = add_bias(y, with_gradient(mtf.stack(biases, "joined"), biases, lambda dy: _unstacked(dy, biases, 0)))
    return mtf.unstack(y, joined.shape.dims[1])
