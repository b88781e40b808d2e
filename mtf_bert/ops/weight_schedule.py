"""Decides when split weights are gathered and their gradients scattered, and which of them travel together."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from mtf_bert.compat import mtf, tf
from mtf_bert.config.weight_record import Place
from mtf_bert.ops.graphs import reads
from mtf_bert.ops.split_weights import Gathered, Scattered, gather, scatter
from mtf_bert.ops.variables import record_of
from mtf_bert.xla import tuning


class _Exchange(mtf.Operation):
    """Lowers the outputs of other operations."""

    def __init__(self, mesh: mtf.Mesh, name: str, lower: Callable[[mtf.Lowering], None]) -> None:
        super().__init__([], mesh, name)
        self._outputs, self.lower = list[mtf.Tensor](), lower
        mesh.graph.operations.pop()  # its place is in the schedule


@dataclass
class _Bucket:
    """Holds weights, or gradients, of one block, which travel as one buffer."""

    block: Place | None
    members: list[Gathered | Scattered] = field(default_factory=list)

    def has_space_for(self, new: Gathered | Scattered) -> bool:
        sizes = {each.stored: each.stored.mesh.gathered_bytes(each.outputs[0]) for each in (*self.members, new)}
        return record_of(new.stored.operation).block == self.block and sum(sizes.values()) <= tuning.BUCKET_BYTES


def _weights_read(operation: mtf.Operation) -> Iterator[Gathered]:
    for each in (operation, *getattr(operation, "repeated", ())):
        yield from (x.operation for x in reads(each) if isinstance(x.operation, Gathered))


def _gathers(operations: Sequence[mtf.Operation]) -> dict[mtf.Operation, list[_Bucket]]:
    """Returns the buckets that each operation is the first to read.

    A block's weights are dropped when another block starts. The tables and the heads are gathered once.
    """
    first_read: dict[mtf.Operation, list[_Bucket]] = {}
    held: dict[tuple[mtf.Tensor, tf.DType], _Bucket] = {}
    filling: dict[tf.DType, _Bucket] = {}
    running = None
    for operation in operations:
        for weight in _weights_read(operation):
            block, dtype = record_of(weight.stored.operation).block, weight.outputs[0].dtype
            if block not in (None, running):
                running, held, filling = block, {key: each for key, each in held.items() if not each.block}, {}
            if (weight.stored, dtype) not in held:
                if dtype not in filling or not filling[dtype].has_space_for(weight):
                    filling[dtype] = _Bucket(block)
                    first_read.setdefault(operation, []).append(filling[dtype])
                held[weight.stored, dtype] = filling[dtype]
            held[weight.stored, dtype].members.append(weight)
    return first_read


def scheduled(operations: Sequence[mtf.Operation]) -> list[mtf.Operation]:
    """Returns `operations` with the exchanges that their split weights need, if they have any.

    A gather waits until the bucket before it is first read, and for the scatters that came before that. So it can
    overlap one bucket's work, and no compiler can move it earlier, or merge it with the forward pass's.
    """
    stored = {each.stored.operation for each in operations if isinstance(each, Gathered)}
    result = [each for each in operations if each in stored]  # a bucket reads them before the model does
    operations = [each for each in operations if each not in stored and not isinstance(each, Gathered)]
    gathers, places = _gathers(operations), {operation: n for n, operation in enumerate(operations)}
    gradients, scattered, after = _Bucket(None), list[mtf.Tensor](), list[mtf.Tensor]()

    def send_gradients() -> None:
        if members := gradients.members:
            result.append(_Exchange(members[0].mesh, "scatter", functools.partial(scatter, gradients=members)))
            scattered.append(members[0].outputs[0])
            gradients.members = []

    for operation in operations:
        if isinstance(operation, Scattered):
            if not gradients.has_space_for(operation):
                send_gradients()
            gradients.block = record_of(operation.stored.operation).block
            gradients.members.append(operation)
            continue
        if operation in gathers or any(x.operation in gradients.members for x in reads(operation)):
            send_gradients()
        if operation in gathers:
            activations = sorted(
                (x for x in operation.inputs if x.operation in places), key=lambda x: places[x.operation]
            )
            for bucket in gathers[operation]:
                lower = functools.partial(gather, weights=bucket.members, after=after or activations[-1:])
                result.append(_Exchange(operation.mesh, "gather", lower))
            after, scattered = [*activations[-1:], *scattered], []
        result.append(operation)
    send_gradients()
    return result
