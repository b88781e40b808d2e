"""Weights that are stored in slices over the batch's axis, gathered for use, and whose gradients are scattered back."""

import math
from collections.abc import Sequence
from typing import Any

from mtf_bert.compat import mtf, tf
from mtf_bert.compat.internals import has_pending_allreduce
from mtf_bert.ops.kernel import cast_gradient


class Gathered(mtf.Operation):
    """A weight as the model reads it. `source` is the stored tensor, or the float32 weight that this one rounds."""

    def __init__(self, source: mtf.Tensor, dims: Sequence[mtf.Dimension], dtype: tf.DType = tf.float32) -> None:
        super().__init__([source], name="gathered")
        self._outputs = [mtf.Tensor(self, mtf.Shape(dims), dtype)]
        self.stored: mtf.Tensor = source.operation.stored if isinstance(source.operation, Gathered) else source

    def rounded(self, dtype: tf.DType) -> mtf.Tensor:
        """Serves `ops.cast`, so that the slices are rounded before they travel."""
        return Gathered(self.outputs[0], self.outputs[0].shape.dims, dtype).outputs[0]

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[mtf.Tensor]:
        (source,), (dy,) = self.inputs, grad_ys
        return Scattered(dy, source).outputs if source is self.stored else cast_gradient(dy, source)

    def lower(self, lowering: mtf.Lowering) -> None:
        gather(lowering, [self])


class Scattered(mtf.Operation):
    """A weight's gradient, split as the weight is stored."""

    has_gradient = False

    def __init__(self, dy: mtf.Tensor, stored: mtf.Tensor) -> None:
        super().__init__([dy], name="scattered")
        self._outputs, self.stored = [mtf.Tensor(self, stored.shape, stored.dtype)], stored

    def lower(self, lowering: mtf.Lowering) -> None:
        scatter(lowering, [self])


def _unreduced(slices: Any) -> tuple[Any, tuple[int, ...]]:
    """Returns what each processor has, and the axes along which that is still to be summed."""
    return (slices.laid_out_input, tuple(sorted(slices.mesh_axes))) if has_pending_allreduce(slices) else (slices, ())


def delayed(lowering: mtf.Lowering, slices: Any, after: Sequence[mtf.Tensor]) -> Any:
    """Returns `slices` plus a zero that is made from `after`. XLA drops control edges and barriers, but not this."""

    def add_zero(x: tf.Tensor, *anchors: tf.Tensor) -> tf.Tensor:
        total = tf.add_n([tf.cast(tf.reshape(each, [-1])[0], tf.float32) for each in anchors])
        return x + tf.cast(tf.where_v2(tf.is_nan(total), 0.0, tf.minimum(tf.abs(total), 0.0)), x.dtype)

    anchors = [_unreduced(lowering.tensors[x])[0] for x in after]
    return lowering.mesh_impl(after[0]).slicewise(add_zero, slices, *anchors) if after else slices


def _batch_axis(mesh_impl: mtf.MeshImpl) -> tuple[int, int]:
    """Returns the mesh's axis for the batch, and its size."""
    axis = mesh_impl.tensor_dimension_to_mesh_axis(mtf.Dimension("batch", mesh_impl.size))
    return axis, mesh_impl.shape[axis].size


def _split_axis(stored: mtf.Tensor) -> int:
    return stored.shape.dimension_names.index("batch")


def _joined(rows: tf.Tensor, part: list[int], axis: int, whole: list[int]) -> tf.Tensor:
    """Makes one tensor of shape `whole` from a row for each processor, and drops any padding."""
    parts, before = rows.shape.as_list()[0], math.prod(part[:axis])
    values = tf.transpose(tf.reshape(rows, [parts, before, -1]), [1, 0, 2])
    return tf.slice(tf.reshape(values, [*part[:axis], -1, *part[axis + 1 :]]), [0] * len(whole), whole)


def _as_rows(whole: tf.Tensor, part: list[int], axis: int, parts: int) -> tf.Tensor:
    """Undoes `_joined`."""
    if missing := parts * part[axis] - whole.shape.as_list()[axis]:
        whole = tf.pad(whole, [[0, missing if n == axis else 0] for n in range(len(part))])
    return tf.reshape(tf.transpose(tf.reshape(whole, [math.prod(part[:axis]), parts, -1]), [1, 0, 2]), [parts, -1])


def gather(lowering: mtf.Lowering, weights: Sequence[Gathered], after: Sequence[mtf.Tensor] = ()) -> None:
    """Lowers `weights`, which have one type, with one all-gather that starts once the tensors `after` are known."""
    mesh_impl, dtype = lowering.mesh_impl(weights[0]), weights[0].outputs[0].dtype
    wholes = {each.stored: mesh_impl.slice_shape(each.outputs[0].shape) for each in weights}
    parts = [mesh_impl.slice_shape(stored.shape) for stored in wholes]

    def pack(*slices: tf.Tensor) -> tf.Tensor:
        return tf.concat([tf.reshape(tf.cast(x, dtype), [1, -1]) for x in slices], 1)

    def unpack(buffer: tf.Tensor) -> tuple[tf.Tensor, ...]:
        rows = tf.split(buffer, list(map(math.prod, parts)), 1)
        return tuple(map(_joined, rows, parts, map(_split_axis, wholes), wholes.values()))

    own = delayed(lowering, mesh_impl.slicewise(pack, *(lowering.tensors[stored] for stored in wholes)), after)
    buffer = mesh_impl.allconcat(own, _batch_axis(mesh_impl)[0], 0)
    found = dict(zip(wholes, mesh_impl.slicewise(unpack, buffer), strict=True))
    for each in weights:
        lowering.set_tensor_lowering(each.outputs[0], found[each.stored])


def scatter(lowering: mtf.Lowering, gradients: Sequence[Scattered]) -> None:
    """Lowers `gradients`, with one reduce-scatter for all that are still to be summed along the same axes."""
    alike: dict[tuple[int, ...], dict[mtf.Tensor, Any]] = {}
    for each in gradients:
        slices, axes = _unreduced(lowering.tensors[each.inputs[0]])
        alike.setdefault(axes, {})[each.outputs[0]] = slices
    for axes, partial_sums in alike.items():
        _scatter_alike(lowering, partial_sums, axes)


def _scatter_alike(lowering: mtf.Lowering, partial_sums: dict[mtf.Tensor, Any], axes: tuple[int, ...]) -> None:
    mesh_impl = lowering.mesh_impl(next(iter(partial_sums)))
    (mesh_axis, count), parts = _batch_axis(mesh_impl), [mesh_impl.slice_shape(x.shape) for x in partial_sums]

    def pack(*wholes: tf.Tensor) -> tf.Tensor:
        return tf.concat(list(map(_as_rows, wholes, parts, map(_split_axis, partial_sums), [count] * len(parts))), 1)

    def unpack(row: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return tuple(map(tf.reshape, tf.split(row, list(map(math.prod, parts)), 1), parts))

    buffer = mesh_impl.slicewise(pack, *partial_sums.values())
    own = mesh_impl.allsplit(mtf.LazyAllreduceSum(mesh_impl, buffer, list(axes)) if axes else buffer, mesh_axis, 0)
    for output, slices in zip(partial_sums, mesh_impl.slicewise(unpack, own), strict=True):
        lowering.set_tensor_lowering(output, slices)
