"""Takes inputs in bounded pieces, and writes results as they come."""

import contextlib
import itertools
import os
import queue
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, Generic, TypeVar

from tqdm import tqdm

from mtf_bert.messages import UserError
from mtf_bert.storage import files
from mtf_bert.storage.decoding import STANDARD_INPUT

T = TypeVar("T")
R = TypeVar("R")
MOST_INPUTS, MOST_CHARACTERS = 4096, 2 << 20
_END, _NOT_YET = object(), object()


def is_pipe(path: str) -> bool:
    return path == STANDARD_INPUT or files.is_stream(path)


def _as_they_arrive(inputs: Iterable[T], characters: Callable[[T], int]) -> Iterator[Any]:
    """Yields the inputs, and `_NOT_YET` before waiting for one. It reads at most a piece ahead."""
    arrived: queue.Queue[Any] = queue.Queue(MOST_INPUTS)

    def read() -> None:
        try:
            size = 0
            for each in inputs:
                arrived.put(each)
                if (size := size + characters(each)) >= MOST_CHARACTERS:
                    arrived.join()
                    size = 0
            arrived.put(_END)
        except BaseException as error:
            arrived.put(error)

    threading.Thread(target=read, daemon=True).start()
    while True:
        try:
            each = arrived.get(timeout=0.002)  # long enough for a busy reader to get its turn
        except queue.Empty:
            yield _NOT_YET
            each = arrived.get()
        arrived.task_done()
        if isinstance(each, BaseException):
            raise each
        if each is _END:
            return
        yield each


def pieces(inputs: Iterable[T], characters: Callable[[T], int], as_they_arrive: bool) -> Iterator[list[T]]:
    """Yields lists of bounded size. For a pipe, a list also ends with the last input that has arrived."""
    piece: list[T] = []
    size = 0
    for each in _as_they_arrive(inputs, characters) if as_they_arrive else inputs:
        if each is not _NOT_YET:
            piece.append(each)
            size += characters(each)
        if piece and (each is _NOT_YET or len(piece) >= MOST_INPUTS or size >= MOST_CHARACTERS):
            yield piece
            piece, size = [], 0
    if piece:
        yield piece


def _bar(doing: str, total: int | None, is_hidden: bool = False, inputs: Any = None) -> Any:
    return tqdm(inputs, desc=doing, total=total, unit=" texts", leave=False, delay=2, disable=is_hidden or None)


def with_progress(all_pieces: Iterable[list[T]], doing: str, total: int | None = None) -> Iterator[list[T]]:
    with _bar(doing, total) as bar:
        for piece in all_pieces:
            yield piece
            bar.update(len(piece))


class Stream(Generic[T]):
    """Holds a command's input, checked before the model loads: all of a file, or the start of a pipe."""

    def __init__(self, read: Callable[[], Iterable[T]], is_pipe: bool) -> None:
        self._total: int | None = None
        if not is_pipe:
            self._total = sum(1 for _ in _bar("checking", None, inputs=read()))
        rest = pieces(read(), lambda each: len(str(each)), is_pipe)
        self._pieces = itertools.chain(list(itertools.islice(rest, 1)) if is_pipe else [], rest)

    def results(
        self, start: Callable[[list[T]], Callable[[], R]], doing: str, output: str | None
    ) -> Iterator[tuple[list[T], R]]:
        """Yields each piece and its result. `start` tokenizes a piece, and returns the function that computes it."""
        with _bar(doing, self._total, not output and sys.stdout.isatty()) as bar:  # it would garble the results
            # A pipe's next piece may be long in coming, and this one's answers must not wait for it.
            started = ((x, start(x)) for x in self._pieces) if self._total is None else _one_ahead(self._pieces, start)
            with contextlib.closing(started):
                for piece, finish in started:
                    yield piece, finish()
                    bar.update(len(piece))


def _one_ahead(values: Iterable[T], function: Callable[[T], R]) -> Generator[tuple[T, R], None, None]:
    """Yields each value and its `function`, while a thread works on the next."""
    with ThreadPoolExecutor(1) as pool:
        submitted = ((value, pool.submit(function, value)) for value in values)
        current = next(submitted, None)
        while current:
            (value, running), current = current, next(submitted, None)
            yield value, running.result()


def require_new(output: str | None) -> None:
    if output and files.exists(output):
        raise UserError(f"--output {output} already exists. Remove it, or choose another.")


@contextlib.contextmanager
def new_file(path: str) -> Iterator[BinaryIO]:
    files.make_folder(os.path.dirname(path))
    with files.writing(path) as file:
        yield file


@contextlib.contextmanager
def text_output(path: str | None) -> Iterator[Callable[[str], object]]:
    """Gives what writes to standard output at once, or to a file that appears only when whole."""
    if path:
        with new_file(path) as file:
            yield lambda text: file.write(text.encode(errors="replace"))
    else:
        yield lambda text: (sys.stdout.write(text), sys.stdout.flush())
