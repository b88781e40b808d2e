"""Follows each weight through a step, on shapes alone: its gathers, the sum of its gradient, and its update."""

import math

from mtf_bert.config.derived import MUON_ITERATIONS
from mtf_bert.config.weight_record import Dims
from mtf_bert.planner.tally import FLOAT32, Axes, Tally, WeightUse, split_as_batch

_BATCH = (("batch", 1),)


def _is_muons(tally: Tally, weight: WeightUse) -> bool:
    return tally.workload.optimizer == "muon" and weight.record.is_block_matrix


def state_shapes(tally: Tally, weight: WeightUse) -> list[Dims]:
    """Of the optimizer's state for one weight."""
    workload, shape = tally.workload, weight.stored
    if not weight.owed:
        return []
    if workload.optimizer == "adafactor":
        largest = sorted(range(len(shape)), key=lambda axis: -shape[axis][1])[:2]
        return [shape[:axis] + shape[axis + 1 :] for axis in largest] if len(shape) > 1 else [shape]
    axis = tally.plan.axis_for_state(shape) if workload.split_optimizer_state else None
    moments = 1 if _is_muons(tally, weight) else 2
    return [split_as_batch(shape, axis)] * moments


def _orthogonalize(tally: Tally, weight: WeightUse, state: Dims) -> None:
    """Every processor gathers the matrix, and takes Muon's iterations of three matmuls on all of it."""
    (experts, rows, columns), size = weight.record.matrix_sides(state), tally.sliced(state) * FLOAT32
    for dim in (*rows, *columns):
        if axes := tally.axes((dim,)):
            tally.send(axes, size * tally.slices_to_gather(axes), weight.copies)
            size *= tally.group_size(axes)
    short, long = sorted(math.prod(n for _, n in side) for side in (rows, columns))
    count = tally.sliced(tuple(experts)) * weight.copies
    tally.flops += MUON_ITERATIONS * 2 * short * short * (2 * long + short) * count


def _gather(tally: Tally, weight: WeightUse, passes: int) -> None:
    """A split weight is gathered for each micro-batch, in each type that it is read in."""
    axes, times = tally.axes(_BATCH), passes * tally.workload.num_accumulation_steps * weight.copies
    for width in weight.widths:
        tally.send(axes, tally.sliced(weight.stored) * width * tally.slices_to_gather(axes), times, in_buckets=True)
        tally.bytes_moved += 2 * tally.held(weight.shape) * width * times  # out of its bucket


def _sum_gradient(tally: Tally, weight: WeightUse, summed: Dims) -> None:
    """Sums the gradient into slices of the shape `summed`.

    A whole weight's is summed over the batch's axis once a step. Any other sum is made once a micro-batch.
    """
    turns, batch_axes = tally.workload.num_accumulation_steps, tally.axes(_BATCH)
    in_buckets = tally.is_compiled or weight.is_split

    def all_reduce(shape: Dims, axes: Axes, times: int) -> None:
        amount = tally.sliced(shape) * FLOAT32 * (2 - 2 / tally.group_size(axes))
        tally.send(axes, amount, times * weight.copies, in_buckets=in_buckets)

    owed = list(weight.owed)
    if turns > 1 and not weight.is_split:
        for axes in owed:
            all_reduce(weight.shape, axes - batch_axes, turns)
        owed, turns = [batch_axes - tally.axes(weight.shape)], 1
    # Parts that owe different sums must each be made whole before they are added.
    if tally.is_compiled and summed != weight.shape and len(owed) == 1:
        amount = tally.sliced(summed) * FLOAT32 * (tally.group_size(batch_axes) - 1)
        tally.send(batch_axes, amount, turns * weight.copies, in_buckets=weight.is_split)
        all_reduce(summed, owed[0] - batch_axes, turns)
    else:
        for axes in owed:
            all_reduce(weight.shape, axes, turns)
    if weight.is_split:
        tally.bytes_moved += 2 * tally.held(weight.shape) * FLOAT32 * turns * weight.copies  # into its bucket


def _update(tally: Tally, weight: WeightUse) -> None:
    turns, batch_axes, state = tally.workload.num_accumulation_steps, tally.axes(_BATCH), state_shapes(tally, weight)
    is_shared_out = bool(tally.axes(*state) - tally.axes(weight.stored))
    _sum_gradient(tally, weight, state[0] if is_shared_out else weight.stored)
    if is_shared_out:  # each updates its share, and gathers the others'
        tally.send(batch_axes, tally.sliced(state[0]) * FLOAT32 * tally.slices_to_gather(batch_axes), weight.copies)
    if _is_muons(tally, weight):
        _orthogonalize(tally, weight, state[0])

    held, partial_sums = tally.held(weight.stored), max(map(tally.sharers, weight.owed))
    passes = 4 + partial_sums * (3 * turns - 2)  # the norm, the update, and adding up
    tally.bytes_moved += (passes * held + 2 * sum(map(tally.held, state))) * FLOAT32 * weight.copies
    kernels = (3 + len(state)) * tally.sharers(tally.axes(weight.stored, *state)) * weight.copies
    tally.kernels += kernels
    tally.kernels_in_graph += kernels


def count_weights(tally: Tally) -> None:
    """A block's split weights are gathered again for the backward pass, but for those of the last block to run."""
    last_block = next(filter(None, (each.record.block for each in reversed(tally.weights.values()))), None)
    for weight in tally.weights.values():
        if weight.is_split:
            _gather(tally, weight, 1 + (weight.is_read_backward and weight.record.block not in (None, last_block)))
        if weight.owed:
            _update(tally, weight)
