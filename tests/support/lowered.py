"""Counts the parameters and the collectives of a really lowered training step. Nothing is run."""

import math
import tempfile
from dataclasses import dataclass

from mtf_bert.compat import tf
from mtf_bert.config.heads import Head
from mtf_bert.config.training import OptimizerSettings
from mtf_bert.data.stream import IS_REAL
from mtf_bert.optim.schedule import Recipe
from mtf_bert.sharding.backend import Backend
from mtf_bert.sharding.shared_mesh import SharedMeshImpl
from mtf_bert.sharding.simulator import SimulatedTPU
from mtf_bert.sharding.tpu import ExactSimdMeshImpl
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.tasks.classification.task import Classification
from mtf_bert.tasks.self_supervised.adversarial import Adversarial
from mtf_bert.tasks.self_supervised.electra import Electra
from mtf_bert.tasks.self_supervised.masked_lm import MaskedLM
from mtf_bert.tasks.tagging.task import Tagging
from mtf_bert.training.model_fn import Modes, make_model_fn
from mtf_bert.training.program import Program
from mtf_bert.training.task import all_features
from mtf_bert.training.task_graph import Batching


@dataclass
class Counted:
    parameters: int
    bytes_sent: float


class CountingMesh(SharedMeshImpl):
    """Notes each collective: its results, and the bytes that a processor sends when it is done in a ring."""

    def __init__(self, plan):
        super().__init__(plan.mesh_shape, plan.layout, ["/device:CPU:0"] * plan.size)
        self.collectives, self.parameters = [], {}

    def LaidOutVariable(self, variable, mesh_impl):
        if variable.trainable:
            self.parameters[variable.name] = variable._master.shape.num_elements()
        return super().LaidOutVariable(variable, mesh_impl)

    def _noted(self, result, x, axes, slices_sent):
        one, group = x.to_laid_out_tensor().tensor_list[0], math.prod(self.shape[axis].size for axis in axes)
        self.collectives.append(
            (result.tensor_list[0].op, slices_sent(group) * one.shape.num_elements() * one.dtype.size)
        )
        return result

    def allreduce(self, x, mesh_axes, reduction):
        result = super().allreduce(x, mesh_axes, reduction)
        return self._noted(result, x, mesh_axes, lambda n: 2 * (n - 1) / n) if mesh_axes else result

    def allconcat(self, x, mesh_axis, concat_axis):
        return self._noted(super().allconcat(x, mesh_axis, concat_axis), x, [mesh_axis], lambda n: n - 1)

    def alltoall(self, x, mesh_axis, *axes):
        return self._noted(super().alltoall(x, mesh_axis, *axes), x, [mesh_axis], lambda n: (n - 1) / n)


def _task(workload):
    labels = tuple(map(str, range(workload.num_labels)))
    task = {
        "mlm": lambda: MaskedLM(workload.next_sentence),
        "electra": lambda: Electra(workload.generator_hidden_size),
        "classification": lambda: Classification("task", Head("classification", labels)),
        "tagging": lambda: Tagging("task", Head("tagging", labels)),
    }[workload.objective]()
    return Adversarial(task, workload.teacher_hidden_size) if workload.teacher_hidden_size else task


def placeholders(task, workload):
    sizes = {"seq": workload.max_seq_length, "predictions": workload.max_predictions_per_seq}
    features = {}
    for name, dims in (all_features(task) | {IS_REAL: ()}).items():
        is_float = name.startswith("is_") or name.endswith(("_weights", "_noise"))
        shape = [workload.train_batch_size, *map(sizes.get, dims)]
        features[name] = tf.placeholder(tf.float32 if is_float else tf.int32, shape)
    return features


def _needed_by(operation):
    needed, waiting = set(), [operation]
    while waiting:
        if (each := waiting.pop()) not in needed:
            needed.add(each)
            waiting += [*(tensor.op for tensor in each.inputs), *each.control_inputs]
    return needed


def _operations_of_a_step(workload, plan, mesh_impl):
    task, backend = _task(workload), Backend(plan, ["/device:CPU:0"])
    backend.mesh_impl = lambda params: mesh_impl
    names = ("optimizer", "split_optimizer_state", "freeze", "max_optimized_variable_size")
    settings = OptimizerSettings(**{name: getattr(workload, name) for name in names})
    recipe = Recipe(1e-4, 10, 1, settings, scales_loss=workload.precision == "float16", plan=plan)
    batching = Batching(workload.num_accumulation_steps)
    options = {"precision": workload.precision, "batching": batching, "recompute": workload.recompute}
    tf.train.get_or_create_global_step()
    with tempfile.TemporaryDirectory() as folder:
        model_fn = make_model_fn(Program(task, workload.config, backend, RunFolder(folder), recipe, **options))
        return _needed_by(model_fn(placeholders(task, workload), None, Modes.TRAIN, {}).train_op)


def count_lowered(workload, plan):
    with tf.Graph().as_default():
        needed = _operations_of_a_step(workload, plan, mesh := CountingMesh(plan))
    turns = workload.num_accumulation_steps
    sent = (size * (turns if op._get_control_flow_context() else 1) for op, size in mesh.collectives if op in needed)
    return Counted(sum(mesh.parameters.values()), sum(sent))


def bytes_summed_on_a_tpu(workload, plan):
    """By each core, in a step of one micro-batch."""
    with tf.Graph().as_default():
        assignment = SimulatedTPU(f"v3-{plan.size}").device_assignment
        mesh_impl = ExactSimdMeshImpl(plan.mesh_shape, plan.layout, None, assignment)
        mesh_impl.release_masters = tf.no_op
        sums = [op.inputs for op in _operations_of_a_step(workload, plan, mesh_impl) if op.type == "CrossReplicaSum"]
    return sum((2 - 2 / groups.shape.as_list()[1]) * x.shape.num_elements() * x.dtype.size for x, groups in sums)
