"""What an update rule works on."""

from typing import NamedTuple

from mtf_bert.compat import mtf, tf
from mtf_bert.config.weight_record import Weight
from mtf_bert.layout.plan import Plan
from mtf_bert.ops.kernel import wide
from mtf_bert.ops.variables import master_shape, padded_dimension, state


class Parameter(NamedTuple):
    record: Weight
    weight: mtf.Tensor
    gradient: mtf.Tensor
    dims: list[mtf.Dimension]
    """Those of `weight`, which know their logical sizes."""
    decay: float

    def slot(self, name: str, dims: list[mtf.Dimension] | None = None) -> mtf.Tensor:
        """State that is padded and split as the weight is."""
        dims = self.dims if dims is None else dims
        return state(self.weight.mesh, f"{self.record.name}/{name}", dims, tf.zeros_initializer())


class UpdateScalars(NamedTuple):
    rate: mtf.Tensor
    scale: mtf.Tensor
    """Multiplies the gradient. Zero skips the step."""
    count: mtf.Tensor
    """Of updates, with this one."""


class Updated(NamedTuple):
    weight: mtf.Tensor
    state: dict[mtf.Tensor, mtf.Tensor]
    """Each slot's next value."""
    squared_size: mtf.Tensor


def state_dims(var: mtf.Variable, plan: Plan | None) -> list[mtf.Dimension]:
    """The variable's. With a `plan`, one that is whole takes the batch's name, and so is split as the batch is."""
    dims = [padded_dimension(dim.name, size, dim.size) for dim, size in zip(var.shape, master_shape(var), strict=True)]
    axis = plan.axis_for_state([(dim.name, dim.size) for dim in dims]) if plan else None
    if axis is not None:
        dims[axis] = mtf.Dimension("batch", dims[axis].size)
    return dims


def unless_skipped(scale: tf.Tensor, new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
    return tf.where_v2(scale > 0, tf.cast(new, old.dtype), old)


def moved(weight: tf.Tensor, change: tf.Tensor, scale: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The weight less `change`, unless the step is skipped, and the square of how far it went."""
    new_weight = unless_skipped(scale, wide(weight) - change, weight)
    return new_weight, tf.reduce_sum(tf.square(wide(new_weight) - wide(weight)))
