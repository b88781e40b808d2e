"""From a step's counts to a device's memory at its peak."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from mtf_bert.config.weight_record import Place
from mtf_bert.hardware.machines import Machine
from mtf_bert.planner.tally import FLOAT32, Tally, WeightUse
from mtf_bert.planner.weight_costs import state_shapes

# All were fitted on a CPU, to the jobs in benchmarks/planner.py and benchmarks/planner_pjrt.py.
_RESULTS_IN_FLIGHT = 2.5
_COMPILED_GRADIENTS_IN_FLIGHT = 1.5
_COMPILER_BYTES, _BYTES_A_KERNEL = 360e6, 60e3
_COMPILED_CPU_ACTIVATIONS = 1.25  # XLA also keeps transposed copies, and parts of norms and activations


class Memory(NamedTuple):
    """Bytes on one device, at the peak."""

    weights: float
    optimizer: float
    gradients: float
    activations: float
    working: float
    """Results in flight and gathered weights; when TensorFlow runs on a CPU, also its graph and its compiler."""


def _gathered_together(sizes: Iterable[tuple[WeightUse, float]]) -> tuple[float, float]:
    """Returns the total size of the split weights outside the blocks, and that of the largest block's."""
    totals: Counter[Place | None] = Counter()
    for weight, size in sizes:
        if weight.is_split:
            totals[weight.record.block] += round(size)
    return totals.pop(None, 0), max(totals.values(), default=0)


def peak_memory(tally: Tally, machine: Machine) -> Memory:
    workload, is_compiled_for_cpu = tally.workload, tally.is_compiled and machine.kind == "cpu"
    widening = FLOAT32 / workload.bytes_a_value if is_compiled_for_cpu else 1  # XLA keeps 16-bit values in 32 there
    weights = state = gradients = casts = masters = largest = unsummed = 0.0
    read, trained = [], []
    for weight in tally.weights.values():
        size, whole = (tally.held(shape) * FLOAT32 for shape in (weight.stored, weight.shape))
        shapes, rounded = state_shapes(tally, weight), whole / 2 * widening * (2 in weight.widths)
        is_narrow = workload.bytes_stored(weight.record) < FLOAT32
        weights += (size / 2 if is_narrow else size) * weight.copies
        state += sum(map(tally.held, shapes)) * FLOAT32 * weight.copies
        masters += sum(tally.held(each) for each in (weight.stored, *shapes) if tally.axes(each)) * weight.copies
        if not weight.is_split and (is_compiled_for_cpu or not is_narrow):
            casts += rounded * weight.copies
        read.append((weight, rounded + whole * (FLOAT32 in weight.widths)))
        if weight.owed:
            partial = whole * max(map(tally.sharers, weight.owed))
            is_summed_late = workload.num_accumulation_steps > 1 and not weight.is_split
            gradients += (partial if is_summed_late else size) * weight.copies
            largest, unsummed = max(largest, whole), max(unsummed, partial - whole)
            trained.append((weight, whole))
    activations = (tally.bytes_kept + tally.bytes_of_a_block) * widening
    activations = activations * (_COMPILED_CPU_ACTIVATIONS if is_compiled_for_cpu else 1) + casts
    largest = max(largest, _gathered_together(trained)[1])  # a block's gradients are scattered together
    gradients_in_flight = largest * (_COMPILED_GRADIENTS_IN_FLIGHT if tally.is_compiled else _RESULTS_IN_FLIGHT)
    working = max(_RESULTS_IN_FLIGHT * tally.largest_result * FLOAT32, gradients_in_flight)
    if workload.target.is_gpu:  # values are widened only in registers, and gradients replace freed activations
        working = gradients_in_flight
        if workload.num_accumulation_steps == 1:
            gradients = max(gradients - activations, min(gradients, gradients_in_flight))
    working += unsummed + sum(_gathered_together(read))
    if is_compiled_for_cpu and workload.num_accumulation_steps > 1:
        working += gradients  # as measured: XLA's loop holds about one more copy
    if machine.kind == "cpu" and not tally.is_compiled:
        working += max(masters * FLOAT32 - gradients - activations - working, 0)  # whole copies around a checkpoint
        working += _COMPILER_BYTES + _BYTES_A_KERNEL * tally.kernels_in_graph
    return Memory(weights, state, gradients, activations, working)
