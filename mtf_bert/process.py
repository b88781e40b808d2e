"""Environment variables that hold only for a while, so that the user's process and its children stay as they were."""

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Iterator, Mapping

QUIET_LOG = {"TF_CPP_MIN_LOG_LEVEL": "3"}
"""TensorFlow, JAX and each of JAX's plugins read this as they load."""

_holders: Counter[str] = Counter()  # blocks on several threads may overlap, and the last to end unsets a variable
_lock = threading.RLock()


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
