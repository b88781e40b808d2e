"""The leader's view of all processes, itself among them: it sends commands, and waits for replies or for a loss."""

import _thread
import contextlib
import functools
import itertools
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mtf_bert.messages import DeviceLost, UserError, error_with_code, stop_by
from mtf_bert.runtime import tuning
from mtf_bert.runtime.link import Link, Message
from mtf_bert.runtime.member import Member

_BUSY_SECONDS = 3600.0
_NAMING_SECONDS = 2.0  # a collective may fail a moment before the link tells which process went
_PARTING_SECONDS = 10.0


class Follower(NamedTuple):
    link: Link
    machine: Mapping[str, Any]
    child: subprocess.Popen[bytes] | None = None


class Sent(NamedTuple):
    """A command, and the processes that will reply to it."""

    number: int
    to: Sequence[int]


class _Interruption(BaseException):
    """Carries a failure out of whatever the main thread is doing, past handlers that would take it for their own."""


class Group:
    """Processes are added in any order, and counted from the leader's 0."""

    def __init__(self, count: int = 1) -> None:
        self.count = count
        self.stop_signal: int | None = None
        """The signal that a follower got, if one did."""
        self.processors: Any = None
        """Its devices, once they are open."""
        self._followers: dict[int, Follower] = {}
        self._own: Member | None = None
        self._numbers, self._replies = itertools.count(), dict[tuple[int, int], Message]()
        self._changed = threading.Condition()
        self._failure: Exception | None = None
        self._gone: list[int] = []
        self._holds_stop = self._interrupts = False

    def add(self, index: int, follower: Follower) -> None:
        self._followers[index] = follower
        follower.link.start(functools.partial(self._heard, index), functools.partial(self._lost, index))

    def name(self, index: int) -> str:
        return f"process {index} ({self.machines()[index]['host']})"

    def machines(self) -> dict[int, Mapping[str, Any]]:
        """Describes the machine of each process that has joined."""
        return {0: tuning.describe_machine(), **{n: each.machine for n, each in sorted(self._followers.items())}}

    def _heard(self, index: int, message: Message) -> None:
        with self._changed:
            if "result" in message or self.count == 1:  # an error in a lone process leaves no other waiting
                self._replies[message["number"], index] = message
            elif "signal" in message:
                self.stop_signal = message["signal"]
                self._interrupt()
            elif self._failure is None:
                text = f"{self.name(index)}: {message['error']}" if index else message["error"]
                self._failure = error_with_code(text, message["code"])
            self._changed.notify_all()

    def _lost(self, index: int, why: str) -> None:
        with self._changed:
            if not self._gone and (self._failure is None or isinstance(self._failure, DeviceLost)):
                self._failure = DeviceLost(f"{self.name(index)} is lost: {why}")
                self._interrupt()
            self._gone.append(index)
            self._changed.notify_all()

    def _interrupt(self) -> None:
        if self._interrupts:
            _thread.interrupt_main(signal.SIGURG)

    def check(self) -> None:
        """Raises the failure of any process, or the stop that a follower asks for, unless that is being held."""
        if self._failure or (self.stop_signal and not self._holds_stop):
            self._interrupts = False
            with self._changed:
                if isinstance(self._failure, DeviceLost):
                    self._changed.wait_for(lambda: self._gone, _NAMING_SECONDS)
            raise self._failure or stop_by(self.stop_signal or 0)

    @contextlib.contextmanager
    def interrupting(self) -> Iterator[None]:
        """Lets `check` break into the main thread's own work, such as building records, as Ctrl-C would."""
        if self.count == 1 or threading.current_thread() is not threading.main_thread():
            yield
            return

        def interrupt(*_: Any) -> None:
            try:
                if self._interrupts:
                    self.check()
            except Exception as failure:
                raise _Interruption(failure) from None

        def try_again(ignored: Any) -> None:
            """Python drops an exception that is raised inside a finalizer or a callback of the garbage collector."""
            if not isinstance(ignored.exc_value, _Interruption):
                return earlier_hook(ignored)
            self._interrupts = True
            threading.Timer(0.05, self._interrupt).start()

        earlier, earlier_hook = signal.signal(signal.SIGURG, interrupt), sys.unraisablehook
        sys.unraisablehook = try_again
        self._interrupts = True
        try:
            yield
        except _Interruption as interruption:
            raise interruption.args[0] from None
        finally:
            self._interrupts = False
            sys.unraisablehook = earlier_hook
            signal.signal(signal.SIGURG, earlier)

    @contextlib.contextmanager
    def holding_stop(self) -> Iterator[None]:
        """Inside this, the caller looks at `stop_signal` itself, so that it can save first."""
        self._holds_stop = True
        try:
            yield
        except BaseException:
            self._interrupts = False
            raise
        finally:
            self._holds_stop = False

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Warns the followers of a native call that holds Python's lock, and so stops our heartbeats."""
        for follower in self._followers.values():
            follower.link.ask_patience(_BUSY_SECONDS)
        try:
            yield
        finally:
            for follower in self._followers.values():
                follower.link.ask_patience(None)

    def send(self, call: str, arguments: Callable[[int], Mapping[str, Any]], to: Sequence[int] | None = None) -> Sent:
        """Has all processes, or some, call a method of their `Devices`, each with `arguments(its index)`."""
        if self._own is None:
            host = next((each.link.own_host for each in self._followers.values()), "127.0.0.1")
            self._own = Member(0, host, functools.partial(self._heard, 0))
        sent = Sent(next(self._numbers), range(self.count) if to is None else to)
        for index in reversed(sent.to):
            receiver = self._followers[index].link if index else self._own
            receiver.send({"number": sent.number, "call": call, "arguments": arguments(index)})
        return sent

    def wait(self, sent: Sent) -> None:
        with self._changed:
            self.check()
            while not all((sent.number, index) in self._replies for index in sent.to):
                self._changed.wait(0.5)  # Python runs signal handlers only in between
                self.check()

    def receive(self, sent: Sent) -> list[Any]:
        """Returns each process's result, once all have replied."""
        self.wait(sent)
        replies = [self._replies.pop((sent.number, index)) for index in sent.to]
        if "error" in replies[0]:
            raise error_with_code(replies[0]["error"], replies[0]["code"])
        return [each["result"] for each in replies]

    def call(self, call: str, to: Sequence[int] | None = None, **arguments: Any) -> list[Any]:
        return self.receive(self.send(call, lambda _: arguments, to))

    def close(self, outcome: BaseException | Mapping[str, Any] | None = None) -> None:
        """Ends all processes together. The followers get the `outcome`: the leader's error, or its result."""
        self._interrupts = False
        ending = _ending(outcome)
        for follower in self._followers.values():
            threading.Thread(target=follower.link.send, args=(ending,), daemon=True).start()
        deadline = time.monotonic() + _PARTING_SECONDS
        with self._changed:
            self._changed.wait_for(lambda: len(self._gone) >= len(self._followers), _PARTING_SECONDS)
        for follower in self._followers.values():
            follower.link.close()
            if follower.child:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    follower.child.wait(max(deadline - time.monotonic(), 0))
                follower.child.kill()
                follower.child.wait()
        if self._own:
            self._own.close()


def _ending(outcome: BaseException | Mapping[str, Any] | None) -> Message:
    if isinstance(outcome, KeyboardInterrupt):
        return {"end": {"signal": signal.SIGINT}}
    if isinstance(outcome, SystemExit) and isinstance(outcome.code, int) and outcome.code > 128:
        return {"end": {"signal": outcome.code - 128}}
    if isinstance(outcome, UserError):
        return {"end": {"error": str(outcome), "code": outcome.exit_code}}
    if isinstance(outcome, BaseException):
        return {"end": {"error": f"process 0 failed ({type(outcome).__name__}: {outcome}).", "code": 1}}
    return {"end": {"result": outcome}}
