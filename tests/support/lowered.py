"""Counts the parameters and the collectives of a really lowered training step. Nothing is run."""

import math
import re
import tempfile
from dataclasses import dataclass

from mtf_bert.backends.backend import Backend
from mtf_bert.backends.shared_mesh import SharedMeshImpl
from mtf_bert.backends.simulator import SimulatedTPU
from mtf_bert.backends.tpu import ExactSimdMeshImpl
from mtf_bert.compat import tf
from mtf_bert.executors.model_fn import Modes, make_model_fn
from mtf_bert.trainer.dry_run import placeholders, program_of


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

    def receive(self, x, mesh_axis, source_pcoord):
        moved = self.slicewise(tf.identity, super().receive(x, mesh_axis, source_pcoord))
        return self._noted(moved, x, [mesh_axis], lambda n: list(source_pcoord) != list(range(n)))

    def alltoall(self, x, mesh_axis, *axes):
        return self._noted(super().alltoall(x, mesh_axis, *axes), x, [mesh_axis], lambda n: (n - 1) / n)


def _needed_by(operation):
    needed, waiting = set(), [operation]
    while waiting:
        if (each := waiting.pop()) not in needed:
            needed.add(each)
            waiting += [*(tensor.op for tensor in each.inputs), *each.control_inputs]
    return needed


def _operations_of_a_step(workload, plan, mesh_impl):
    tf.train.get_or_create_global_step()
    with tempfile.TemporaryDirectory() as folder:
        program = program_of(workload, backend := Backend(plan, [Backend.host]), folder)
        backend.mesh_impl = lambda params: mesh_impl
        return _needed_by(make_model_fn(program)(placeholders(program.task, workload), None, Modes.TRAIN, {}).train_op)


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
        sums = [op.inputs for op in _operations_of_a_step(workload, plan, mesh_impl) if op.type == "CrossReplicaSum"]
    return sum((2 - 2 / groups.shape.as_list()[1]) * x.shape.num_elements() * x.dtype.size for x, groups in sums)


_SLICES_SENT = {
    "all_reduce": lambda n: 2 * (n - 1) / n,
    "all_gather": lambda n: n - 1,
    "reduce_scatter": lambda n: (n - 1) / n,
    "all_to_all": lambda n: (n - 1) / n,
    "collective_permute": lambda n: 1,
}


def exchanges_in(text, micro_batches=1):
    """Lists the name, operand and bytes sent of each collective that a StableHLO step runs, as often as it runs.

    The only loop with collectives in it is that over the micro-batches.
    """
    functions = dict(re.findall(r"^  func\.func \w* ?(@\w+)(.*?)^  }", text, re.M | re.S))
    collective = rf'"stablehlo\.({"|".join(_SLICES_SENT)})".*?tensor<\d+x(\d+)xi64>.*? : \(tensor<(\w+)>\) ->'

    def run(body):
        loop = r"^( +)[^\n]*stablehlo\.while.*?^\1} do {(.*?)^\1}"
        found = [each for _, inner in re.findall(loop, body, re.M | re.S) for each in run(inner) * micro_batches]
        body = re.sub(loop, "", body, flags=re.M | re.S)
        for name, group, operand in re.findall(collective, body, re.S):
            *sizes, dtype = operand.split("x")
            size = math.prod(map(int, sizes)) * int(re.sub(r"\D", "", dtype)) / 8
            found.append((name, operand, size * _SLICES_SENT[name](int(group))))
        return found + [each for name in re.findall(r"call (@\w+)", body) for each in run(functions[name])]

    return run(functions["@main"])


def bytes_sent_by(text, micro_batches=1):
    return sum(size for *_, size in exchanges_in(text, micro_batches))
