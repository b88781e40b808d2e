"""The thin parent of a job's processes on this machine.

JAX aborts a process whose peer has gone. So the job runs in children, and their parent turns that into an error.
"""

import collections
import contextlib
import os
import pickle
import queue
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle

from mtf_bert import messages
from mtf_bert.cluster.child import Assignment
from mtf_bert.cluster.launch import Extensions, Launch
from mtf_bert.cluster.rendezvous import Terms, free_port
from mtf_bert.layout.addresses import join_address
from mtf_bert.layout.launchers import LOOPBACK, Rank
from mtf_bert.messages import OUT_OF_MEMORY_FIX, RESUME_FIX, DeviceLost, UserError, error_with_code, quote, stop_by
from mtf_bert.run_setup.request import RunResult
from mtf_bert.signals import SIGNALS, call_handler, first_signal_to
from mtf_bert.storage.logs import Follower

_KEPT_LINES, _SHOWN_LINES = 200, 8
_ABORTED_BY_JAX = "JAX distributed service detected fatal errors"
_PARTING_SECONDS = 10.0

_Event = tuple["_Child", str, Any]


def _kills_for_memory() -> str:
    """Returns Linux's count of the processes that it has killed for want of memory."""
    with contextlib.suppress(OSError):
        return "".join(re.findall(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.M))
    return ""


class _Child:
    def __init__(self, index: int, events: queue.SimpleQueue[_Event], is_verbose: bool) -> None:
        self.index, self._events, self._is_verbose = index, events, is_verbose
        self.outcome: RunResult | BaseException | None = None
        self.service: str | None = None
        self.names: list[str] = []
        """Of all the job's processes, once it has joined them."""
        self._native_lines: collections.deque[str] = collections.deque(maxlen=_KEPT_LINES)
        self._kills_before = _kills_for_memory()
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        environment |= dict(zip(("COLUMNS", "LINES"), map(str, shutil.get_terminal_size()), strict=True))
        environment.setdefault("PYTHONHASHSEED", "0")  # so that all go through a set in one order
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "mtf_bert.cluster.child", str(theirs.fileno())]
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
            streams |= {"stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
            self.process = subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()], **streams)
        self._connection = Connection(ours.detach())

    def start(self, *first: bytes) -> None:
        threading.Thread(target=self._converse, args=first, daemon=True).start()

    def _keep_native_output(self) -> None:
        assert self.process.stdout
        with self.process.stdout as lines:
            for line in lines:
                self._native_lines.append(line)
                if self._is_verbose:
                    self._events.put((self, "stderr", line))

    def _converse(self, *first: bytes) -> None:
        keeper = threading.Thread(target=self._keep_native_output, daemon=True)
        keeper.start()
        with self._connection, contextlib.suppress(EOFError, OSError):
            for message in first:
                self._connection.send_bytes(message)
            while True:
                self._events.put((self, "message", self._connection.recv_bytes()))
        self.process.wait()
        keeper.join(1)  # its own children may still hold the pipe
        self._events.put((self, "exit", None))

    def answer(self, value: bool) -> None:
        with contextlib.suppress(OSError):  # it has ended, and its exit will say why
            self._connection.send_bytes(pickle.dumps(value))

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def cause_of_death(self) -> BaseException:
        """Explains a child that ended without an outcome."""
        number, output = -self.process.returncode, "".join(self._native_lines)
        name = self.names[self.index] if self.names else f"process {self.index}"
        if _ABORTED_BY_JAX in output and self.names:
            silent = re.search(r"stopped sending heartbeats\):\s*(?:\S+task:)?(\d+)", output)
            return DeviceLost(f"{self.names[int(silent[1]) if silent else 0]} is lost. {RESUME_FIX}")
        if number == signal.SIGKILL and _kills_for_memory() != self._kills_before:
            return error_with_code(f"the system killed {name} for want of memory. {OUT_OF_MEMORY_FIX}", 128 + number)
        if number == signal.SIGKILL:
            return DeviceLost(f"{name} is lost: it was killed. {RESUME_FIX}")
        if number in SIGNALS:
            return stop_by(number)
        if self.service and not self.names:
            return UserError(f"not all processes reached JAX's service at {self.service}. Open all ports between them.")
        last = "".join(list(self._native_lines)[-_SHOWN_LINES:]).rstrip()
        how = f"crashed with signal {number}" if number > 0 else f"ended with code {-number}"
        return error_with_code(f"{name} {how}. --verbose_logging shows all its output.\n{last}", max(128 + number, 129))


def _pickled(launch: Launch) -> bytes:
    try:
        return cloudpickle.dumps((Extensions.of_this_process(), launch))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UserError(
            f"the job can't be sent to its processes ({quote(str(error), 200)}).\n"
            "Keep open files, locks and sessions out of the task and the examples."
        ) from None


def _outcome(
    children: list[_Child], events: queue.SimpleQueue[_Event], callbacks: Follower | None
) -> RunResult | BaseException:
    """Shows what the children print until all have ended, or one has died. The first child's outcome counts most."""
    running, seconds = set(children), None
    with contextlib.suppress(queue.Empty):
        while running:
            child, kind, content = events.get(timeout=seconds)
            if kind == "message":
                kind, content = pickle.loads(content)
            if kind in ("stdout", "stderr"):
                print(content, end="", file=getattr(sys, kind), flush=True)
            elif kind == "log":
                messages.emit(*content)
            elif kind == "line":
                child.answer(bool(callbacks and callbacks(content)))
            elif kind != "exit":
                setattr(child, kind, content)
            else:
                running.remove(child)
                if child.outcome is None:
                    return next((each.outcome for each in children if each.outcome), None) or child.cause_of_death()
                if isinstance(child.outcome, BaseException):
                    seconds = _PARTING_SECONDS if child.names else 0
    return next(each.outcome for each in children if each.outcome)


def run_in_children(
    launch: Launch, rank: Rank, terms: Terms, patience: float, callbacks: Follower | None = None
) -> RunResult:
    """Starts the process of a launcher's `rank`, or else all the job's processes."""
    ranks = [rank]
    if rank.coordinator is None:
        address = join_address(LOOPBACK, free_port(LOOPBACK))
        ranks = [replace(rank, index=index, coordinator=address) for index in range(rank.size)]
    events, children = queue.SimpleQueue[_Event](), list[_Child]()
    job, is_verbose = _pickled(launch), bool(launch.chosen.get("verbose_logging"))
    platform, has_tensorflow = launch.chosen["platform"], "mtf_bert.compat" in sys.modules
    terminals = {name: getattr(sys, name).isatty() for name in ("stdout", "stderr")}

    caught: list[int] = []

    def pass_on(number: int) -> None:
        caught.append(number)
        for child in children:
            child.process.send_signal(number)

    try:
        with first_signal_to(pass_on):
            children += [_Child(each.index, events, is_verbose) for each in ranks]
            for child, each in zip(children, ranks, strict=True):
                assignment = Assignment(
                    each,
                    terms,
                    patience,
                    platform,
                    sys.argv,
                    terminals,
                    has_tensorflow,
                    messages.is_command(),
                    messages.shows_progress(),
                    bool(callbacks),
                )
                child.start(pickle.dumps(assignment), job)
            outcome = _outcome(children, events, callbacks)
    finally:
        for child in children:
            child.kill()
    if caught and not isinstance(outcome, Exception):
        call_handler(caught[0])
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome
