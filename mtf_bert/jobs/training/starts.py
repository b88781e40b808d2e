"""Notes how each start of a run was made, so that it can be repeated."""

import contextlib
import importlib.metadata
import platform
import sys
import time
from collections.abc import Mapping
from typing import Any

from mtf_bert import __version__
from mtf_bert.storage import logs, run_folder
from mtf_bert.storage.run_folder import RunFolder

_PACKAGES = ("mesh-tensorflow", "tensorflow", "tensorflow-cpu", "tensorflow-tpu", "jax", "numpy", "tokenizers")


def _versions() -> dict[str, str]:
    versions = {"mtf-bert": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def record_start(folder: RunFolder, step: int, started: float, chosen: Mapping[str, Any]) -> None:
    when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(started))
    entry = {"step": step, "time": when, "command": sys.argv, "settings": chosen, "versions": _versions()}
    logs.StepLog(folder.file(run_folder.STARTS)).append(entry)
