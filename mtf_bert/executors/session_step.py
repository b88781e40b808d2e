"""Writes a step for a TensorFlow session, or finds it where an earlier launch wrote it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mtf_bert.backends.backend import Backend
from mtf_bert.backends.placement import describe_variables
from mtf_bert.backends.products import multiplies_bfloat16
from mtf_bert.backends.shared_mesh import SharedMeshImpl
from mtf_bert.compat import environment, sessions, tf
from mtf_bert.data.stream import IS_REAL
from mtf_bert.executors.session_variables import Variable, describe
from mtf_bert.executors.step_cache import cached_step
from mtf_bert.graph.step_definition import StepDefinition
from mtf_bert.graph.training_step import TrainingStep
from mtf_bert.weights.warm_start import WantedWeights


class _Target(NamedTuple):
    devices: list[str]
    xla: bool
    multiplies_bfloat16: bool


class _Graph:
    """A graph that is pickled as its definition."""

    def __init__(self, graph: tf.Graph | bytes) -> None:
        self.graph = sessions.opened(graph) if isinstance(graph, bytes) else graph

    def __reduce__(self) -> tuple[Any, ...]:
        return _Graph, (sessions.serialized(self.graph),)


class SessionStep(NamedTuple):
    """A graph, and the names of its tensors and operations."""

    written: _Graph
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    updates: list[str]
    variables: Mapping[str, Variable]
    wanted: WantedWeights
    placement: dict[str, Any]
    flops: int


def _write(definition: StepDefinition, batch: Mapping[str, Any], target: _Target) -> SessionStep:
    plan = definition.settings.plan
    with tf.Graph().as_default() as graph, environment.no_collection():
        tf.set_random_seed(definition.settings.seed)
        with tf.device(Backend.host):
            collections = [tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.GLOBAL_STEP]
            tf.get_variable(
                "global_step", [], tf.int64, tf.zeros_initializer(), None, False, collections, use_resource=True
            )
            features = {name: tf.placeholder(each.dtype, each.shape) for name, each in batch.items()}
        mesh_impl = SharedMeshImpl(plan.mesh_shape, plan.layout, target.devices, target.xla)
        mesh_impl.copies_masters = False
        step, updates = TrainingStep(definition, features, mesh_impl), []
        if definition.recipe:
            lowering, outputs, update = step.lower_training(features)
            updates.append(update.name)
        else:
            lowering, outputs = step.lower(step.result.outputs)
            outputs[IS_REAL] = features[IS_REAL]
        return SessionStep(
            _Graph(graph),
            {name: each.name for name, each in features.items()},
            {name: tf.identity(each).name for name, each in outputs.items()},  # none may be fetched twice, or be fed
            updates,
            describe(lowering),
            step.wanted_weights().without_graph(),
            describe_variables(lowering),
            step.flops(),
        )


def session_step(backend: Backend, definition: StepDefinition, batch: Mapping[str, Any]) -> SessionStep:
    target = _Target(backend.processor_devices(), backend.xla, multiplies_bfloat16(backend.host))
    return cached_step(_write, definition, batch, target)
