"""Which backend the settings choose, and the plan for it, as far as is known without TensorFlow."""

import os

from mtf_bert.config.mesh import MeshSettings
from mtf_bert.layout.launchers import find_rank
from mtf_bert.layout.notation import parse_mesh, processor_count
from mtf_bert.layout.plan import Plan, make_plan
from mtf_bert.layout.topology import Topology, check_fits, refuse_later_tpu, topology_named, topology_of_size
from mtf_bert.messages import UserError

_DEFAULT_SIMULATED_CORES = 8
_PROCESS_FLAGS = ("process_count", "process_index", "coordinator")
TPU_VARIABLE = "TPU_ACCELERATOR_TYPE"


def backend_name(settings: MeshSettings) -> str:
    if settings.platform:
        if others := [name for name in ("use_tpu", "simulate_tpu") if getattr(settings, name)]:
            raise UserError(f"--platform and --{others[0]} choose different backends. Give only one.")
        return "pjrt"
    given = [name for name in _PROCESS_FLAGS if getattr(settings, name) is not None]
    if given and (given, settings.process_count) != (["process_count"], 1):
        raise UserError(f"--{given[0]} needs --platform cpu, gpu or tpu.")
    if settings.simulate_tpu:  # so that adding one flag tries out a command meant for a pod
        return "simulated_tpu"
    return "tpu" if settings.use_tpu else "local"


def simulated_topology(settings: MeshSettings) -> Topology:
    if settings.tpu_topology:
        return topology_named(settings.tpu_topology)
    mesh = parse_mesh(settings.mesh_shape or "")
    return topology_of_size(processor_count(mesh) if mesh else _DEFAULT_SIMULATED_CORES)


def plan_for(settings: MeshSettings, devices: int | None = None) -> Plan:
    """Refuses what the backend can't do. `devices` is the number found, once TensorFlow has looked."""
    name = backend_name(settings)
    if name == "simulated_tpu":
        devices = simulated_topology(settings).cores
    expected = find_rank(settings).size
    plan = make_plan(settings.mesh_shape, settings.layout, devices or expected)
    if devices and name in ("tpu", "simulated_tpu"):
        check_fits(plan, devices)
    if name == "pjrt" and plan.size % expected:
        raise UserError(
            f"the mesh {plan.mesh_shape} has {plan.size} processors, which {expected} processes can't share equally. "
            f"Use a mesh whose sizes multiply to a multiple of {expected}."
        )
    if settings.precision == "float16" and (name.endswith("tpu") or settings.platform == "tpu"):
        raise UserError("a TPU does not compute in float16. Use --precision bfloat16.")
    if name == "tpu" and not (settings.tpu_name or settings.master):
        refuse_later_tpu(os.environ.get(TPU_VARIABLE, ""))
    return plan
