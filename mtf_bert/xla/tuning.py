"""What makes programs run fast: XLA's options, `malloc`'s, and how the processes of one machine share it."""

import contextlib
import ctypes
import os
import re
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mtf_bert.config.limits import BUCKET_BYTES
from mtf_bert.hardware.this_machine import visible_gpus

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_A_DAY = 24 * 3600


def users_flags(variable: str) -> str:
    """Returns the flags in a variable such as `XLA_FLAGS`, which may also name a file of them."""
    flags = os.environ.get(variable, "")
    return Path(flags).read_text() if os.path.isfile(flags) else flags


def xla_options(platform: str, deterministic: bool) -> dict[str, Any]:
    """Returns our options, which would overrule `XLA_FLAGS`, less those that the user has set there."""
    chosen = re.findall(r"--(\w+)", users_flags("XLA_FLAGS"))
    return {name: value for name, value in _our_options(platform, deterministic).items() if name not in chosen}


def _our_options(platform: str, deterministic: bool) -> dict[str, Any]:
    if platform == "gpu":
        return {
            "xla_gpu_enable_latency_hiding_scheduler": True,
            "xla_gpu_all_reduce_combine_threshold_bytes": BUCKET_BYTES,  # or XLA would merge the buckets into one
            # cuBLAS adds a bias or a residual as it writes, and leaves far fewer kernels to tune at each compilation.
            "xla_gpu_enable_triton_gemm": False,
            "xla_allow_excess_precision": False,  # or XLA skips our rounding to 16 bits, and stores 32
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


class Heap:
    """Gives back what `keep_freed_memory` would hold for nothing.

    The heap grows when no freed block can serve: those of the compiler, or a step's block that has been nibbled at.
    """

    def __init__(self) -> None:
        self._end, self._library = 0, None
        with contextlib.suppress(AttributeError, OSError, TypeError):  # only glibc has it
            library = ctypes.CDLL(None)
            library.sbrk.restype, library.malloc_trim.argtypes = ctypes.c_size_t, [ctypes.c_size_t]
            self._library = library

    def trim_if_grown(self) -> None:
        if self._library and (end := self._library.sbrk(ctypes.c_ssize_t(0))) > self._end + BUCKET_BYTES:
            self._end = end
            self._library.malloc_trim(0)


def describe_machine() -> dict[str, Any]:
    """Processes whose descriptions are equal would compete for the same cores, or the same GPUs."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    return {"host": socket.gethostname(), "cores": cores, "gpus": visible_gpus()}


def shares(machines: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Shares out equally the cores, and the GPUs, that several processes see. None means all that a process sees."""

    def share(index: int, key: str, names: Sequence[int]) -> list[int] | None:
        own = machines[index]
        rivals = [n for n, other in enumerate(machines) if (other["host"], other[key]) == (own["host"], own[key])]
        each, place = len(names) // len(rivals), rivals.index(index)
        return list(names[place * each : (place + 1) * each]) if rivals[1:] and each else None

    return [
        {"cores": share(n, "cores", each["cores"]), "gpus": share(n, "gpus", range(len(each["gpus"])))}
        for n, each in enumerate(machines)
    ]
