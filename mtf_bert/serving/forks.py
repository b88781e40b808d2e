"""A forked process inherits its parent's engines without their threads."""

import ctypes
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from mtf_bert.graph.task import Outputs
from mtf_bert.process import claim_mesh_threads
from mtf_bert.serving.encoder import Engine
from mtf_bert.tokenization.tokenizer import Row


class Forkable(Protocol):
    def after_fork(self) -> None:
        """Runs in the child."""


_watched: "weakref.WeakSet[Forkable]" = weakref.WeakSet()


def watch(engine: Forkable) -> None:
    _watched.add(engine)


def _after_fork() -> None:
    for engine in list(_watched):
        engine.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def never_free(value: object) -> None:
    """Keeps a destructor from waiting for threads that this process lacks, even as the interpreter exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


class OneProcessEngine:
    """An engine that refuses to run in a fork, where it would hang."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._is_forked = engine, False
        watch(self)

    def after_fork(self) -> None:
        self._is_forked = True
        never_free(self._engine)

    def outputs(self, task: Any, rows: Sequence[Row], max_length: int) -> Iterator[tuple[int, Outputs]]:
        claim_mesh_threads()
        return self._engine.outputs(task, rows, max_length)

    def close(self) -> None:
        if not self._is_forked:
            self._engine.close()
