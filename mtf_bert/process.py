"""Sharing the user's process: variables and redirections that hold only for a while, and threads that a fork lacks."""

import contextlib
import os
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from mtf_bert.messages import UserError

T = TypeVar("T")
R = TypeVar("R")

QUIET_LOG = {"TF_CPP_MIN_LOG_LEVEL": "3"}
"""TensorFlow, JAX and each of JAX's plugins read this as they load."""
STARTED_NS = time.time_ns()
"""When the package was first imported, which is before any of its other files was read."""
ALLOCATIONS_A_COLLECTION = 1_000_000
"""For a process of our own. At Python's 700, a tenth of a short run goes into walking modules and graphs."""
UNNEEDED_IMPORTS: list[str] = []
"""Libraries that TensorFlow and Keras import if they can, and that this process will never use through them."""

_holders: Counter[str] = Counter()  # blocks on several threads may overlap, and the last to end unsets a variable
_lock = threading.RLock()
_redirecting = threading.RLock()  # two threads at once would each put back the other's stand-in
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


def in_background(function: Callable[[], R]) -> Future[R]:
    """Calls `function` on a thread that the process can leave behind. A pool's threads are waited for at exit."""
    outcome: Future[R] = Future()

    def call() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return outcome


def read_ahead(read: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yields `read` of each item, and meanwhile reads the next on a thread."""
    with ThreadPoolExecutor(1) as pool:
        waiting: list[Future[R]] = []
        for item in items:
            waiting.append(pool.submit(read, item))
            if len(waiting) > 1:
                yield waiting.pop(0).result()
        if waiting:
            yield waiting.pop().result()


def wants_quiet() -> bool:
    return os.environ.get("TF_CPP_MIN_LOG_LEVEL", "3") == "3"


@contextlib.contextmanager
def held_stderr() -> Iterator[None]:
    """Hold back what native code prints before its log level applies. A failure lets it through."""
    if not wants_quiet():
        yield
        return
    sys.stderr.flush()
    with _redirecting, tempfile.TemporaryFile() as held:
        original = os.dup(2)
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception:
            held.seek(0)
            os.write(original, held.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
