"""Chooses --platform gpu for a command that names no backend, where that can run."""

import importlib.util
import os
import re
from dataclasses import replace
from importlib import metadata

from mtf_bert.config.mesh import LayoutSettings, MeshSettings
from mtf_bert.hardware.this_machine import gpu_names
from mtf_bert.layout.launchers import find_rank
from mtf_bert.layout.notation import parse_mesh, processor_count
from mtf_bert.messages import note, warn
from mtf_bert.xla.extras import INSTALL_GPU

_PLUGINS = ("jax_cuda12_plugin", "jax_cuda13_plugin")
_OLDEST = {"jax": (0, 10, 2), "tensorflow": (2, 22)}  # as the extra `gpu` asks


def has_gpu_plugin() -> bool:
    return any(map(importlib.util.find_spec, _PLUGINS))


def _is_recent(library: str) -> bool:
    """TensorFlow has several distributions, such as tensorflow-cpu."""
    names = [library, f"{library}-cpu"]
    versions = [each.version for name in names for each in metadata.distributions(name=name)]
    return any(tuple(map(int, re.findall(r"\d+", each)[:3])) >= _OLDEST[library] for each in versions)


def _is_ruled_out() -> bool:
    allowed = os.environ.get("JAX_PLATFORMS", "")
    return bool(allowed) and not re.search("cuda|gpu", allowed)


def _names_a_backend(settings: LayoutSettings) -> bool:
    if settings.platform or not isinstance(settings, MeshSettings):
        return bool(settings.platform)
    return settings.use_tpu or settings.simulate_tpu


def default_platform(settings: LayoutSettings) -> str | None:
    """Returns "gpu" if the command should take it unasked. A GPU that it can't take is named, with the reason."""
    if _names_a_backend(settings) or _is_ruled_out() or not (names := gpu_names()):
        return None
    found = f"{len(names)} x {names[0]}"
    if not (has_gpu_plugin() and all(map(_is_recent, _OLDEST))):
        warn(f"this machine has {found}, and lacks the extra that runs it at full speed.\n{INSTALL_GPU}")
        return None
    rank = find_rank(replace(settings, platform="gpu")) if isinstance(settings, MeshSettings) else None
    spans_machines = rank and rank.coordinator
    if not spans_machines and processor_count(parse_mesh(settings.mesh_shape or "")) > len(names):
        warn(
            f"the mesh {settings.mesh_shape} has more processors than this machine has GPUs ({found}). So TensorFlow "
            "runs it, which is slower, and may use only the CPU.\nLeave out --mesh_shape to use --platform gpu."
        )
        return None
    note(f"using {found}, with --platform gpu. To stay on the CPU, set CUDA_VISIBLE_DEVICES to an empty text.")
    return "gpu"
