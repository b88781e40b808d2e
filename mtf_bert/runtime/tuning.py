"""What makes programs run fast: XLA's options, `malloc`'s, and how the processes of one machine share it."""

import contextlib
import ctypes
import os
import socket
from collections.abc import Mapping, Sequence
from typing import Any

BUCKET_BYTES = 32 << 20
"""Gradients are exchanged in buckets of this size, so that the first can travel while the others are computed."""

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8
_A_DAY = 24 * 3600


def xla_options(platform: str, deterministic: bool) -> dict[str, Any]:
    if platform == "gpu":
        return {
            "xla_gpu_enable_latency_hiding_scheduler": True,
            "xla_gpu_all_reduce_combine_threshold_bytes": BUCKET_BYTES,  # or XLA would merge the buckets into one
            "xla_gpu_deterministic_ops": deterministic,
        }
    if platform == "cpu":
        return {
            # XLA aborts when one device waits 40 s for another, as it may where devices outnumber cores.
            "xla_cpu_collective_call_terminate_timeout_seconds": _A_DAY,
            "xla_disable_hlo_passes": "cpu-all-reduce-combiner",  # it would merge the buckets into one, at the end
        }
    return {}


def _set_malloc(options: Mapping[int, int]) -> None:
    """Changes glibc's `malloc`, unless the user has chosen settings of their own."""
    if not any(name.startswith("MALLOC_") for name in os.environ):
        with contextlib.suppress(AttributeError, OSError, TypeError):  # only glibc has it
            for option, value in options.items():
                ctypes.CDLL(None).mallopt(option, value)


def keep_freed_memory() -> None:
    """XLA allocates a step's activations anew each step, and the system would map and zero those pages each time.

    Call it before threads start: only the main arena can hold a block of over 64 MB.
    """
    _set_malloc({_M_ARENA_MAX: 1, _M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1})


def return_freed_memory() -> None:
    _set_malloc({_M_MMAP_THRESHOLD: 1 << 20})


def describe_machine() -> dict[str, Any]:
    """Processes whose descriptions are equal would compete for the same cores, or the same GPUs."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return {"host": socket.gethostname(), "cores": cores, "gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}


def shares(machines: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Gives each process its own cores and its own GPU, where it would otherwise share them. None means all."""
    found = []
    for index, machine in enumerate(machines):
        neighbours = [n for n, other in enumerate(machines) if other["host"] == machine["host"]]
        on_cores, on_gpus = ([n for n in neighbours if machines[n][key] == machine[key]] for key in ("cores", "gpus"))
        each, place = len(machine["cores"]) // len(on_cores), on_cores.index(index)
        cores = machine["cores"][place * each : (place + 1) * each] if on_cores[1:] and each else None
        has_one_gpu = machine["gpus"] and "," not in machine["gpus"]
        found.append({"cores": cores, "gpu": on_gpus.index(index) if on_gpus[1:] and not has_one_gpu else None})
    return found
