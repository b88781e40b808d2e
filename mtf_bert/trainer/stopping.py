"""SIGTERM, SIGHUP and Ctrl-C, held back until the step is done and saved."""

import contextlib
from collections.abc import Iterator

from mtf_bert.messages import Stopped, stop_by
from mtf_bert.signals import call_handler, first_signal_to


class StopSignal:
    def __init__(self) -> None:
        self.number = 0
        """The signal that this process has got, or 0."""
        self._is_held = True

    def _receive(self, number: int) -> None:
        is_first, self.number = not self.number, self.number or number
        if is_first and not self._is_held:
            raise stop_by(number)

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        """A handler of the user's is called when the block ends, by which time the step is saved."""
        try:
            with first_signal_to(self._receive):
                yield
        except (Stopped, SystemExit):  # and no error, which the handler's own exit would hide
            call_handler(self.number)
            raise
        call_handler(self.number)

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """Lets a signal end work that loses no step."""
        self._is_held = False
        try:
            if self.number:
                raise stop_by(self.number)
            yield
        finally:
            self._is_held = True
