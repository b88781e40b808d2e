"""Norms over whole logical tensors, however they are split."""

from collections.abc import Sequence
from typing import Any

from mtf_bert.compat import mtf, tf
from mtf_bert.compat.internals import has_pending_allreduce
from mtf_bert.ops.kernel import kernel, sum_in_order, wide


class _Total(mtf.Operation):
    """The sum of scalars, with one all-reduce for all that are split alike."""

    has_gradient = False

    def __init__(self, scalars: Sequence[mtf.Tensor]) -> None:
        super().__init__(list(scalars), name="total")
        self._outputs = [mtf.Tensor(self, mtf.Shape([]), tf.float32)]

    def lower(self, lowering: mtf.Lowering) -> None:
        mesh_impl = lowering.mesh_impl(self)
        by_axes: dict[tuple[int, ...], list[Any]] = {}
        for slices in map(lowering.tensors.get, self.inputs):
            axes, slices = (slices.mesh_axes, slices.laid_out_input) if has_pending_allreduce(slices) else ((), slices)
            by_axes.setdefault(tuple(axes), []).append(slices)
        totals = [
            mesh_impl.allreduce(mesh_impl.slicewise(sum_in_order, *parts), list(axes), "SUM")
            for axes, parts in by_axes.items()
        ]
        lowering.set_tensor_lowering(self.outputs[0], mesh_impl.slicewise(sum_in_order, *totals))


def root_of_total(squares: Sequence[mtf.Tensor]) -> mtf.Tensor:
    return mtf.sqrt(_Total(squares).outputs[0])


def _half_of_squares(x: tf.Tensor) -> tf.Tensor:
    return tf.nn.l2_loss(wide(x))


def global_norm(tensors: Sequence[mtf.Tensor]) -> mtf.Tensor:
    return root_of_total([kernel(_half_of_squares, [x], [([], tf.float32)], fuse=False)[0] for x in tensors]) * 2**0.5
