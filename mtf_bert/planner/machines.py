"""What devices can hold, compute and send. docs/planning.md gives the source of each figure."""

import re
from dataclasses import dataclass, replace

from mtf_bert.layout.notation import MAX_PROCESSORS
from mtf_bert.messages import UserError, quote, suggest
from mtf_bert.planner import this_machine


@dataclass(frozen=True)
class Machine:
    """Some equal devices. Figures are one device's peaks, in bytes and seconds; links are counted one way."""

    name: str
    kind: str
    memory: float
    flops_32: float
    flops_16: float
    memory_rate: float
    link_rate: float
    network_rate: float = 0.0
    """Between hosts, where links don't reach."""
    devices_a_host: int = MAX_PROCESSORS
    devices: int = 1

    @property
    def reserved_bytes(self) -> float:
        """What a job can't use. On a CPU, that is an idle process with TensorFlow loaded."""
        return {"cpu": 0.7e9, "gpu": 1.5e9, "tpu": 0.5e9}[self.kind]


# A TPU rounds float32 to bfloat16 to multiply it, and a GPU to TF32. A v3 chip is two devices.
_ACCELERATORS = {
    "v3": Machine("TPU v3 core", "tpu", 16 * 2**30, 61.5e12, 61.5e12, 450e9, 50e9),
    "v4": Machine("TPU v4 chip", "tpu", 32e9, 275e12, 275e12, 1200e9, 45e9),
    "v5e": Machine("TPU v5e chip", "tpu", 16e9, 197e12, 197e12, 819e9, 45e9),
    "v5p": Machine("TPU v5p chip", "tpu", 95e9, 459e12, 459e12, 2765e9, 90e9),
    "a100": Machine("A100 80 GB", "gpu", 80e9, 156e12, 312e12, 2039e9, 300e9, 25e9, 8),
    "a100_40gb": Machine("A100 40 GB", "gpu", 40e9, 156e12, 312e12, 1555e9, 300e9, 25e9, 8),
    "h100": Machine("H100", "gpu", 80e9, 495e12, 989e12, 3350e9, 450e9, 50e9, 8),
}
_OTHER_NAMES = {"v5litepod": "v5e", "a100_80gb": "a100", "h100_80gb": "h100"}
_NAMED_BY_HALF_CHIPS = ("v4", "v5p")
NAMES = ("cpu", *_ACCELERATORS)

_CORE_HERTZ = 2.5e9  # nominal: a reading would vary, and with it the layout that `auto` picks
_MEMORY_RATE_A_CORE, _MOST_MEMORY_RATE = 12e9, 150e9
_ETHERNET_RATE = 1.25e9
WIDENED_SHARE = 0.7  # of a CPU's float32 rate, for 16-bit products whose inputs are widened first


def this_cpu() -> Machine:
    """Several of them are machines like this one, as workers of a cluster."""
    cores, features = this_machine.cores(), this_machine.cpu_features()
    flops = cores * _CORE_HERTZ * (64 if "avx512f" in features else 32 if "avx2" in features else 16)
    gain = 4 if "amx_bf16" in features else 2 if "avx512_bf16" in features else WIDENED_SHARE
    memory_rate = min(cores * _MEMORY_RATE_A_CORE, _MOST_MEMORY_RATE)
    name = f"CPU of {cores} core{'s' * (cores > 1)}"
    return Machine(name, "cpu", this_machine.memory(), flops, gain * flops, memory_rate, _ETHERNET_RATE)


def find_machine(text: str) -> tuple[Machine, int | None]:
    """The device that a name such as `v3-32` or `h100` means, and how many, if it says."""
    name = re.sub(r"[- ]", "_", text.strip().lower()).removeprefix("tpu").removeprefix("_")
    found = re.fullmatch(r"(.+?)(?:[_x](\d{1,6}))?", name, re.ASCII)
    family = _OTHER_NAMES.get(found[1], found[1]) if found else ""
    if not found or family not in NAMES:
        raise UserError(
            f"there is no accelerator named {quote(text)}.{suggest(family, NAMES)}\n"
            f"Use one of {', '.join(NAMES)}, perhaps with a number, as in v3-32 or h100-8."
        )
    machine = this_cpu() if family == "cpu" else _ACCELERATORS[family]
    if found[2] is None:
        return machine, None
    count, odd = divmod(int(found[2]), 2 if family in _NAMED_BY_HALF_CHIPS else 1)
    if odd:
        raise UserError(f"there is no {quote(text)}: the number counts a {family}'s cores, and a chip has two.")
    if not 1 <= count <= MAX_PROCESSORS:
        raise UserError(f"{quote(text)} must have from 1 to {MAX_PROCESSORS:,} devices.")
    return replace(machine, devices=count), count


def this_gpu() -> Machine | None:
    """With its true memory. Rates are an A100's, unless it is an H100."""
    found = this_machine.smallest_gpu()
    if found is None:
        return None
    return replace(_ACCELERATORS["h100" if "H100" in found[0] else "a100"], name=found[0], memory=found[1])


def accelerator_of_kind(platform: str, kind: str) -> Machine:
    """Takes PJRT's name for a device. An unknown GPU has an A100's rates, and an unknown TPU a v5p's."""
    words = {"H100": "h100", "H200": "h100", "v2": "v3", "v3": "v3", "v4": "v4", "v5 lite": "v5e"}
    name = next((name for word, name in words.items() if word in kind), "a100" if platform == "gpu" else "v5p")
    return replace(_ACCELERATORS[name], name=kind)
