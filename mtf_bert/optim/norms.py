"""Norms over whole logical tensors, however they are split."""

from collections.abc import Sequence

from mtf_bert.compat import mtf, tf


class _SumOfSquares(mtf.Operation):
    has_gradient = False

    def __init__(self, tensors: Sequence[mtf.Tensor]) -> None:
        super().__init__(list(tensors), name="sum_of_squares")
        self._outputs = [mtf.Tensor(self, mtf.Shape([]), tf.float32)]

    def lower(self, lowering: mtf.Lowering) -> None:
        mesh_impl = lowering.mesh_impl(self)
        by_axes: dict[tuple[int, ...], list[object]] = {}  # one all-reduce for all tensors that are split alike
        for tensor in self.inputs:
            axes = tuple(sorted(axis for axis in mesh_impl.tensor_layout(tensor) if axis is not None))
            half = mesh_impl.slicewise(lambda x: tf.nn.l2_loss(tf.cast(x, tf.float32)), lowering.tensors[tensor])
            by_axes.setdefault(axes, []).append(half)
        totals = [
            mesh_impl.allreduce(mesh_impl.slicewise(lambda *x: tf.add_n(x), *halves), list(axes), "SUM")
            for axes, halves in by_axes.items()
        ]
        lowering.set_tensor_lowering(self.outputs[0], mesh_impl.slicewise(lambda *x: 2 * tf.add_n(x), *totals))


def global_norm(tensors: Sequence[mtf.Tensor]) -> mtf.Tensor:
    return mtf.sqrt(_SumOfSquares(tensors).outputs[0])
