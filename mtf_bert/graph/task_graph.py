"""A task's mtf graph over a batch of features, and its lowering."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mtf_bert.backends.shared_mesh import SharedMeshImpl
from mtf_bert.compat import environment, mtf, tf
from mtf_bert.compat.internals import master_of
from mtf_bert.config.target import Target
from mtf_bert.config.variable_names import MAIN_ENCODER
from mtf_bert.config.weight_record import Role
from mtf_bert.data.features import PACKED_FEATURES
from mtf_bert.data.stream import IS_REAL, Features
from mtf_bert.graph.context import Context, GraphSettings
from mtf_bert.graph.micro_batches import MicroBatches
from mtf_bert.graph.task import Task, all_features
from mtf_bert.layout.packing import pack
from mtf_bert.model.bert_model import Setup, weighted_mean
from mtf_bert.ops.graphs import matmul_flops, upstream
from mtf_bert.ops.variables import SplitWeightsMesh, is_frozen, record_of
from mtf_bert.ops.weight_schedule import scheduled
from mtf_bert.weights.source import Source
from mtf_bert.weights.warm_start import WantedWeights, WarmStart


@dataclass(frozen=True)
class Batching:
    micro_batches: int = 1
    slot_lengths: tuple[int, ...] = ()
    """Each slot of a batch holds at most this many tokens, if that is known. The encoder then packs its rows."""


class TaskGraph:
    def __init__(
        self,
        task: Task,
        features: Features,
        settings: GraphSettings,
        mesh_impl: Any,
        batching: Batching,
        placer: Any = None,
    ) -> None:
        self._mesh, self._mesh_impl = mtf.Mesh(mtf.Graph(), "mesh", placer), mesh_impl
        if settings.split_weights:
            self._mesh = SplitWeightsMesh(mtf.Graph(), "mesh", placer, settings.plan)
        self._plan = settings.plan
        self._is_training, self._micro = settings.is_training, MicroBatches(self._mesh, batching.micro_batches)
        declared = {**all_features(task), IS_REAL: ()}
        declared |= {name: dims for name, dims in PACKED_FEATURES.items() if name in features}
        inputs = {name: self._micro.feature(features[name], dims) for name, dims in declared.items()}

        (batch_size, length), plan = features["input_ids"].shape.as_list(), settings.plan
        can_pack = not settings.config.has_experts and not {"seq", "memory_seq"} & plan.rules.keys()
        shares = batching.micro_batches * plan.parts("batch")
        packing = (
            pack(batching.slot_lengths, shares, length, settings.config.d_model)
            if batching.slot_lengths and can_pack
            else None
        )
        target = getattr(mesh_impl, "target", Target())
        setup = Setup(self._micro.first_row(batch_size), packing, target=target, lora=settings.lora)
        self._extra_encoders = task.extra_encoders(settings.config)
        self._context = Context(settings, setup, inputs["input_mask"], self._micro, self._extra_encoders)
        self.positions = shares * len(packing.rows) * packing.length if packing else batch_size * length
        self.result = task.build(inputs, self._context)

    def mean_losses(self) -> dict[str, mtf.Tensor]:
        """Returns each of the task's losses over all the micro-batches, with no gradient."""
        losses = self.result.losses
        sums = self._micro.summed([x for loss in losses.values() for x in (loss.total, loss.weight)])
        return {name: weighted_mean(sums[2 * n], sums[2 * n + 1]) * losses[name].scale for n, name in enumerate(losses)}

    def lower(
        self, exports: Mapping[str, mtf.Tensor], operations: Sequence[mtf.Operation] = ()
    ) -> tuple[mtf.Lowering, Features]:
        """Lowers only the variables, and what the `exports` and `operations` depend on."""
        whole = {name: mtf.anonymize(x) if x.shape.ndims else x for name, x in exports.items()}  # a TPU needs this
        graph = self._mesh.graph
        roots = [*graph.all_variables, *operations, *(x.operation for x in whole.values())]
        graph.operations[:] = scheduled(upstream(graph.operations, roots))
        for dim in dict.fromkeys(dim for each in graph.operations for x in each.outputs for dim in x.shape.dims):
            self._plan.check_divides(dim.name, dim.size, f"the size of dimension '{dim.name}'")
        # Only the step: XLA has other random numbers, which must not reach initialization or the batches.
        is_compiled = isinstance(self._mesh_impl, SharedMeshImpl) and self._mesh_impl.compiles_whole_step
        with environment.no_collection(), tf.xla.experimental.jit_scope() if is_compiled else contextlib.nullcontext():
            lowering = mtf.Lowering(graph, {self._mesh: self._mesh_impl}, autostack=False)
        return lowering, {name: lowering.export_to_tf_tensor(x) for name, x in whole.items()}

    def flops(self) -> int:
        """Counts the matmuls that were lowered, on all processors together."""
        return matmul_flops(self._mesh.graph.operations)

    def wanted_weights(self) -> WantedWeights:
        """Outside training, a source must supply every weight that an output needs, and not just the encoder's."""
        graph, outputs = self._mesh.graph, [] if self._is_training else self.result.outputs.values()
        needed = set(upstream(graph.operations, [x.operation for x in outputs]))
        records = list(map(record_of, graph.trainable_variables))
        required = {var.name for var in graph.trainable_variables if var in needed}
        encoder = [each for each in records if each.place.is_in_encoder and each.place.encoder == MAIN_ENCODER]
        required |= {each.name for each in encoder if each.role is not Role.ADAPTER}
        return WantedWeights(
            {var.name: master_of(var) for var in graph.trainable_variables},
            required,
            {var.name: master_of(var) for var in graph.all_variables if not var.trainable},
            [
                (extra, [each for each in records if each.place.encoder == extra.scope])
                for extra in self._extra_encoders
            ],
            self._is_training,
            {var.name for var in graph.trainable_variables if is_frozen(var)},
        )

    def warm_start(self, source: Source) -> WarmStart:
        return WarmStart.checked(source, self.wanted_weights())
