"""Checks that the TPU computation in a graph is one that XLA compiles, with static shapes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mtf_bert.backends.replicas import REPLICATED, WRITES, portable_attributes
from mtf_bert.compat import internals, tf, tf2
from mtf_bert.messages import UserError

# What only a TPU build of TensorFlow compiles. The computation is cut at these, and what is between is compiled.
_CUTS = WRITES | {
    *("TPUReplicateMetadata", "InfeedDequeueTuple", "OutfeedEnqueueTuple", "ReadVariableOp", "NoOp"),
    *("CrossReplicaSum", "AllToAll", "CollectivePermute"),
    *("Enter", "Exit", "Merge", "Switch", "LoopCond", "NextIteration"),
}
_TPU_TYPES = (tf.float32, tf.bfloat16, tf.int32, tf.uint32, tf.int64, tf.bool, tf.resource)


def _problems(op: tf.Operation) -> Iterator[str]:
    if op.type not in _CUTS and not internals.xla_kernels(op.type):
        yield "is not an operation that XLA compiles"
    for tensor in op.outputs:
        if tensor.dtype not in _TPU_TYPES:
            yield f"computes in {tensor.dtype.name}, which a TPU lacks"
        elif tensor.dtype != tf.resource and not tensor.shape.is_fully_defined():
            yield f"has the shape {tensor.shape}, which is not static"


def _lower_to_hlo(operations: list[tf.Operation]) -> None:
    kept = {op for op in operations if op.type not in _CUTS and all(x.dtype != tf.resource for x in op.outputs)}
    graph = tf.GraphDef(versions=operations[0].graph.graph_def_versions)
    arguments: dict[Any, str] = {}
    results: dict[str, None] = {}
    for op in operations:
        if op not in kept:
            results |= {x.name: None for x in op.inputs if x.op in kept}
            continue
        results |= {
            x.name: None for x in op.outputs if any(REPLICATED not in user.node_def.attr for user in x.consumers())
        }
        inputs = [
            x.name if x.op in kept else arguments.setdefault(x.ref(), f"argument_{len(arguments)}") for x in op.inputs
        ]
        graph.node.add(name=op.name, op=op.type, input=inputs, attr=portable_attributes(op.node_def))
    for reference, name in arguments.items():  # replaced on import; TensorFlow 2.15 objects to even a dead placeholder
        zero = tf.make_tensor_proto(np.zeros([], reference.deref().dtype.as_numpy_dtype))
        attributes = {"dtype": tf.AttrValue(type=zero.dtype), "value": tf.AttrValue(tensor=zero)}
        graph.node.add(name=name, op="Const", attr=attributes)

    def replica(*values: tf.Tensor) -> list[tf.Tensor]:
        return tf.import_graph_def(graph, dict(zip(arguments.values(), values, strict=True)), list(results), name="")

    with internals.eager_mode():
        specs = [tf.TensorSpec(reference.deref().shape, reference.deref().dtype) for reference in arguments]
        tf2.function(replica, jit_compile=True, autograph=False).experimental_get_compiler_ir(*specs)("hlo")


def check_compiles(graph: tf.Graph) -> None:
    operations = [op for op in graph.get_operations() if REPLICATED in op.node_def.attr]
    if not operations:
        return
    internals.start_xla()
    problems = [f"{op.name} ({op.type}) {problem}" for op in operations for problem in _problems(op)]
    if not problems:
        try:
            _lower_to_hlo(operations)
        except (tf.errors.OpError, ValueError) as error:
            problems = [str(error).strip().splitlines()[0]]
    if problems:
        raise UserError("a TPU could not compile this program:\n" + "\n".join(problems[:5]))
