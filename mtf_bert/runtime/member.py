"""Carries out the leader's commands in one process, on threads that can be left behind in a collective."""

import queue
import re
import threading
import traceback
from collections.abc import Callable
from typing import Any

from mtf_bert.messages import OUT_OF_MEMORY_FIX, DeviceLost, UserError
from mtf_bert.process import QUIET_LOG, default_variables
from mtf_bert.runtime.link import Message

_CLOSING_SECONDS = 5.0
_BROKEN_COLLECTIVE = re.compile(r"Gloo|gloo/|NCCL|GetKeyValue|InsertKeyValue")
_left_behind: list[threading.Thread] = []


def has_stuck_threads() -> bool:
    """Says whether XLA is still at work for a run that has ended. Python can't then exit in its usual way."""
    return any(thread.is_alive() for thread in _left_behind)


def _failure(error: Exception) -> Message:
    cause = next(iter(str(error).splitlines()), "")
    if isinstance(error, UserError):
        return {"error": str(error), "code": error.exit_code}
    if isinstance(error, MemoryError) or re.search("RESOURCE_EXHAUSTED|Out of memory", cause):
        return {"error": f"out of memory ({cause.rstrip('.')}). {OUT_OF_MEMORY_FIX}", "code": 1}
    if _BROKEN_COLLECTIVE.search(str(error)):
        return {"error": f"an exchange between the processes failed ({cause[-200:]})", "code": DeviceLost.exit_code}
    return {"error": "".join(traceback.format_exception(error)), "code": None}


class Member:
    """It replies to each command with its number. The next command may start while a program still runs."""

    def __init__(self, index: int, host: str, reply: Callable[[Message], None]) -> None:
        with default_variables(QUIET_LOG):
            from mtf_bert.runtime.devices import Devices

        self._devices, self._reply = Devices(index, host), reply
        self._commands: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._started: queue.SimpleQueue[tuple[int, Any] | None] = queue.SimpleQueue()
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._start_each, self._finish_each)]
        for thread in self._threads:
            thread.start()

    def send(self, command: Message) -> None:
        self._commands.put(command)

    def _start_each(self) -> None:
        while command := self._commands.get():
            try:
                self._started.put((command["number"], getattr(self._devices, command["call"])(**command["arguments"])))
            except Exception as error:
                self._reply({"number": command["number"], **_failure(error)})
            del command  # it may hold a large tensor
        self._started.put(None)

    def _finish_each(self) -> None:
        while started := self._started.get():
            number, result = started
            try:
                self._reply({"number": number, "result": result() if callable(result) else result})
            except Exception as error:
                self._reply({"number": number, **_failure(error)})
            del started, result
        self._devices.close()

    def leave_store(self) -> None:
        self._devices.store.close()

    def close(self, patience: float = _CLOSING_SECONDS) -> None:
        self._commands.put(None)
        self._threads[1].join(patience)
        self.leave_store()
        _left_behind.extend(self._threads if self._threads[1].is_alive() else ())
