"""The processes of a job, and how they stay in step.

Every process runs the same code. Only the first changes the run folder, and the others take its word for what is there,
so that all decide alike. Nothing here carries more than small values, as JSON.
"""

import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ParamSpec, Protocol, TypeVar

from mtf_bert.messages import UserError

P = ParamSpec("P")
T = TypeVar("T")


class Store(Protocol):
    """JSON values by key, which all processes see."""

    def set(self, key: str, value: Any) -> None: ...

    def get(self, key: str) -> Any:
        """Waits until the key is set."""

    def delete(self, key: str) -> None: ...


@dataclass
class World:
    index: int = 0
    machines: Sequence[Mapping[str, Any]] = ()
    """The machine of each process. Empty where there is only one."""
    store: Store | None = None
    host: str = "127.0.0.1"
    """The address at which the others reach this process."""
    patience: float = 0.0
    """Seconds that a step may take, at the least, before it counts as hung."""
    expected: tuple[float, float] | None = None
    """When the wait for the running step began, by the monotonic clock, and how long it may last."""
    is_stopping: bool = False
    """Whether all have agreed to stop, so that each ends by itself."""
    _turns: dict[str, Iterator[int]] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return len(self.machines) or 1

    def name(self, index: int) -> str:
        return f"process {index} ({self.machines[index]['host']})"

    def count_on_host(self, index: int) -> int:
        """Counts the processes on that one's machine."""
        return sum(each["host"] == self.machines[index]["host"] for each in self.machines) or 1

    @contextlib.contextmanager
    def expecting(self, seconds: float) -> Iterator[None]:
        self.expected = time.monotonic(), seconds
        try:
            yield
        finally:
            self.expected = None

    def decide(self, subject: str, value: Any, decision: Callable[[list[Any]], T], channel: str = "job") -> T:
        """Gives every process's `value` to the `decision`, which the first process makes, and returns it on all.

        All processes must make the same calls in the same order, from one thread for each `channel`.
        """
        if self.store is None:
            return decision([value])
        turn = next(self._turns.setdefault(channel, itertools.count()))
        if self.index:
            self.store.set(f"{channel}/{turn}/{self.index}", [subject, value])
        else:
            values = [value, *(self._value_of(index, subject, f"{channel}/{turn}") for index in range(1, self.size))]
            self.store.delete(f"{channel}/{turn - 1}")  # all have read it by now
            try:
                with alone():
                    outcome = {"result": decision(values)}
            except UserError as error:  # the caller may catch it, and must then do so on every process
                self.store.set(f"{channel}/{turn}/outcome", {"error": str(error)})
                raise
            self.store.set(f"{channel}/{turn}/outcome", outcome)
        shared = self.store.get(f"{channel}/{turn}/outcome")
        if "error" in shared:
            raise UserError(shared["error"])
        return shared["result"]

    def _value_of(self, index: int, subject: str, turn: str) -> Any:
        assert self.store
        theirs, value = self.store.get(f"{turn}/{index}")
        if theirs != subject:
            raise UserError(
                f"the processes have gone different ways: process 0 is at {subject}, and {self.name(index)} at "
                f"{theirs}. Give all the same code and files, and let no task of your own depend on the process."
            )
        return value


_ONE_PROCESS = World()
_joined = _ONE_PROCESS
_thread = threading.local()


def join(joined: World) -> None:
    """Makes this process one of several, for the rest of its life. Only the calling thread runs the job in step."""
    global _joined
    _joined, _thread.is_in_step = joined, True


def current() -> World:
    """Returns the job's processes; or just this one, for work that the others take no part in."""
    return _joined if getattr(_thread, "is_in_step", False) else _ONE_PROCESS


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Marks work that the other processes don't do."""
    was_in_step, _thread.is_in_step = getattr(_thread, "is_in_step", False), False
    try:
        yield
    finally:
        _thread.is_in_step = was_in_step


def all_gather(subject: str, value: T) -> list[T]:
    return current().decide(subject, value, list)


def on_first(function: Callable[P, T]) -> Callable[P, T]:
    """Has the first process run a function once all have come to it. All get its result, which must be JSON."""

    @functools.wraps(function)
    def shared(*arguments: P.args, **keywords: P.kwargs) -> T:
        return current().decide(function.__qualname__, None, lambda _: function(*arguments, **keywords))

    return shared


def require_same(what: str, digest: Any, fix: str) -> None:
    """Raises an error on every process unless all have the same `digest`."""
    processes = current()

    def compare(digests: list[Any]) -> None:
        if other := next((index for index, each in enumerate(digests) if each != digests[0]), 0):
            raise UserError(f"{processes.name(other)} and process 0 differ in {what}. {fix}")

    processes.decide(what, digest, compare)
