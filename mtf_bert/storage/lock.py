"""Locks on local files and folders. The system holds them, so a killed process leaves none behind."""

import contextlib
import enum
import os
import sys
from collections.abc import Iterator


class Lock(enum.Enum):
    TAKEN = enum.auto()
    BUSY = enum.auto()
    UNSUPPORTED = enum.auto()


def _lock(descriptor: int, wait: bool) -> Lock:
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return Lock.BUSY
    except OSError:  # some network file systems have no locks
        return Lock.UNSUPPORTED
    return Lock.TAKEN


@contextlib.contextmanager
def holding(path: str, wait: bool = False, create: bool = False) -> Iterator[Lock]:
    """Locks whatever has that name. Its holder may rename or remove it, and the name is then free again."""
    if "://" in path or sys.platform == "win32":
        yield Lock.UNSUPPORTED
        return
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW if create else os.O_RDONLY, 0o666)
        try:
            lock = _lock(descriptor, wait)
            if lock is not Lock.TAKEN or _has_name(descriptor, path):
                yield lock
                return
        finally:
            os.close(descriptor)


def _has_name(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def taking_turns(path: str) -> Iterator[None]:
    """Waits for whoever else is reading that file in order to change it."""
    folder, name = os.path.split(path)
    with holding(marker := os.path.join(folder, f".{name}.lock"), wait=True, create=True):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                os.remove(marker)
