"""Writes a step for PJRT, or finds it where an earlier launch wrote it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mtf_bert.backends.one_processor import OneProcessorMeshImpl
from mtf_bert.backends.pjrt import PjrtBackend
from mtf_bert.backends.placement import describe_variables
from mtf_bert.compat import environment, tf
from mtf_bert.config.target import Target
from mtf_bert.executors.portable_graph import PortableGraph, WrittenProgram
from mtf_bert.executors.step_cache import cached_step
from mtf_bert.graph.step_definition import StepDefinition
from mtf_bert.graph.training_step import TrainingStep
from mtf_bert.ops.fused_attention import CALLS
from mtf_bert.weights.warm_start import WantedWeights
from mtf_bert.xla import cudnn


class PortableStep(NamedTuple):
    written: WrittenProgram
    wanted: WantedWeights
    placement: dict[str, Any]
    positions: int
    """A step computes this many tokens, including padding."""
    flops: int
    attention_calls: list[cudnn.Attention]


def write_step(definition: StepDefinition, batch: Mapping[str, Any], target: Target) -> PortableStep:
    """`batch` has, for each feature, anything with a whole batch's shape and type."""
    plan = definition.settings.plan
    with environment.defaults(), tf.Graph().as_default(), environment.no_collection():
        tf.set_random_seed(definition.settings.seed)
        graph = PortableGraph(batch, plan, definition.batching.micro_batches)
        step = TrainingStep(definition, graph.features, OneProcessorMeshImpl(plan.mesh_shape, plan.layout, target))
        lowering, outputs = step.lower_update()[:2] if definition.recipe else step.lower(step.result.outputs)
        return PortableStep(
            graph.write(lowering, outputs),
            step.wanted_weights().without_graph(),
            describe_variables(lowering),
            step.positions,
            step.flops(),
            tf.get_collection(CALLS),
        )


def step_for(backend: PjrtBackend, definition: StepDefinition, batch: Mapping[str, Any]) -> PortableStep:
    """Returns the step, with fused attention only if that is right on the backend's devices."""
    step = cached_step(write_step, definition, batch, backend.written_for)
    if backend.check_attention(step.attention_calls):
        return step
    return step_for(backend, definition, batch)
