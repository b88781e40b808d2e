"""What devices can hold, compute and send. docs/planning.md gives the source of each figure."""

import re
from dataclasses import dataclass, replace

from mtf_bert.hardware import this_machine
from mtf_bert.hardware.gpus import GPUS, gpu_of_kind, pool_share
from mtf_bert.layout.notation import MAX_PROCESSORS
from mtf_bert.messages import UserError, quote, suggest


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
    is_known: bool = True
    """Whether the rates are this device's own, and not those of a stand-in."""

    @property
    def prefers_pjrt(self) -> bool:
        """Says whether plans are for --platform unless asked. A v3 and a v4 are planned for --use_tpu."""
        return self.kind != "cpu" and not self.name.startswith(("TPU v3", "TPU v4"))

    @property
    def reserved_bytes(self) -> float:
        """What a job can't use. On a CPU, that is an idle process with TensorFlow loaded."""
        return {"cpu": 0.7e9, "gpu": 1.5e9, "tpu": 0.5e9}[self.kind]

    def peak_flops(self, precision: str, processors: int) -> float | None:
        """Returns the peak rate of the devices that so many processors use, unless these are a stand-in's rates."""
        rate = self.flops_32 if precision == "float32" else max(self.flops_32, self.flops_16)
        return rate * min(processors, self.devices) if self.is_known else None

    def usable_bytes(self, platform: str | None) -> float:
        return self.memory * pool_share() if platform == "gpu" else max(self.memory - self.reserved_bytes, 0)


# A TPU rounds float32 to bfloat16 to multiply it, and a GPU to TF32. A v3 chip is two devices.
_ACCELERATORS = {
    "v3": Machine("TPU v3 core", "tpu", 16 * 2**30, 61.5e12, 61.5e12, 450e9, 50e9),
    "v4": Machine("TPU v4 chip", "tpu", 32e9, 275e12, 275e12, 1200e9, 45e9),
    "v5e": Machine("TPU v5e chip", "tpu", 16e9, 197e12, 197e12, 819e9, 45e9),
    "v5p": Machine("TPU v5p chip", "tpu", 95e9, 459e12, 459e12, 2765e9, 90e9),
    "v6e": Machine("TPU v6e chip", "tpu", 32e9, 918e12, 918e12, 1638e9, 100e9),
    **{name: Machine(gpu.name, "gpu", *gpu[2:8], devices_a_host=8) for name, gpu in GPUS.items()},
}
_OTHER_NAMES = {"v5litepod": "v5e", "trillium": "v6e", "a100_80gb": "a100", "h100_80gb": "h100", "h100_sxm": "h100"}
_NAMED_BY_HALF_CHIPS = ("v4", "v5p")
NAMES = ("cpu", *_ACCELERATORS)

_CORE_HERTZ = 2.5e9  # nominal: a reading would vary, and with it the layout that `auto` picks
_MEMORY_RATE_A_CORE, _MOST_MEMORY_RATE = 12e9, 150e9
_ETHERNET_RATE = 1.25e9
WIDENED_SHARE = 0.7  # of a CPU's float32 rate, for 16-bit products whose inputs are widened first


def this_cpu() -> Machine:
    """Several of them are machines like this one."""
    cores, features = this_machine.cores(), this_machine.cpu_features()
    flops = cores * _CORE_HERTZ * (64 if "avx512f" in features else 32 if "avx2" in features else 16)
    gain = 4 if "amx_bf16" in features else 2 if "avx512_bf16" in features else WIDENED_SHARE
    memory_rate = min(cores * _MEMORY_RATE_A_CORE, _MOST_MEMORY_RATE)
    name = f"CPU of {cores} core{'s' * (cores > 1)}"
    return Machine(name, "cpu", this_machine.memory(), flops, gain * flops, memory_rate, _ETHERNET_RATE)


def shared_by(cpu: Machine, count: int) -> Machine:
    """Returns PJRT's CPU devices, when each of these machines makes `count` of them."""
    if count == 1:
        return cpu
    shares = {name: getattr(cpu, name) / count for name in ("memory", "flops_32", "flops_16", "memory_rate")}
    links = {"link_rate": shares["memory_rate"] / 2, "network_rate": cpu.link_rate / count}  # a copy reads and writes
    name = f"1/{count} of a {cpu.name}"
    return replace(cpu, **shares, **links, name=name, devices=cpu.devices * count, devices_a_host=count)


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
    """Returns this machine's smallest GPU, with its true memory."""
    found = this_machine.smallest_gpu()
    return replace(accelerator_of_kind("gpu", found[0]), memory=found[1]) if found else None


def accelerator_of_kind(platform: str, kind: str) -> Machine:
    """Takes PJRT's name for a device. An unknown GPU has an A100's rates, and an unknown TPU a v5p's."""
    if platform == "gpu":
        name, stand_in = gpu_of_kind(kind), "a100"
    else:
        words = {"v2": "v3", "v3": "v3", "v4": "v4", "v5 lite": "v5e", "v5": "v5p", "v6": "v6e"}
        name, stand_in = next((name for word, name in words.items() if word in kind), None), "v5p"
    return replace(_ACCELERATORS[name or stand_in], name=kind, is_known=name is not None)


def tpu_topology(machine: Machine) -> tuple[str, tuple[int, ...]]:
    """Returns libtpu's name for the usual slice with these chips, such as v6e:2x4, and the chips of one host."""
    version = machine.name.split()[1]
    if version == "v3" or machine.devices.bit_count() > 1:
        raise UserError("--compile needs a TPU from v4 on, whose chips number a power of two. Use one such as v6e-8.")
    doublings, rank = machine.devices.bit_length() - 1, 3 if version in _NAMED_BY_HALF_CHIPS else 2
    sides = [2 ** ((doublings + axis) // rank) for axis in range(rank)]
    if doublings < rank:  # part of one host, whose chips lie in a square
        sides.reverse()
    return f"{version}:{'x'.join(map(str, sides))}", (min(sides[0], 2), min(sides[1], 2), 1)
