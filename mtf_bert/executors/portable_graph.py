"""Turns a task's graph, lowered for one processor, into a program that the runtime can run."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mtf_bert.backends.backend import session_config
from mtf_bert.compat import mtf, stablehlo, tf
from mtf_bert.compat.internals import master_of
from mtf_bert.data.stream import Features
from mtf_bert.layout.plan import Plan
from mtf_bert.messages import UserError
from mtf_bert.xla.portable import PortableProgram, Slicing

STEP = "global_step"


class Variable(NamedTuple):
    slicing: Slicing
    initial_value: Callable[[], np.ndarray]
    """Computes it with TensorFlow's own kernels, since XLA's draw other random numbers."""


class WrittenProgram(NamedTuple):
    program: PortableProgram
    inputs: Mapping[str, Slicing]
    variables: Mapping[str, Variable]


def _evaluate(nodes: tf.GraphDef, name: str) -> np.ndarray:
    config = session_config()
    config.device_count["GPU"] = 0
    with tf.Graph().as_default(), tf.Session(config=config) as session:
        return session.run(tf.import_graph_def(nodes, return_elements=[name], name="")[0])


def _later(x: tf.Tensor) -> Callable[[], np.ndarray]:
    """Returns a function that computes `x`, without holding on to its graph."""
    is_constant = x.op.type in ("Fill", "Const")
    if is_constant and not tf.get_static_value(x.op.inputs[1] if x.op.type == "Fill" else x).any():
        return functools.partial(np.broadcast_to, np.zeros((), x.dtype.name), x.shape.as_list())
    nodes = tf.GraphDef(node=[each.node_def for each in stablehlo.ancestors([x])], versions=x.graph.graph_def_versions)
    for node in nodes.node:
        node.attr.pop("_class", None)  # it would have to lie beside its variable, which is left out
    return functools.partial(_evaluate, nodes, x.name)


def _with_donations(text: str, results_of_arguments: Mapping[int, int]) -> str:
    """Donates those arguments' buffers, so that each result can be written over its argument."""
    start = text.index("@main(")
    end = text.index(") ->", start)

    def marked(argument: re.Match[str]) -> str:
        result = results_of_arguments.get(int(argument[1]))
        return argument[0] + ("" if result is None else f" {{tf.aliasing_output = {result} : i32}}")

    return text[:start] + re.sub(r"%arg(\d+): tensor<[^>]*>", marked, text[start:end]) + text[end:]


def batch_slicing(shape: Sequence[int], dtype: str, plan: Plan, micro_batches: int) -> Slicing:
    """Says how a feature lies on the mesh, once its rows are cut into micro-batches."""
    rows, rest = shape[0] // micro_batches, list(shape[1:])
    axis = list(plan.mesh).index(plan.rules["batch"]) if "batch" in plan.rules else None
    whole, own = ([micro_batches, count, *rest] for count in (rows, rows // plan.parts("batch")))
    return Slicing(whole, own, list(plan.mesh.values()), [None, axis, *[None] * len(rest)], dtype)


class PortableGraph:
    """Makes the step and the features arguments of the default graph. Build on `features`, and then call `write`.

    `batch` has, for each feature, anything with a whole batch's shape and type.
    """

    def __init__(self, batch: Mapping[str, tf.Tensor | np.ndarray], plan: Plan, micro_batches: int = 1) -> None:
        self._plan, self._micro_batches = plan, micro_batches
        self._inputs = {STEP: (tf.placeholder(tf.int32, []), Slicing([], [], list(plan.mesh.values()), [], "int32"))}
        tf.add_to_collection(tf.GraphKeys.GLOBAL_STEP, self._inputs[STEP][0])
        self.features: Features = dict(self._features(batch))

    def _features(self, batch: Mapping[str, tf.Tensor | np.ndarray]) -> Iterator[tuple[str, tf.Tensor]]:
        """Yields each feature. A processor is sent only its own rows, which it sees repeated for every processor."""
        for name, values in sorted(batch.items()):
            shape = list(map(int, values.shape))
            slicing = batch_slicing(shape, tf.as_dtype(values.dtype).name, self._plan, self._micro_batches)
            argument = tf.placeholder(slicing.dtype, slicing.slice_shape)
            self._inputs[name] = argument, slicing
            yield name, tf.reshape(tf.tile(argument, [1, self._plan.parts("batch"), *[1] * len(shape[1:])]), shape)

    def write(self, lowering: mtf.Lowering, outputs: Features) -> WrittenProgram:
        """Writes the program, with only the arguments that its results need.

        A training step knows of all variables, in order to save them.
        """
        (mesh_impl,) = lowering.mesh_to_impl.values()
        slices = {variable.name: each for variable, each in lowering.variables.items()}
        updated = {name: each for name, each in slices.items() if each.result is not None}
        results = [*(each.result for each in updated.values()), *outputs.values(), mesh_impl.fault]
        needed = set(operations := stablehlo.ancestors(results))
        read = {name: each for name, each in slices.items() if each.argument.op in needed or name in updated}
        inputs = {name: each for name, each in self._inputs.items() if each[0].op in needed}
        arguments = [mesh_impl.processor, *(each.argument for each in read.values()), *(x for x, _ in inputs.values())]
        try:
            text = stablehlo.write_module(operations, arguments, results)
        except (tf.errors.OpError, ValueError) as error:
            raise UserError(
                f"XLA can't compile this task ({str(error).strip().splitlines()[0][:400]}).\n"
                "Use only operations that it knows, with static shapes. Or leave out --platform, and hide any GPU with "
                "CUDA_VISIBLE_DEVICES."
            ) from None
        places = {name: place for place, name in enumerate(read, 1)}
        program = PortableProgram(
            _with_donations(text, {places[name]: place for place, name in enumerate(updated)}),
            list(read),
            list(inputs),
            [(name, each.slicing.slice_shape, each.slicing.dtype) for name, each in updated.items()],
            list(outputs),
            mesh_impl.checks,
        )
        variables = {
            name: Variable(each.slicing, _later(master_of(each.variable).initial_value))
            for name, each in (slices if updated else read).items()
        }
        return WrittenProgram(program, {name: slicing for name, (_, slicing) in inputs.items()}, variables)
