"""A command's standard output and error: results must arrive whole, and progress must never cost a run."""

import contextlib
import errno
import io
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO, cast


def send_nowhere(stream: TextIO) -> None:
    """Drops what the stream holds and will be given, so that Python does not fail on it again at exit."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


@contextlib.contextmanager
def checked_output() -> Iterator[None]:
    """Raises if any of the output can't be written. Unbuffered, Python would drop the rest of a short write."""
    stream = sys.stdout
    if isinstance(getattr(stream, "buffer", None), io.RawIOBase):
        stream = open(stream.fileno(), "w", 1, stream.encoding, stream.errors, closefd=False)  # noqa: SIM115
    with contextlib.redirect_stdout(stream):
        try:
            yield
        finally:
            try:
                stream.flush()
            except OSError:
                send_nowhere(stream)
                raise


class _Dispensable:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._unless_gone():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._unless_gone():
            self._stream.flush()

    @contextlib.contextmanager
    def _unless_gone(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            send_nowhere(self._stream)


@contextlib.contextmanager
def outliving_its_reader() -> Iterator[None]:
    """Is for commands whose results are files. They go on if their terminal or their pipe's reader goes."""
    output, errors = (cast(TextIO, _Dispensable(stream)) for stream in (sys.stdout, sys.stderr))
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        yield
        output.flush()
