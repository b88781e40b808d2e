"""Says which extra to install, before anything slow is loaded."""

import importlib.util

from mtf_bert.messages import UserError

INSTALL_GPU = "Run pip install '.[gpu]' in the clone for CUDA 12, or '.[gpu-cuda13]' for CUDA 13."


def require_jax(platform: str, flag: str = "") -> None:
    if importlib.util.find_spec("jax") is None:
        extra = "cluster" if platform == "cpu" else platform
        raise UserError(
            f"{flag or f'--platform {platform}'} needs JAX. "
            f"Install the extra `{extra}`: pip install '.[{extra}]' in the clone."
        )


def has_onnx() -> bool:
    return all(map(importlib.util.find_spec, ("onnx", "onnxruntime")))


def require_onnx() -> None:
    if not has_onnx():
        raise UserError("ONNX exports need the extra `onnx`. Run pip install '.[onnx]' in the clone.")
