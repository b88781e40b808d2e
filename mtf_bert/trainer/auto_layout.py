"""Planning a training job once its devices are known: `--layout auto`, and the warning that it will not fit."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace

from mtf_bert.config.run import RunSettings
from mtf_bert.hardware import this_machine
from mtf_bert.hardware.machines import Machine, find_machine, this_cpu, this_gpu
from mtf_bert.layout.backend_choice import TPU_VARIABLE, backend_name, simulated_topology
from mtf_bert.layout.plan import Plan
from mtf_bert.messages import UserError, say, warn
from mtf_bert.planner.estimate import Estimate, estimate
from mtf_bert.planner.search import flags_that_fit, ranked
from mtf_bert.planner.workload import Workload


def in_bytes(count: float) -> str:
    unit, size = next((each for each in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)) if count >= each[1]), ("kB", 1e3))
    return f"{count / size:,.{0 if count / size >= 99.95 else 1}f} {unit}" if count else "0"


def _real_tpu() -> Machine:
    try:
        return find_machine(os.environ.get(TPU_VARIABLE, ""))[0]
    except UserError:
        name = f"TPU core, taken to be a v3's since ${TPU_VARIABLE} names no other"
        return replace(find_machine("v3")[0], name=name, is_known=False)


def machine_of(settings: RunSettings, plan: Plan, devices: Sequence[str]) -> Machine:
    """Describes the machine of the backend's `devices`. A TPU lists none, and has a core for each processor."""
    backend = backend_name(settings)
    if backend == "tpu":
        return replace(_real_tpu(), devices=plan.size)
    if backend == "simulated_tpu":
        tpu = find_machine(simulated_topology(settings).name.replace("v2", "v3"))[0]
        memory = min(tpu.memory, this_machine.memory() / plan.size + tpu.reserved_bytes)
        return replace(tpu, name="simulated TPU core", memory=memory, devices=plan.size, is_known=False)
    if "GPU" in devices[0]:
        machine = this_gpu() or replace(find_machine("a100")[0], memory=math.inf, is_known=False)
    else:
        machine = this_cpu()
        if backend == "local":  # virtual devices share one memory
            machine = replace(machine, memory=machine.memory / len(devices), is_known=len(devices) == 1)
    return replace(machine, devices=len(devices))


def shortfall(workload: Workload, result: Estimate, machine: Machine) -> str:
    """Says how far a job is from fitting, and what would help."""
    as_planned = replace(workload, split_weights=True) if result.split_weights else workload
    if flags := flags_that_fit(as_planned, result.plan, machine):
        fix = f"It should fit with {flags}, which changes no result."
    elif (best := ranked(workload, machine)[0]).fits:
        fix = f"It should fit with {best.flags}."
    else:
        fix = "Try more devices, a smaller model or --optimizer adafactor."
    return (
        f"this job needs about {in_bytes(result.bytes_held)} of memory on a device, with rows at full length, and "
        f"there is room for {in_bytes(result.room)} ({machine.name}). {fix}"
    )


def settled_plan(
    settings: RunSettings,
    workload: Workload,
    plan: Plan,
    machine: Machine,
    has_steps: bool,
) -> tuple[Plan, bool]:
    """Returns the backend's `plan`, or for `--layout auto` the best that fits, and whether to split the weights.

    It warns if training would run out of memory.
    """
    if plan.is_provisional:
        best = ranked(workload, machine, plan.mesh if settings.mesh_shape else None)[0]
        plan, workload = best.plan, replace(workload, split_weights=best.split_weights or settings.split_weights)
        say(f"--layout auto chose {best.flags}.")
    trains = has_steps and getattr(settings, "mode", None) != "eval" and workload.batches_divide(plan)
    if trains and not (result := estimate(workload, plan, machine)).fits:
        warn(f"{shortfall(workload, result, machine)} See `mtf-bert plan`.")
    return plan, bool(workload.split_weights)
