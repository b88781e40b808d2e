"""From a step's counts to its memory and its time on a machine."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from mtf_bert.config.variable_names import MAIN_ENCODER
from mtf_bert.config.weight_record import Part
from mtf_bert.hardware.machines import WIDENED_SHARE, Machine
from mtf_bert.layout.plan import Plan
from mtf_bert.plain.trace import Sizes, Trace
from mtf_bert.planner.memory import Memory, peak_memory
from mtf_bert.planner.operation_costs import OperationCosts
from mtf_bert.planner.tally import Axes, Tally
from mtf_bert.planner.weight_costs import count_weights
from mtf_bert.planner.workload import Workload


class _Rates(NamedTuple):
    share_of_peak: float
    seconds_a_kernel: float
    seconds_an_exchange: float


# Only the CPU's were fitted to measurements.
_RATES = {
    "cpu": _Rates(0.75, 30e-6, 500e-6),
    "gpu": _Rates(0.6, 10e-6, 30e-6),
    "tpu": _Rates(0.6, 1e-6, 10e-6),
}
_USABLE_SHARE = 0.9  # the rest is a margin for the estimate's error


@dataclass(frozen=True)
class Estimate:
    plan: Plan
    split_weights: bool
    parameters: int
    encoder_parameters: int
    trained_parameters: int
    memory: Memory
    room: float
    """Bytes that a job may take on a device."""
    bytes_moved: float
    """Through a device's memory, in a step."""
    bytes_sent: int
    """By each processor, in a step."""
    computing_seconds: float
    sending_seconds: float

    @property
    def flags(self) -> str:
        """Returns the flags that make a training command follow this plan."""
        split = " --split_weights" if self.split_weights else ""
        return f"--mesh_shape {self.plan.mesh_shape} --layout '{self.plan.layout}'{split}"

    @property
    def bytes_held(self) -> float:
        return sum(self.memory)

    @property
    def fits(self) -> bool:
        return self.bytes_held <= self.room

    @property
    def seconds(self) -> float:
        return self.computing_seconds + self.sending_seconds


def _names_blocks(workload: Workload) -> bool:
    """Says whether the user's patterns may treat one block otherwise than the next."""
    return bool(workload.freeze) or any("block" in each for each in (workload.lora.targets if workload.lora else ()))


def _traced(workload: Workload, plan: Plan) -> Trace:
    count, parts = workload.max_predictions_per_seq, plan.parts("seq")
    predictions = ("predictions", count)
    if parts > 1 and [*plan.rules.values()].count(plan.rules["seq"]) == 1:  # that axis shares out the predictions too
        predictions = ("seq", count + -count % parts)
    sizes = Sizes(
        ("batch", workload.rows_at_once),
        ("seq", workload.max_seq_length),
        predictions,
        plan.parts("memory_seq") > 1,
        plan.parts("num_heads"),
    )
    trace = Trace(workload.config, workload.extra_encoders, sizes, not _names_blocks(workload), workload.lora)
    workload.task.outline(trace)
    for each in workload.extra_encoders:
        if each.scope not in trace.scopes:  # the user's own task does not say what reads it
            trace.loss(trace.encoder(each.scope).states)
    return trace


def _tally_step(workload: Workload, plan: Plan, machine: Machine) -> Tally:
    tally = Tally(workload, plan, machine.devices, machine.kind == "tpu")
    OperationCosts(tally, _traced(workload, plan)).count()
    count_weights(tally)
    return tally


def _sending_seconds(tally: Tally, machine: Machine, axes: Axes) -> float:
    """Processors on one device add up their parts first, so only what lies between devices counts."""
    mesh, processors = tally.plan.mesh, tally.group_size(axes)
    devices = math.ceil(processors / tally.sharers(axes))
    if devices == 1:
        return 0.0
    slowest = min(map(list(mesh).index, axes))
    span = math.prod(mesh[axis] / tally.reach[axis] for axis in list(mesh)[slowest:])
    rate = machine.link_rate if span <= machine.devices_a_host else machine.network_rate
    amount = tally.bytes_sent[axes] * (1 - 1 / devices) / (1 - 1 / processors) * tally.sharers(frozenset(mesh) - axes)
    return amount / rate + tally.exchanges[axes] * _RATES[machine.kind].seconds_an_exchange


def _peak_rate(precision: str, machine: Machine) -> float:
    if precision == "float32":
        return machine.flops_32
    is_widened = machine.kind == "cpu" and (precision == "float16" or machine.devices > 1)  # several run on PJRT
    return machine.flops_32 * WIDENED_SHARE if is_widened else machine.flops_16


def estimate(workload: Workload, plan: Plan, machine: Machine) -> Estimate:
    """Nothing is assumed to overlap: matmuls, passes over memory and exchanges each take their own time."""
    tally, rates = _tally_step(workload, plan, machine), _RATES[machine.kind]
    peak = _peak_rate(workload.precision, machine)
    computing = tally.flops / (peak * rates.share_of_peak) + tally.bytes_moved / machine.memory_rate
    sizes = [(each.record.place, each.record.size * each.copies) for each in tally.weights.values()]
    return Estimate(
        plan,
        any(weight.is_split for weight in tally.weights.values()),
        sum(size for _, size in sizes),
        sum(size for place, size in sizes if place.encoder == MAIN_ENCODER and place.part is not Part.HEAD),
        sum(each.record.size * each.copies for each in tally.weights.values() if each.owed),
        peak_memory(tally, machine),
        machine.usable_bytes(workload.platform) * _USABLE_SHARE,
        tally.bytes_moved,
        sum(tally.bytes_sent.values()),
        computing + tally.kernels * rates.seconds_a_kernel,
        sum(_sending_seconds(tally, machine, axes) for axes in tally.bytes_sent),
    )
