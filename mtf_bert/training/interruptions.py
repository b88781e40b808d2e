"""SIGTERM, SIGHUP and Ctrl-C, held back until the step is done and saved."""

import contextlib
import signal
from collections.abc import Callable, Iterator

from mtf_bert.messages import say, stop_by
from mtf_bert.signals import first_signal_to
from mtf_bert.storage.run_folder import RunFolder


@contextlib.contextmanager
def held_signals(folder: RunFolder, elsewhere: Callable[[], int | None] = lambda: None) -> Iterator[Callable[[], bool]]:
    """Defers signals, and yields a function that says whether one has come, here or `elsewhere` in the run."""
    caught: list[int] = []
    with first_signal_to(caught.append):
        yield lambda: bool(caught or elsewhere())
    if number := caught[0] if caught else elsewhere():
        say(f"Stopped at step {folder.saved_step():,}, which is saved.")
        handler = signal.getsignal(number)
        if caught and callable(handler) and handler is not signal.default_int_handler:
            handler(number, None)
        raise stop_by(number)
