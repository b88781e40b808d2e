"""Which operations of an mtf graph a result needs, and lowering some of them a second time."""

import math
from collections.abc import Iterable, Sequence

from mtf_bert.compat import mtf, tf
from mtf_bert.ops.kernel import with_gradient


def reads(operation: mtf.Operation) -> list[mtf.Tensor]:
    """Its inputs, with those that mtf's own loops and dependencies don't declare."""
    inner = [*getattr(operation, "_body_ops", ()), *getattr(operation, "_cond_ops", ())]
    waited_for = [each for each in getattr(operation, "_dependencies", ()) if isinstance(each, mtf.Tensor)]
    return [*operation.inputs, *waited_for, *(tensor for each in inner for tensor in reads(each))]


def upstream(operations: Sequence[mtf.Operation], roots: Iterable[mtf.Operation]) -> list[mtf.Operation]:
    """Those of `operations` that the `roots` need, with the roots, in order."""
    needed = set(roots)
    for operation in reversed(operations):
        if operation in needed:
            needed.update(tensor.operation for tensor in reads(operation))
            needed.update(getattr(operation, "_dependencies", ()))
    return [operation for operation in operations if operation in needed]


def downstream(operations: Sequence[mtf.Operation], source: mtf.Tensor) -> list[mtf.Operation]:
    """Those of `operations` that depend on `source`, in order."""
    reached, found = {source}, []
    for operation in operations:
        if not reached.isdisjoint(reads(operation)):
            reached.update(operation.outputs)
            found.append(operation)
    return found


def matmul_flops(operations: Iterable[mtf.Operation]) -> int:
    """Counts over whole dimensions, with no recomputation. An operation that hides matmuls states its own `flops`."""
    total = 0
    for operation in operations:
        total += getattr(operation, "flops", 0)
        if isinstance(operation, mtf.EinsumOperation) and len(operation.inputs) == 2:
            left, right = (set(x.shape.dims) for x in operation.inputs)
            if (left & right) - set(operation.outputs[0].shape.dims):
                total += 2 * math.prod(dim.size for dim in left | right)
    return total


def lower_all(operations: Sequence[mtf.Operation], lowering: mtf.Lowering) -> None:
    for operation in operations:
        with tf.name_scope(operation.name):
            operation.lower(lowering)


class _LowerAgain(mtf.Operation):
    """Passes `dy` on. Gradients that are lowered after it read a new copy of `operations`, made once `dy` is known."""

    has_gradient = False

    def __init__(self, dy: mtf.Tensor, x: mtf.Tensor, y: mtf.Tensor, operations: Sequence[mtf.Operation]) -> None:
        super().__init__([dy, x, y], name="recompute")
        self._outputs = [mtf.Tensor(self, dy.shape, dy.dtype)]
        self.repeated = operations

    def lower(self, lowering: mtf.Lowering) -> None:
        def after(dy: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
            # A zero that no compiler sees through: it would merge the copy with the first pass.
            return x + tf.cast(tf.minimum(tf.abs(tf.reshape(dy, [-1])[0]), 0), x.dtype)

        dy, x, _ = self.inputs
        lowering.tensors[x] = lowering.mesh_impl(self).slicewise(after, lowering.tensors[dy], lowering.tensors[x])
        lower_all(self.repeated, lowering)
        lowering.set_tensor_lowering(self.outputs[0], lowering.tensors[dy])


def recomputed(y: mtf.Tensor, x: mtf.Tensor, operations: Sequence[mtf.Operation]) -> mtf.Tensor:
    """`y`, which `operations` make from `x`. The backward pass makes it again, so nothing in between is kept."""
    between = downstream(upstream(operations, [y.operation]), x)
    return with_gradient(y, [y], lambda dy: _LowerAgain(dy, x, y, between).outputs)


def made_again(x: mtf.Tensor, y: mtf.Tensor) -> mtf.Tensor:
    """Returns `y`, which was computed from `x`. The backward pass makes `x` again, from its one input."""
    return with_gradient(y, [y], lambda dy: _LowerAgain(dy, x.operation.inputs[0], y, [x.operation]).outputs)
