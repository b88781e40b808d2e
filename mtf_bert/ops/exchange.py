"""Several all-reduces as one."""

from collections.abc import Sequence

from mtf_bert.compat import mtf


class _ReducedTogether(mtf.Operation):
    has_gradient = False

    def __init__(self, tensors: Sequence[mtf.Tensor]) -> None:
        super().__init__(list(tensors), name="reduced_together")
        self._outputs = [mtf.Tensor(self, x.shape, x.dtype, index=index) for index, x in enumerate(tensors)]

    def lower(self, lowering: mtf.Lowering) -> None:
        combine = getattr(lowering.mesh_impl(self), "allreduce_together", list)
        for output, slices in zip(self.outputs, combine([lowering.tensors[x] for x in self.inputs]), strict=True):
            lowering.set_tensor_lowering(output, slices)


def reduced_together(tensors: Sequence[mtf.Tensor]) -> list[mtf.Tensor]:
    """Returns the same values. A mesh that pays for each exchange makes their pending all-reduces in few."""
    return _ReducedTogether(tensors).outputs
