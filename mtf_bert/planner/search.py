"""The best meshes and layouts for a job, and what would make it fit."""

import itertools
from collections.abc import Iterator
from dataclasses import fields, replace

from mtf_bert.hardware.machines import Machine
from mtf_bert.layout.notation import Mesh
from mtf_bert.layout.plan import Plan
from mtf_bert.plain.weights import encoder_weights
from mtf_bert.planner.estimate import Estimate, estimate
from mtf_bert.planner.workload import Workload

_MOST_AXES = 3
_TUNED_FOR_SPLITTING = ("num_heads", "intermediate", "experts", "vocab")


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def _is_tuned_for_splits(workload: Workload, machine: Machine) -> bool:
    """Says whether split weights and sequences may be proposed. --use_tpu gathers by all-reducing the whole."""
    return machine.kind != "tpu" or workload.platform is not None


def _sequence_axes(workload: Workload, plan: Plan, others: list[str]) -> Iterator[str]:
    """Yields the axes that could also split the sequence: one that splits nothing yet, or all the `others`.

    Experts would gather it again, and a document's segments are tied together by a task's own layers.
    """
    if workload.config.has_experts or workload.segments > 1:
        return
    for axis in _largest_axes(plan.mesh):
        sharers = [name for name, each in plan.rules.items() if each == axis]
        if sharers in ([], others) and workload.max_seq_length % plan.mesh[axis] == 0:
            yield axis


def _layouts(workload: Workload, machine: Machine, mesh: Mesh, batch_axes: list[str | None]) -> Iterator[Plan]:
    """Over the dimensions that are tuned for splitting. Only experts may share the batch's axis."""
    present = {name for weight in encoder_weights(workload.config.replace(num_blocks=1)) for name, _ in weight.dims}
    dimensions, axes = [name for name in _TUNED_FOR_SPLITTING if name in present], _largest_axes(mesh)
    for batch_axis in batch_axes:
        choices = [[None, *(a for a in axes if a != batch_axis or name == "experts")] for name in dimensions]
        for chosen in itertools.product(*choices):
            pairs = zip(["batch", *dimensions], [batch_axis, *chosen], strict=True)
            plan = Plan(mesh, {name: axis for name, axis in pairs if axis})
            if workload.batches_divide(plan):
                yield plan
                if _is_tuned_for_splits(workload, machine):
                    for axis in _sequence_axes(workload, plan, dimensions):
                        yield Plan(mesh, {**plan.rules, "seq": axis})


def _largest_axes(mesh: Mesh) -> list[str]:
    return sorted((axis for axis in mesh if mesh[axis] > 1), key=lambda axis: -mesh[axis])[:_MOST_AXES]


def _candidates(workload: Workload, machine: Machine, mesh: Mesh | None) -> list[Plan]:
    """Those on `mesh`, or on any mesh of all the devices, that leave the fewest axes idle."""
    plans, devices = list[Plan](), machine.devices
    if mesh:
        plans += _layouts(workload, machine, mesh, [*_largest_axes(mesh), None])
    else:
        for parts in _divisors(devices):
            axes = {axis: size for axis, size in (("data", devices // parts), ("model", parts)) if size > 1}
            plans += _layouts(workload, machine, axes or {"all": 1}, ["data" if "data" in axes else None])
    if workload.split_weights:  # which needs a split batch
        plans = [plan for plan in plans if plan.parts("batch") > 1] or plans
    idle = [len(set(_largest_axes(plan.mesh)) - set(plan.rules.values())) for plan in plans]
    fewest = min(idle)
    return [plan for plan, count in zip(plans, idle, strict=True) if count == fewest]


def _ways_to_store(workload: Workload, plan: Plan, machine: Machine) -> list[Workload]:
    """Returns the workload, and one with split weights if the user has left that open."""
    may_split = workload.split_weights is None and plan.parts("batch") > 1 and _is_tuned_for_splits(workload, machine)
    return [workload, replace(workload, split_weights=True)] if may_split else [workload]


def ranked(workload: Workload, machine: Machine, mesh: Mesh | None = None) -> list[Estimate]:
    """Returns those that fit, fastest first; then the others, smallest first.

    Times are for full rows, so a plan that would end the packing of short examples comes after all that keep it.
    """

    def rank(each: Estimate) -> tuple[int, float]:
        return (workload.packs_rows and "seq" in each.plan.rules, each.seconds) if each.fits else (2, each.bytes_held)

    plans = _candidates(workload, machine, mesh)
    return sorted(
        (estimate(each, plan, machine) for plan in plans for each in _ways_to_store(workload, plan, machine)), key=rank
    )


def flags_that_fit(workload: Workload, plan: Plan, machine: Machine) -> str | None:
    """Returns the fastest way to make `plan` fit with settings that change no result, if there is one."""
    rows, found = workload.train_batch_size // plan.parts("batch"), []
    turns = [each for each in _divisors(rows) if each >= workload.num_accumulation_steps]
    stores = [*_ways_to_store(workload, plan, machine), replace(workload, split_optimizer_state=True)]
    for stored, recompute in itertools.product(stores, {workload.recompute, True}):
        for count in turns:
            changed = replace(stored, num_accumulation_steps=count, recompute=recompute)
            if (result := estimate(changed, plan, machine)).fits:
                values = {field.name: getattr(changed, field.name) for field in fields(Workload)}
                new = {name: value for name, value in values.items() if value != getattr(workload, name)}
                flags = [f"--{name}" if value is True else f"--{name} {value}" for name, value in new.items()]
                found.append((result.seconds, len(flags), " ".join(flags)))
                break
    return min(found)[2] if found else None
