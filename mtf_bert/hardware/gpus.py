"""The GPUs that we know: NVIDIA's dense peak rates, and what XLA needs to compile for one that is not here."""

import os
import re
from typing import NamedTuple

_POOL_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_USUAL_POOL = 0.75


class Chip(NamedTuple):
    capability: int
    cores: int
    float_units_a_core: int
    shared_memory_a_core: int
    l2_cache: int
    gigahertz: float
    links: int


class Gpu(NamedTuple):
    name: str
    pattern: str
    """Matches the driver's name for it."""
    memory: float
    """In bytes, as the driver reports it."""
    flops_32: float
    """With TF32, where it has that."""
    flops_16: float
    memory_rate: float
    link_rate: float
    network_rate: float
    chip: Chip | None = None


_AMPERE = Chip(8, 108, 64, 167936, 40 << 20, 1.41, 12)
_HOPPER = Chip(9, 132, 128, 233472, 50 << 20, 1.98, 18)
_BLACKWELL = Chip(10, 148, 128, 233472, 132644864, 1.965, 18)
_PCIE_3, _PCIE_4, _PCIE_5 = 16e9, 32e9, 64e9

GPUS = {
    "a100": Gpu("A100 80 GB", "A100-SXM4-80GB", 85.0e9, 156e12, 312e12, 2039e9, 300e9, 25e9, _AMPERE),
    "a100_40gb": Gpu("A100 40 GB", "A100-SXM4-40GB", 42.3e9, 156e12, 312e12, 1555e9, 300e9, 25e9, _AMPERE),
    "a100_pcie": Gpu("A100 PCIe 80 GB", "A100 80GB PCIe", 85.0e9, 156e12, 312e12, 1935e9, _PCIE_4, 25e9, _AMPERE),
    "a100_pcie_40gb": Gpu("A100 PCIe 40 GB", "A100-PCIE-40GB", 42.3e9, 156e12, 312e12, 1555e9, _PCIE_4, 25e9, _AMPERE),
    "h100": Gpu("H100", "H100( 80GB HBM3| SXM5?)?", 84.9e9, 495e12, 989e12, 3350e9, 450e9, 50e9, _HOPPER),
    "h100_pcie": Gpu("H100 PCIe", "H100 PCIe", 84.9e9, 378e12, 756e12, 2000e9, _PCIE_5, 50e9),
    "h100_nvl": Gpu("H100 NVL", "H100 NVL", 100e9, 418e12, 835e12, 3900e9, _PCIE_5, 50e9),
    "h200": Gpu("H200", "H200", 150e9, 495e12, 989e12, 4800e9, 450e9, 50e9, _HOPPER),
    "b200": Gpu("B200", "B200", 191.5e9, 1125e12, 2250e12, 7700e9, 900e9, 50e9, _BLACKWELL),
    "l40s": Gpu("L40S", "L40S", 47.7e9, 183e12, 362e12, 864e9, _PCIE_4, 12.5e9),
    "l4": Gpu("L4", "L4", 23.6e9, 60e12, 121e12, 300e9, _PCIE_4, 12.5e9),
    "t4": Gpu("T4", "T4", 15.6e9, 8.1e12, 65e12, 320e9, _PCIE_3, 12.5e9),
}


def gpu_of_kind(kind: str) -> str | None:
    """Returns our name for the driver's. All of that must match: other boards with the same chip are slower."""
    return next((name for name, gpu in GPUS.items() if re.fullmatch(f"(NVIDIA |Tesla )?{gpu.pattern}", kind)), None)


def pool_share() -> float:
    """Returns the share of a GPU's memory that JAX takes, and so all that a program can have."""
    asked = next(filter(None, map(os.environ.get, _POOL_VARIABLES)), "")
    return float(asked) if re.fullmatch(r"0?\.0*[1-9]\d*|1(\.0*)?", asked) else _USUAL_POOL


def target_config(gpu: Gpu) -> str:
    """Returns XLA's `GpuTargetConfigProto`, as text."""
    chip = gpu.chip
    assert chip
    features = " feature_extension: ACCELERATED_FEATURES" if chip.capability >= 9 else ""
    facts = {
        "core_count": chip.cores,
        "fpus_per_core": chip.float_units_a_core,
        "clock_rate_ghz": chip.gigahertz,
        "device_memory_size": int(gpu.memory),
        "memory_bandwidth": int(gpu.memory_rate),
        "l2_cache_size": chip.l2_cache,
        "shared_memory_per_core": chip.shared_memory_a_core,
        "shared_memory_per_block_optin": chip.shared_memory_a_core - 1024,
        "shared_memory_per_block": 48 << 10,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_core_limit": 1 << 16,
        "registers_per_block_limit": 1 << 16,
        **dict(zip((f"thread_dim_limit_{axis}" for axis in "xyz"), (1024, 1024, 64), strict=True)),
        **dict(zip((f"block_dim_limit_{axis}" for axis in "xyz"), (2**31 - 1, 65535, 65535), strict=True)),
        **dict.fromkeys(("runtime_version", "compile_time_toolkit_version", "driver_version"), '"12.8.0"'),
        "dnn_version": '"9.10.0"',
        "cub_version": '"3.1.2"',
        "name": f'"NVIDIA {gpu.name}"',
        "cuda_compute_capability": f"{{ major: {chip.capability}{features} }}",
        "device_interconnect_info": f"{{ active_links: {chip.links} }}",
    }
    device = " ".join(f"{key}: {value}" for key, value in facts.items())
    return (
        f'gpu_device_info {{ {device} }} platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }} '
        f"device_description_str: {facts['name']}"
    )
