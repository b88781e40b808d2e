"""The local backend: this machine's GPUs, or its CPU."""

import glob
import os

from mtf_bert.backends.backend import Backend, session_config
from mtf_bert.compat import internals, tf2
from mtf_bert.config.mesh import LayoutSettings
from mtf_bert.hardware.this_machine import gpu_names
from mtf_bert.layout.plan import make_plan
from mtf_bert.messages import warn
from mtf_bert.process import held_stderr


def local_devices() -> list[str]:
    """All visible GPUs, or else the CPU. One that was split into virtual devices counts as those."""
    with held_stderr():  # looking for a GPU is noisy where there is none
        physical = tf2.config.get_visible_devices("GPU") or tf2.config.get_visible_devices("CPU")
    count = sum(len(tf2.config.get_logical_device_configuration(each) or [each]) for each in physical)
    return [f"/device:{physical[0].device_type}:{number}" for number in range(count)]


def _unused_accelerator() -> str | None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible not in ("", "-1") and (visible or glob.glob("/dev/nvidia[0-9]*")) and not gpu_names():
        return "a GPU was expected, but nvidia-smi lists none (check the driver, or use --platform gpu)"
    if os.environ.get("TPU_NAME") or glob.glob("/dev/accel[0-9]*"):
        return "this machine seems to have a TPU, but neither --platform tpu nor --use_tpu was given"
    return None


def open_local(settings: LayoutSettings) -> Backend:
    devices = local_devices()
    internals.start_devices(session_config())
    if "CPU" in devices[0] and (reason := _unused_accelerator()):
        warn(f"{reason}. Running on the CPU.")
    return Backend(make_plan(settings.mesh_shape, settings.layout, len(devices)), devices, settings.xla)
