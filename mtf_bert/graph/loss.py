"""A loss as a task returns it."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # an ONNX export is served without TensorFlow
    from mtf_bert.compat import mtf


class Loss(NamedTuple):
    """Holds a weighted mean as a sum and a weight, so that batches and micro-batches combine exactly."""

    total: mtf.Tensor
    """The weighted sum of the losses, a scalar."""
    weight: mtf.Tensor
    """The sum of the weights, a scalar."""
    scale: float = 1.0
    """The mean's factor in the training loss."""

    @classmethod
    def of(cls, losses: mtf.Tensor, weights: mtf.Tensor, scale: float = 1.0) -> Loss:
        """Returns the `Loss` of a tensor of `losses`, each multiplied by its weight."""
        from mtf_bert.compat import mtf

        return cls(mtf.reduce_sum(losses * weights), mtf.reduce_sum(weights), scale)
