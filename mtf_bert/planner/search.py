"""The best meshes and layouts for a job, and what would make it fit."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from mtf_bert.layout.notation import Mesh
from mtf_bert.layout.plan import Plan
from mtf_bert.planner.estimate import Estimate, estimate
from mtf_bert.planner.machines import Machine
from mtf_bert.planner.workload import Workload

_MOST_AXES = 3
_DIMENSION_OF = {"attention": "num_heads", "feedforward": "intermediate", "moe": "experts"}


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def _layouts(workload: Workload, mesh: Mesh, batch_axes: list[str | None]) -> Iterator[Plan]:
    """Over the dimensions that are tuned for splitting. Only experts may share the batch's axis."""
    present = [name for kind, name in _DIMENSION_OF.items() if kind in workload.config.block_layers]
    dimensions, axes = [*present, "vocab"], _largest_axes(mesh)
    for batch_axis in batch_axes:
        choices = [[None, *(a for a in axes if a != batch_axis or name == "experts")] for name in dimensions]
        for chosen in itertools.product(*choices):
            pairs = zip(["batch", *dimensions], [batch_axis, *chosen], strict=True)
            plan = Plan(mesh, {name: axis for name, axis in pairs if axis})
            if workload.batches_divide(plan):
                yield plan


def _largest_axes(mesh: Mesh) -> list[str]:
    return sorted((axis for axis in mesh if mesh[axis] > 1), key=lambda axis: -mesh[axis])[:_MOST_AXES]


def candidates(workload: Workload, devices: int, mesh: Mesh | None = None) -> list[Plan]:
    """Those on `mesh`, or on any mesh of all the devices, that leave the fewest axes idle."""
    plans: list[Plan] = []
    if mesh:
        plans += _layouts(workload, mesh, [*_largest_axes(mesh), None])
    else:
        for parts in _divisors(devices):
            axes = {axis: size for axis, size in (("data", devices // parts), ("model", parts)) if size > 1}
            plans += _layouts(workload, axes or {"all": 1}, ["data" if "data" in axes else None])
    idle = [len(set(_largest_axes(plan.mesh)) - set(plan.rules.values())) for plan in plans]
    fewest = min(idle)
    return [plan for plan, count in zip(plans, idle, strict=True) if count == fewest]


def ranked(workload: Workload, machine: Machine, mesh: Mesh | None = None) -> list[Estimate]:
    """Those that fit, fastest first; then the others, smallest first."""
    estimates = [estimate(workload, plan, machine) for plan in candidates(workload, machine.devices, mesh)]
    return sorted(estimates, key=lambda each: (0, each.seconds) if each.fits else (1, each.bytes_held))


def flags_that_fit(workload: Workload, plan: Plan, machine: Machine) -> str | None:
    """The fastest way to make `plan` fit with settings that change no result, if there is one."""
    rows, found = workload.train_batch_size // plan.parts("batch"), []
    turns = [each for each in _divisors(rows) if each >= workload.num_accumulation_steps]
    for recompute, splits in itertools.product({workload.recompute, True}, {workload.split_optimizer_state, True}):
        for count in turns:
            changes = {"num_accumulation_steps": count, "recompute": recompute, "split_optimizer_state": splits}
            changed = replace(workload, num_accumulation_steps=count, recompute=recompute, split_optimizer_state=splits)
            if (result := estimate(changed, plan, machine)).fits:
                new = {name: value for name, value in changes.items() if value != getattr(workload, name)}
                flags = [f"--{name}" if value is True else f"--{name} {value}" for name, value in new.items()]
                found.append((result.seconds, len(flags), " ".join(flags)))
                break
    return min(found)[2] if found else None
