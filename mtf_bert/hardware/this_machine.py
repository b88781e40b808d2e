"""What this machine has, found without TensorFlow."""

import functools
import math
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _cgroup_limits(root: Path) -> Iterator[int]:
    """Those of this process's group and of all above it. In a container, the mount's own top is the group."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        own = PurePosixPath(group.lstrip("/"))
        for folder in (own, *own.parents):
            limit = _text(root / "sys/fs/cgroup" / mount / folder / name).strip()
            if limit.isdecimal():
                yield int(limit)


def memory(root: Path = Path("/")) -> float:
    """Bytes that this process may use; infinite where the system won't say."""
    try:
        installed: float = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, OSError, ValueError):
        installed = math.inf
    return min([installed, *_cgroup_limits(root)])


def free_memory() -> float:
    """Bytes that this process could still take, without pushing others out."""

    def figure(file: str, name: str) -> float | None:
        found = re.search(rf"^{name}:\s*(\d+) kB", _text(Path("/proc", file)), re.M)
        return int(found[1]) * 1024 if found else None

    return min(figure("meminfo", "MemAvailable") or memory() / 2, memory() - (figure("self/status", "VmRSS") or 0))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_features() -> set[str]:
    lines = _text(Path("/proc/cpuinfo")).splitlines()
    return set(next((line for line in lines if line.startswith("flags")), "").split())


def _ask_driver(fields: str) -> list[str]:
    """Returns a line for each GPU, from NVIDIA's driver."""
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.splitlines()
    except (OSError, ValueError, subprocess.SubprocessError):
        return []


def smallest_gpu() -> tuple[str, float] | None:
    """Its name and its bytes."""
    lines = (line.rpartition(",") for line in _ask_driver("name,memory.total"))
    try:
        return min(((name.strip(), float(size) * 2**20) for name, _, size in lines), key=lambda gpu: gpu[1])
    except ValueError:
        return None


@functools.cache
def visible_gpus() -> list[str]:
    """Returns their UUIDs where it can, since a scheduler may number each process's own GPUs from 0."""
    known, chosen = dict(enumerate(_ask_driver("uuid"))), os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return list(known.values())
    return [known.get(int(each), each) if each.isdecimal() else each for each in chosen.replace(",", " ").split()]


def gpu_names() -> list[str]:
    """Returns the name of each GPU that the driver has and this process may use."""
    if not (visible := visible_gpus()):
        return []
    names = {uuid: name.strip() for uuid, _, name in (line.partition(",") for line in _ask_driver("uuid,name"))}
    found = []
    for each in visible:
        matching = [name for uuid, name in names.items() if uuid.startswith(each) or each.startswith("MIG-")]
        if not matching:  # CUDA ignores all that follows an entry such as -1
            break
        found.append(matching[0])
    return found
