"""Sharing the user's process: environment variables that hold only for a while, and threads that a fork lacks."""

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping

from mtf_bert.messages import UserError

QUIET_LOG = {"TF_CPP_MIN_LOG_LEVEL": "3"}
"""TensorFlow, JAX and each of JAX's plugins read this as they load."""
STARTED_NS = time.time_ns()
"""When the package was first imported, which is before any of its other files was read."""

_holders: Counter[str] = Counter()  # blocks on several threads may overlap, and the last to end unsets a variable
_lock = threading.RLock()
_mesh_process: int | None = None  # the first to start the threads of TensorFlow or PJRT


def claim_mesh_threads() -> None:
    """TensorFlow starts its threads once in a process, so a fork can neither use them nor start others."""
    global _mesh_process
    _mesh_process = _mesh_process or os.getpid()
    if _mesh_process != os.getpid():
        raise UserError(
            "this process was forked from one that had loaded or trained a model, and TensorFlow does not survive a "
            "fork.\nLoad models only after the fork, start processes with 'spawn', or serve an ONNX export."
        )


@contextlib.contextmanager
def default_variables(defaults: Mapping[str, str]) -> Iterator[None]:
    """Sets those that the user has not set, until the block ends."""
    with _lock:
        ours = [name for name in defaults if _holders[name] or name not in os.environ]
        _holders.update(ours)
        for name in ours:
            os.environ.setdefault(name, defaults[name])
    try:
        yield
    finally:
        with _lock:
            _holders.subtract(ours)
            for name in ours:
                if not _holders[name] and os.environ.get(name) == defaults[name]:
                    del os.environ[name]
