"""Accumulates gradients. The graph is built once, for one micro-batch, and what must be summed runs in a loop."""

from collections.abc import Callable, Sequence
from typing import Any

from mtf_bert.compat import internals, mtf, tf
from mtf_bert.compat.internals import has_pending_allreduce
from mtf_bert.graph.loss import Loss
from mtf_bert.ops import graphs, lookup
from mtf_bert.ops.kernel import with_gradient
from mtf_bert.ops.split_weights import Gathered
from mtf_bert.ops.weight_schedule import scheduled


class _Turn(mtf.Operation):
    """Outputs the index of the current micro-batch. The loop that is being lowered sets `current`."""

    def __init__(self, mesh: mtf.Mesh) -> None:
        super().__init__([], mesh=mesh, name="micro_batch")
        self._outputs = [mtf.Tensor(self, mtf.Shape([]), tf.int32)]
        self.current: tf.Tensor = None


class _Part(mtf.Operation):
    def __init__(self, turn: mtf.Tensor, parts: tf.Tensor, dims: Sequence[mtf.Dimension]) -> None:
        super().__init__([turn], name="part")
        self._outputs, self._parts = [mtf.Tensor(self, mtf.Shape(dims), parts.dtype)], parts

    def lower(self, lowering: mtf.Lowering) -> None:
        with tf.device(self._parts.device):
            part = tf.gather(self._parts, self.inputs[0].operation.current)
        lowering.set_tensor_lowering(self.outputs[0], lowering.mesh_impl(self).import_tf_tensor(self.outputs[0], part))


class _Sums(mtf.Operation):
    """Sums tensors over micro-batches on each processor, so that the batch is all-reduced once, after the loop."""

    has_gradient = False

    def __init__(self, turn: _Turn, count: int, tensors: Sequence[mtf.Tensor]) -> None:
        needed = graphs.upstream(turn.graph.operations, [tensor.operation for tensor in tensors])
        self._body = graphs.downstream(needed, turn.outputs[0])
        inside = {turn, *self._body}
        read = [*tensors, *(tensor for operation in self._body for tensor in graphs.reads(operation))]
        read = [x.operation.stored if isinstance(x.operation, Gathered) else x for x in read]  # the loop gathers them
        super().__init__([x for x in dict.fromkeys(read) if x.operation not in inside], turn.mesh, "sums")
        self._body = scheduled(self._body)
        self._outputs = [mtf.Tensor(self, x.shape, x.dtype, index=index) for index, x in enumerate(tensors)]
        self._turn, self._count, self._tensors = turn, count, tensors
        self.flops = count * graphs.matmul_flops(self._body)

    def _partial(self, mesh_impl: mtf.MeshImpl, slices: Any, batch_axis: int | None) -> Any:
        """Returns slices that are fully reduced, except for the all-reduce along `batch_axis`."""
        if batch_axis is None:
            return slices
        if has_pending_allreduce(slices) and batch_axis in slices.mesh_axes:
            others = [axis for axis in slices.mesh_axes if axis != batch_axis]
            return mesh_impl.allreduce(slices.laid_out_input, others, "SUM")
        return mesh_impl.slicewise(lambda x: x / mesh_impl.shape[batch_axis].size, slices)

    def lower(self, lowering: mtf.Lowering) -> None:
        mesh_impl = lowering.mesh_impl(self)
        batch_axis = mesh_impl.tensor_dimension_to_mesh_axis(mtf.Dimension("batch", mesh_impl.size))
        pending_axes = [None if batch_axis in mesh_impl.tensor_layout(x) else batch_axis for x in self._tensors]

        def zeros(x: mtf.Tensor, pending_axis: int | None) -> list[tf.Tensor]:
            """Returns zeroed accumulators. Processors that would hold the same sum on one device share one."""
            axes = [axis for axis in (*mesh_impl.tensor_layout(x), pending_axis) if axis is not None]
            shape = mesh_impl.slice_shape(x.shape)
            made = mesh_impl.slicewise(lambda *_: tf.zeros(shape, x.dtype), *map(mesh_impl.laid_out_pcoord, axes))
            return made.tensor_list

        starts = list(map(zeros, self._tensors, pending_axes))
        distinct = {id(each): each for slices in starts for each in slices}

        def add_one(turn: tf.Tensor, totals: list[tf.Tensor]) -> list[tf.Tensor]:
            self._turn.current = turn
            graphs.lower_all(self._body, lowering)
            before, after = dict(zip(distinct, totals, strict=True)), {}
            for tensor, axis, slices in zip(self._tensors, pending_axes, starts, strict=True):
                partial = self._partial(mesh_impl, lowering.tensors[tensor], axis).to_laid_out_tensor()
                for start, value in zip(slices, partial.tensor_list, strict=True):
                    if id(start) not in after:
                        with tf.device(start.device):
                            after[id(start)] = before[id(start)] + value
            return [after[key] for key in distinct]

        for tensor in self.inputs:  # an all-reduce that first happened inside the loop could not be used after it
            lowering.tensors[tensor] = lowering.tensors[tensor].to_laid_out_tensor()
        outside = dict(lowering.tensors)
        repeat = getattr(mesh_impl, "repeat", internals.repeat)
        ends = dict(zip(distinct, repeat(self._count, add_one, list(distinct.values())), strict=True))
        lowering.tensors = outside
        for output, axis, slices in zip(self.outputs, pending_axes, starts, strict=True):
            total = mesh_impl.LaidOutTensor([ends[id(each)] for each in slices])
            lowering.set_tensor_lowering(
                output, total if axis is None else mtf.LazyAllreduceSum(mesh_impl, total, [axis])
            )


def _as_one_batch(x: mtf.Tensor) -> mtf.Tensor:
    """Joins the micro-batches. mtf can't move rows between processors in the same reshape that regroups them."""
    turns, batch, *rest = x.shape.dims
    rows = mtf.Dimension("all_rows", turns.size * batch.size)
    joined = mtf.reshape(mtf.rename_dimension(x, batch.name, rows.name), [rows, *rest])
    return mtf.rename_dimension(joined, rows.name, batch.name)


class MicroBatches:
    def __init__(self, mesh: mtf.Mesh, count: int) -> None:
        self._mesh, self.count = mesh, count
        self._turn = _Turn(mesh) if count > 1 else None

    def feature(self, values: tf.Tensor, names: Sequence[str]) -> mtf.Tensor:
        """Returns one micro-batch of `values`, whose first dimension is the batch."""
        rows, *rest = values.shape.as_list()
        sizes = [rows // self.count, *rest]
        dims = list(map(mtf.Dimension, ("batch", *names), sizes))
        if self._turn is None:
            return mtf.import_tf_tensor(self._mesh, values, dims)
        with tf.device(values.device):
            return _Part(self._turn.outputs[0], tf.reshape(values, [self.count, *sizes]), dims).outputs[0]

    def first_row(self, batch_size: int) -> mtf.Tensor | None:
        if self._turn is None:
            return None
        return _Part(self._turn.outputs[0], tf.range(0, batch_size, batch_size // self.count), []).outputs[0]

    def summed(self, tensors: Sequence[mtf.Tensor]) -> list[mtf.Tensor]:
        """Sums each tensor over the micro-batches. No gradient flows through the sums."""
        return _Sums(self._turn, self.count, tensors).outputs if self._turn else list(map(mtf.stop_gradient, tensors))

    def whole_batch_loss(self, compute: Callable[..., Loss], tensors: Sequence[mtf.Tensor]) -> Loss:
        """Returns one micro-batch's share of a loss over all their rows (Gao et al., 2021).

        A first pass collects the `tensors`. The loss's gradient with respect to them is cached, and each micro-batch
        sends its own part back in the second. Dropout is stateless, so the two passes agree.
        """
        if self._turn is None:
            return compute(*tensors)
        turn, turns = self.first_row(self.count), mtf.Dimension("micro_batch", self.count)
        placed = [mtf.multiply(mtf.one_hot(turn, turns, dtype=x.dtype), x, [turns, *x.shape]) for x in tensors]
        collected = self.summed(placed)
        total, weight, scale = compute(*map(_as_one_batch, collected))
        floats = [n for n, x in enumerate(tensors) if x.dtype.is_floating]
        found = zip(floats, mtf.gradients([total], [collected[n] for n in floats]), strict=True)
        cached = {tensors[n]: gradient for n, gradient in found if gradient is not None}

        def gradient(dy: mtf.Tensor) -> list[mtf.Tensor]:
            own = (lookup(each, turn, turns) * mtf.cast(dy, each.dtype) for each in cached.values())
            return [dy / self.count, *own]  # the first is for variables that `compute` itself reads

        return Loss(with_gradient(total / self.count, [total, *cached], gradient), weight / self.count, scale)
