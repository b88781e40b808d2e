"""SIGTERM, SIGHUP and Ctrl-C, handed to a program that has something to finish."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_may_repeat = {signal.SIGHUP}  # a terminal that closes sends it twice: through the system, and through the shell


def take_repeats_as_one() -> None:
    """Is for a child, which may get one signal from a scheduler and again from its parent. That acts on a second."""
    _may_repeat.update(SIGNALS)


@contextlib.contextmanager
def first_signal_to(receiver: Callable[[int], None]) -> Iterator[None]:
    """Hands the first signal's number to `receiver`. A second signal acts at once, as it would have without this."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in SIGNALS if is_main}
    earlier = {number: handler for number, handler in handlers.items() if handler not in (None, signal.SIG_IGN)}

    def restore() -> None:
        for number, handler in earlier.items():
            signal.signal(number, handler)

    def hand_over(number: int, _: Any) -> None:
        receiver(number)
        if number not in _may_repeat:
            restore()

    for number in earlier:
        signal.signal(number, hand_over)
    try:
        yield
    finally:
        restore()


def call_handler(number: int) -> None:
    """Passes a signal that was held back to the program's own handler, if it has one."""
    handler = signal.getsignal(number) if number else None
    if callable(handler) and handler is not signal.default_int_handler:
        handler(number, None)
