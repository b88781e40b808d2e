"""Compiles a program without running it, to learn how much memory it needs and moves."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from mtf_bert.hardware.gpus import GPUS, target_config
from mtf_bert.hardware.machines import Machine, tpu_topology
from mtf_bert.messages import UserError
from mtf_bert.process import default_variables
from mtf_bert.xla import jax_internals, tuning
from mtf_bert.xla.traffic import Traffic, traffic

_NO_METADATA = {"TPU_SKIP_MDS_QUERY": "1"}  # or libtpu would ask a cloud's metadata server which TPU it is on


class CompiledStep(NamedTuple):
    """One device's figures, by the compiler's own count."""

    arguments: int
    """Bytes of the weights, the optimizer's state and the batch, and of any result that is not written over one."""
    temporaries: int
    traffic: Traffic | None
    """Known for GPUs."""


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")[:400]


def _described_gpus(machine: Machine, count: int) -> Sequence[Any]:
    gpu = next(each for each in GPUS.values() if each.name == machine.name)
    if not gpu.chip:
        known = ", ".join(name for name, each in GPUS.items() if each.chip)
        raise UserError(f"--compile has no description of the {gpu.name}. Use one of {known}, or leave out --compile.")
    a_host = math.gcd(count, machine.devices_a_host) if count > machine.devices_a_host else count
    jax_internals.register_plugins()
    shape = f"1x{count // a_host}x{a_host}"
    return topologies.get_topology_desc("", "cuda", target_config=target_config(gpu), topology=shape).devices


def target_devices(machine: Machine, count: int) -> Sequence[Any]:
    """Returns `count` devices to compile for. An accelerator is only described, so none need be here."""
    if machine.kind == "cpu":
        return jax_internals.cpu_client(count).devices()
    try:
        if machine.kind == "gpu":
            return _described_gpus(machine, count)
        with default_variables(_NO_METADATA):
            name, host = tpu_topology(machine)
            return topologies.get_topology_desc(name, "tpu", chips_per_host_bounds=host).devices
    except RuntimeError as error:
        raise UserError(
            f"JAX can't compile for {machine.name} here ({_first_line(error)}).\n"
            f"Run pip install '.[{machine.kind}]' in the clone, which needs no such device. Or leave out --compile."
        ) from None


def compile_ahead(text: str, devices: Sequence[Any], platform: str, deterministic: bool = False) -> CompiledStep:
    compiler = jax_internals.Compiler(devices, tuning.xla_options(platform, deterministic))
    try:
        executable = compiler.compile(text)
    except jax.errors.JaxRuntimeError as error:  # a TPU's compiler refuses a program that does not fit
        raise UserError(f"XLA refused this step: {_first_line(error)}.\nTry a plan that needs less memory.") from None
    sizes = executable.get_compiled_memory_stats()
    unshared = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    moved = traffic(executable.hlo_modules()[0].to_string()) if platform == "gpu" else None
    return CompiledStep(sizes.argument_size_in_bytes + unshared, sizes.temp_size_in_bytes, moved)
