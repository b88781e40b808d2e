"""Hidden local names for unfinished work.

Each writer locks a name of its own. The names are numbered, so the next writer takes over what a killed one left.
"""

import contextlib
import itertools
import os
import shutil
import uuid
from collections.abc import Iterator
from typing import BinaryIO

from mtf_bert.storage.lock import Lock, holding

_LONGEST_NAME_BYTES = 200  # with what is added to it, within the usual limit of 255


def _partial_name(path: str, mark: int | str, is_folder: bool) -> str:
    folder, name = os.path.split(path)
    name = os.fsencode(name)[:_LONGEST_NAME_BYTES].decode(errors="ignore")
    return os.path.join(folder, f".{name}.{'folder-' if is_folder else ''}{mark}.partial")


def _delete(path: str) -> None:
    if os.path.isdir(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(FileNotFoundError):
            os.remove(path)


def _delete_if_abandoned(path: str) -> None:
    with contextlib.suppress(OSError), holding(path) as lock:
        if lock is Lock.TAKEN:
            _delete(path)


def remove_abandoned(folder: str) -> None:
    """Removes what killed writers left in a folder of ours, and nothing that is being written."""
    if not os.path.isdir(folder):
        return
    for name in os.listdir(folder):
        if name.startswith(".") and name.endswith(".partial"):
            _delete_if_abandoned(os.path.join(folder, name))


def _take_name(path: str, is_folder: bool, held: contextlib.ExitStack) -> str:
    for number in itertools.count():
        name = _partial_name(path, number, is_folder)
        if is_folder:
            with contextlib.suppress(FileExistsError):
                os.mkdir(name)
        try:
            lock = held.enter_context(holding(name, create=not is_folder))
        except OSError as error:
            was_just_removed = is_folder and isinstance(error, FileNotFoundError)
            if was_just_removed or (isinstance(error, PermissionError) and os.path.lexists(name)):
                continue
            raise
        if lock is Lock.UNSUPPORTED:
            _delete(name)
            return _partial_name(path, uuid.uuid4().hex, is_folder)
        if lock is Lock.TAKEN:
            break
    later = (_partial_name(path, n, is_folder) for n in itertools.count(number + 1))
    for other in itertools.takewhile(os.path.exists, later):
        _delete_if_abandoned(other)
    return name


@contextlib.contextmanager
def partial_file(path: str) -> Iterator[BinaryIO]:
    """Yields a file to write, which replaces `path` if all goes well."""
    with contextlib.ExitStack() as held:
        name = _take_name(path, False, held)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(_delete, name)
            with open(name, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(name, path)
            on_failure.pop_all()  # the name may already be another writer's


def start_writing_back(file: BinaryIO) -> None:
    """Sends what a large file has so far to the disk, so that its end waits for little, and frees the cached pages."""
    with contextlib.suppress(AttributeError, OSError):  # only a local file on Linux takes the advice
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def partial_folder(path: str) -> Iterator[str]:
    """Yields an empty folder beside `path`, and removes it afterwards."""
    with contextlib.ExitStack() as held:
        name = _take_name(path, True, held)
        held.callback(_delete, name)
        _delete(inner := os.path.join(name, "content"))
        os.makedirs(inner)
        yield inner
