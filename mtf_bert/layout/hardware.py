"""Which backend the settings choose, and the plan for it, as far as is known without TensorFlow."""

import json
import os
import re
from collections.abc import Collection, Sequence

from mtf_bert.config.mesh import MeshSettings
from mtf_bert.config.run import RunSettings
from mtf_bert.layout.notation import parse_mesh, processor_count
from mtf_bert.layout.plan import Plan, make_plan
from mtf_bert.layout.topology import Topology, check_fits, topology_named, topology_of_size
from mtf_bert.messages import UserError, quote, warn

_DEFAULT_SIMULATED_CORES = 8
_TPU_FLAGS = ("tpu_name", "tpu_zone", "gcp_project", "master", "iterations_per_loop")


def tf_config() -> tuple[tuple[str, ...], int | None]:
    """The workers that $TF_CONFIG lists, and this process's index if it is one of them."""
    text = os.environ.get("TF_CONFIG", "").strip() or "{}"
    try:
        config = json.loads(text)
        cluster, task = config.get("cluster", {}), config.get("task", {})
        workers = cluster.get("worker", [])
        if not isinstance(workers, list):
            raise TypeError
        return tuple(map(str, workers)), int(task["index"]) if task.get("type") == "worker" else None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise UserError(
            'can\'t read $TF_CONFIG. Unset it, or write it like {"cluster": {"worker": ["a:2222", "b:2222"]}}.'
        ) from None


def split_address(address: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([0-9a-fA-F:]+)\]|([\w-]{1,63}(?:\.[\w-]{1,63})*)):(\d{1,5})", address, re.ASCII)
    if not found or not 0 < int(found[3]) < 65536:
        raise UserError(f"{quote(address)} is not an address. Write it as host:port, such as node1:2222.")
    return found[1] or found[2], int(found[3])


def worker_addresses(given: Sequence[str]) -> list[str]:
    addresses = [address.removeprefix("grpc://") for address in given or tf_config()[0]]
    for place, address in enumerate(addresses):
        split_address(address)
        if address in addresses[:place]:
            raise UserError(f"the worker {address} is listed twice. Give each its own port.")
    return addresses


def backend_name(settings: MeshSettings) -> str:
    if settings.simulate_tpu:  # so that adding one flag tries out a command meant for a pod
        name = "simulated_tpu"
    elif settings.use_tpu:
        name = "tpu"
    else:
        return "cluster" if worker_addresses(settings.workers) else "local"
    if settings.workers:
        raise UserError("--workers is for a cluster of CPUs or GPUs. Leave it out on a TPU.")
    return name


def check_backend_flags(settings: RunSettings, chosen: Collection[str]) -> None:
    """Refuses what the backend can't do, and warns of the `chosen` flags that it ignores."""
    backend = backend_name(settings)
    if backend.endswith("tpu"):
        if settings.precision == "float16":
            raise UserError("a TPU does not compute in float16. Use --precision bfloat16.")
        if settings.profile_step:
            warn("--profile_step has no effect on a TPU. Use the TPU's own profiler.")
    elif unused := [name for name in _TPU_FLAGS if name in chosen]:
        warn(f"--{', --'.join(unused)}: no effect without --use_tpu. This run is not on a TPU.")
    if settings.tpu_topology and backend != "simulated_tpu":
        warn("--tpu_topology has no effect without --simulate_tpu.")


def simulated_topology(settings: MeshSettings) -> Topology:
    if settings.tpu_topology:
        return topology_named(settings.tpu_topology)
    mesh = parse_mesh(settings.mesh_shape or "")
    return topology_of_size(processor_count(mesh) if mesh else _DEFAULT_SIMULATED_CORES)


def plan_for(settings: MeshSettings, devices: int | None = None) -> Plan:
    """`devices` is the number found, once TensorFlow has looked."""
    name = backend_name(settings)
    if name == "simulated_tpu":
        devices = simulated_topology(settings).cores
    expected = len(worker_addresses(settings.workers)) if name == "cluster" else 1
    plan = make_plan(settings.mesh_shape, settings.layout, devices or expected)
    if devices and name in ("tpu", "simulated_tpu"):
        check_fits(plan, devices)
    return plan
