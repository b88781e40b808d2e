"""The user's own task as plain TensorFlow, for a SavedModel.

Mesh-TensorFlow's dimensions are static. So the task is lowered once, for one row on one device, and a signature pads
its inputs to that row's shape and loops over them.
"""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from mtf_bert.backends.backend import session_config
from mtf_bert.compat import mtf, tf, tf2
from mtf_bert.compat.internals import master_of
from mtf_bert.data.row_records import RowFormat
from mtf_bert.data.stream import IS_REAL
from mtf_bert.graph.context import GraphSettings
from mtf_bert.graph.task import Task, all_features
from mtf_bert.graph.task_graph import Batching, TaskGraph
from mtf_bert.layout.plan import make_plan
from mtf_bert.messages import UserError
from mtf_bert.tokenization.tokenizer import TOKEN_INPUTS
from mtf_bert.weights.source import Source

PREDICT = "predict"
_NOT_PORTABLE = {
    **dict.fromkeys(("PyFunc", "PyFuncStateless", "EagerPyFunc"), "a Python function"),
    **dict.fromkeys(("VarHandleOp", "VariableV2"), "the training step, or another variable that is not mtf's"),
}


class _WeightsAsInputs(mtf.placement_mesh_impl.PlacementMeshImpl):
    """Lowers each variable to a placeholder, so that the program can use the SavedModel's own variables."""

    compiles_whole_step = True  # which keeps kernels plain, for servers that have no XLA

    def __init__(self, shape: Any, layout: Any) -> None:
        super().__init__(shape, layout, [""])
        self.inputs: dict[mtf.Variable, tf.Tensor] = {}

    def LaidOutVariable(self, variable: mtf.Variable, _: Any) -> Any:
        self.inputs[variable] = tf.placeholder(variable.master_dtype, variable.shape.to_integer_list)
        return SimpleNamespace(laid_out_tensor=self.LaidOutTensor([self.inputs[variable]]))


def _initial_value(variable: tf.Variable) -> Callable[[], np.ndarray]:
    def read() -> np.ndarray:
        with tf.Session(graph=variable.graph, config=session_config()) as session:
            return session.run(variable.initial_value)

    return read


def _padded(x: Any, size: int, name: str) -> Any:
    message = f"{name} is longer than {size}."
    if name in TOKEN_INPUTS:
        message += " Cut it, or export with a higher --max_seq_length."
    with tf2.control_dependencies([tf2.debugging.Assert(tf2.shape(x)[1] <= size, [message])]):
        return tf2.ensure_shape(tf2.pad(x, [[0, 0], [0, size - tf2.shape(x)[1]]]), [None, size])


class TaskProgram:
    """Holds a task's lowered graph. Its `weights` read the values of the variables that the outputs need."""

    def __init__(self, task: Task, source: Source) -> None:
        assert source.max_seq_length
        self._dims, plan = all_features(task), make_plan(None, None, 1)
        form = RowFormat.of(self._dims, [], source.max_seq_length, task.feature_examples())
        mesh_impl = _WeightsAsInputs(plan.mesh_shape, plan.layout)
        with tf.Graph().as_default() as whole:
            self._feeds = {name: tf.placeholder(form.dtype(name), (1, *shape)) for name, shape in form.shapes.items()}
            features = self._feeds | {IS_REAL: tf.ones([1])}
            graph = TaskGraph(task, features, GraphSettings(source.config, False, plan), mesh_impl, Batching())
            if not graph.result.outputs:
                raise UserError("the task has no outputs to export. Give its TaskOutput some.")
            stored = graph.warm_start(source).loaded
            self._outputs = graph.lower(graph.result.outputs)[1]
        self._axes = {name: x.shape.dimension_names for name, x in graph.result.outputs.items()}
        self._graph_def = whole.as_graph_def()
        needed = self._part(list(self._outputs))
        if reason := next((_NOT_PORTABLE[node.op] for node in needed.node if node.op in _NOT_PORTABLE), None):
            raise UserError(f"the task's outputs use {reason}, which a SavedModel can't hold. Move that to `decode`.")
        used = {node.name for node in needed.node}
        variables = {each: x for each, x in mesh_impl.inputs.items() if x.op.name in used}
        self._weight_inputs = {each.name: x for each, x in variables.items()}
        self.weights = {
            each.name: stored[each.name].read if each.name in stored else _initial_value(master_of(each))
            for each in variables
        }

    def _part(self, outputs: Sequence[str]) -> tf.GraphDef:
        return tf.graph_util.extract_sub_graph(self._graph_def, [self._outputs[name].op.name for name in outputs])

    def _features_of(self, outputs: Sequence[str]) -> list[str]:
        """Returns the tokens' inputs, and those of the task's own that these outputs depend on."""
        used = {node.name for node in self._part(outputs).node}
        return [name for name, x in self._feeds.items() if name in TOKEN_INPUTS or x.op.name in used]

    def signatures(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `predict`, with all outputs. The default has those that need only tokens, and so no label."""
        everything = self._signature(list(self._outputs), weights)
        plain = [name for name in self._outputs if len(self._features_of([name])) == len(TOKEN_INPUTS)]
        is_fewer = 0 < len(plain) < len(self._outputs)
        return {PREDICT: everything, "serving_default": self._signature(plain, weights) if is_fewer else everything}

    def _signature(self, outputs: Sequence[str], weights: Mapping[str, Any]) -> Any:
        part, feeds = self._part(outputs), {name: self._feeds[name] for name in self._features_of(outputs)}
        used = {node.name for node in part.node}
        held = {name: x for name, x in self._weight_inputs.items() if x.op.name in used}
        results = [self._outputs[name] for name in outputs]

        def call(*inputs: Any) -> dict[str, Any]:
            def of_row(row: Sequence[Any]) -> list[Any]:
                values = {x.name: weights[name].read_value() for name, x in held.items()}
                given = {x.name: value[None] for x, value in zip(feeds.values(), row, strict=True) if x.op.name in used}
                found = tf.import_graph_def(part, values | given, [x.name for x in results])
                return [tf2.ensure_shape(y, x.shape)[0] for x, y in zip(results, found, strict=True)]

            rows = [
                _padded(x, feed.shape[1], name) if self._dims[name] else x
                for (name, feed), x in zip(feeds.items(), inputs, strict=True)
            ]
            stacked = tf2.map_fn(
                of_row, rows, fn_output_signature=[tf2.TensorSpec(x.shape[1:], x.dtype) for x in results]
            )
            tokens = slice(tf2.shape(inputs[0])[1])
            return {
                name: x[tuple(tokens if axis in ("seq", "memory_seq") else slice(None) for axis in self._axes[name])]
                for name, x in zip(outputs, stacked, strict=True)
            }

        specs = [tf2.TensorSpec([None] * x.shape.rank, x.dtype, name) for name, x in feeds.items()]
        return tf2.function(call, autograph=False).get_concrete_function(*specs)
