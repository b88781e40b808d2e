"""One of a job's several processes. Its parent starts it with `python -m`, and shows what it prints."""

import contextlib
import ctypes
import gc
import io
import os
import pickle
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import cloudpickle

from mtf_bert import messages, process, signals, world
from mtf_bert.cluster import ending, rendezvous
from mtf_bert.cluster.launch import Launch
from mtf_bert.layout.launchers import Rank
from mtf_bert.messages import DeviceLost, UserError, stop_by
from mtf_bert.run_setup.request import RunResult
from mtf_bert.xla import tuning

if TYPE_CHECKING:
    from mtf_bert.cluster.distributed import SignedStore

_PR_SET_PDEATHSIG = 1
_UNWINDING_SECONDS = 3.0
_SHORTEST_HANG_SECONDS = 10.0


class Assignment(NamedTuple):
    rank: Rank
    terms: rendezvous.Terms
    patience: float
    """Seconds that the processes wait for one another."""
    platform: str
    argv: Sequence[str]
    terminals: Mapping[str, bool]
    """Whether each of the parent's streams is a terminal."""
    has_tensorflow: bool
    """Whether the parent has loaded it, so that the job may refer to it."""
    is_command: bool
    shows_progress: bool
    has_callbacks: bool


class _Parent:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._connection, self._sending = Connection(descriptor), threading.RLock()
        self.receive = self._connection.recv_bytes
        self._answers = queue.SimpleQueue[bytes]()

    def tell(self, kind: str, content: Any) -> None:
        message = cloudpickle.dumps((kind, content))
        with self._sending, contextlib.suppress(OSError):
            self._connection.send_bytes(message)

    def call_back(self, line: dict[str, Any]) -> bool:
        """The callbacks run in the user's own process, where what they change can be seen."""
        self.tell("line", line)
        return pickle.loads(self._answers.get())

    def die_together(self) -> None:
        with contextlib.suppress(AttributeError):  # Linux does it at once, even while a native call holds Python's lock
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

        def watch() -> None:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    self._answers.put(self.receive())
            os._exit(1)

        threading.Thread(target=watch, daemon=True).start()


class _Stream(io.TextIOBase):
    """The parent's standard output or error. Native code still writes to this process's own, which the parent hides."""

    encoding = "utf-8"

    def __init__(self, parent: _Parent, name: str, is_terminal: bool) -> None:
        self._parent, self._name, self._is_terminal = parent, name, is_terminal

    def write(self, text: str) -> int:
        if text:
            self._parent.tell(self._name, text)
        return len(text)

    def isatty(self) -> bool:
        return self._is_terminal


class _Ended(BaseException):
    """Unwinds the job after another process's failure, past handlers that would take it for their own."""


def _portable(error: BaseException) -> BaseException:
    """Returns an error that the parent can raise."""
    if not isinstance(error, Exception) or type(error) in (UserError, DeviceLost):
        return error
    lines = "".join(traceback.format_exception(error))
    try:
        pickle.loads(cloudpickle.dumps(error))
    except Exception:
        return UserError(str(error)) if isinstance(error, UserError) else RuntimeError(lines)
    if not isinstance(error, UserError | OSError):
        error.add_note(f"In the job's own process:\n{lines}")
    return error


class _Process:
    def __init__(self, parent: _Parent, assignment: Assignment) -> None:
        self._parent, self._assignment = parent, assignment
        self._store: SignedStore | None = None
        self._ending, self._is_failure_known = threading.Lock(), threading.Event()
        self._is_running, self._is_signalled = True, False

    def _on_signal(self, number: int, _: Any) -> None:
        if self._is_running and not self._is_signalled:
            self._is_signalled = True
            raise stop_by(number)

    def _on_failure_elsewhere(self, *_: Any) -> None:
        if self._is_running:
            raise _Ended

    def _unpickled(self, job: bytes) -> Launch:
        if self._assignment.has_tensorflow:
            import mtf_bert.compat  # noqa: F401 - without it, Mesh-TensorFlow does not import

        try:
            extensions, launch = pickle.loads(job)
        except (ImportError, AttributeError) as error:
            raise UserError(
                f"the job's processes can't import what it refers to ({error}). "
                "Define your task in the main program, or in a module on `sys.path`."
            ) from None
        extensions.register()
        return launch

    def _join(self, launch: Launch) -> Launch:
        from mtf_bert.cluster import distributed

        rank, terms, patience = self._assignment[:3]
        is_named = "output_dir" in launch.chosen
        if rank.index:
            meeting = rendezvous.join(rank, launch.folder if is_named else None, terms, patience)
        else:
            meeting = rendezvous.host(rank, launch.folder, is_named, terms, patience)
        self._parent.tell("service", meeting.service)
        store = distributed.initialize(meeting, rank.index, self._assignment.platform)
        host = rendezvous.own_host_towards(meeting.service)
        self._world = world.World(rank.index, meeting.machines, store, host, max(patience, _SHORTEST_HANG_SECONDS))
        self._store = store
        self._parent.tell("names", [*map(self._world.name, range(rank.size))])
        for watch in (self._watch_for_failures, self._watch_for_hangs):
            threading.Thread(target=watch, daemon=True).start()
        world.join(self._world)
        world.all_gather("the secret", None)  # which is signed, so no stranger has taken a process's place in JAX
        return replace(launch, folder=meeting.folder)

    def _watch_for_failures(self) -> None:
        assert self._store
        try:
            is_signal = "signal" in self._store.get(ending.KEY)
        except UserError as error:
            self._fail(error)
        self._is_failure_known.set()
        if not self._ending.locked():
            ending.answer(self._store, self._world)
            time.sleep(_UNWINDING_SECONDS if is_signal else 0)  # it may be about to learn of an agreed stop
            if is_signal and self._world.is_stopping:
                return
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
            time.sleep(_UNWINDING_SECONDS)  # which it can't do from inside a collective
            self._fail(_Ended())

    def _watch_for_hangs(self) -> None:
        waited, earlier = 0.0, None  # counted, not read from a clock: this process may itself have been held up
        while True:
            time.sleep(0.5)
            expected = self._world.expected
            waited, earlier = waited + 0.5 if expected == earlier else 0, expected
            if expected and waited > expected[1]:
                self._fail(DeviceLost(f"a step has hung for {waited:.0f} s."))

    def _fail(self, error: BaseException) -> NoReturn:
        self._ending.acquire()  # the first thread here ends the process
        if (store := self._store) is None:
            self._exit(_portable(error))
        is_own = not isinstance(error, _Ended | DeviceLost)
        if is_own and self._world.index and isinstance(error, Exception):
            self._is_failure_known.wait(2)  # most mistakes are found by all, and process 0 should name them
        failure = ending.described(error, self._world.name(self._world.index))
        with contextlib.suppress(UserError):
            failure = ending.post(store, failure)
        ending.answer(store, self._world)
        self._parent.tell("outcome", _portable(error) if is_own else ending.as_error(failure, store, self._world))
        ending.stay_for_the_others(failure, store, self._world)
        os._exit(1)

    def _exit(self, outcome: RunResult | BaseException) -> NoReturn:
        self._parent.tell("outcome", outcome)
        if isinstance(outcome, RunResult):
            from mtf_bert.cluster import distributed

            distributed.shutdown()
        os._exit(0)

    def run(self, job: bytes) -> NoReturn:
        try:
            try:
                signal.signal(signal.SIGUSR1, self._on_failure_elsewhere)
                for number in signals.SIGNALS:
                    if signal.getsignal(number) != signal.SIG_IGN:
                        signal.signal(number, self._on_signal)
                callbacks = self._parent.call_back if self._assignment.has_callbacks else None
                result = self._join(self._unpickled(job)).run(callbacks)
                self._is_signalled = True  # the work is done
                world.all_gather("the end", None)
            finally:
                self._is_running = False
        except BaseException as error:
            self._fail(error)
        self._ending.acquire()
        self._exit(replace(result, predictions=()) if self._world.index else result)


def main(descriptor: int) -> NoReturn:
    parent = _Parent(descriptor)
    assignment, job = pickle.loads(parent.receive()), parent.receive()
    if assignment.platform == "cpu":
        tuning.keep_freed_memory()
    parent.die_together()
    sys.argv[:] = assignment.argv
    signals.take_repeats_as_one()
    gc.set_threshold(process.ALLOCATIONS_A_COLLECTION)
    if assignment.rank.index == 0:  # the others would say the same
        sys.stdout, sys.stderr = (_Stream(parent, name, assignment.terminals[name]) for name in ("stdout", "stderr"))
        messages.send_to(lambda *message: parent.tell("log", message), assignment.shows_progress)
    with process.default_variables(process.QUIET_LOG), messages.as_command(assignment.is_command):
        _Process(parent, assignment).run(job)


if __name__ == "__main__":
    main(int(sys.argv[1]))
