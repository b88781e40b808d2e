"""Keeps a second trainer out of a folder that can't be locked, such as one on an object store.

The holder rewrites a small file now and then. Whoever sees it stand still takes over by creating the file with the
next number, which only one can do. No two clocks are compared.
"""

import contextlib
import itertools
import re
import threading
import time
import uuid

from mtf_bert.messages import UserError, say
from mtf_bert.storage import files

SECONDS = 30.0
"""A lease that has not been renewed for this long is free."""
_RENEWALS = 10  # in that time. GCS allows one write a second to an object
_held: dict[str, "Lease"] = {}


def in_use(folder: str) -> UserError:
    return UserError(f"another run is training in {folder}. Stop it, or choose another --output_dir.")


def require_held(folder: str) -> None:
    """Raises an error if this process had the folder's lease, and another has taken it."""
    if folder in _held and not _held[folder].is_held():
        raise UserError(f"another run has taken over {folder}, so this one stops. Train only one in a folder.")


class Lease:
    def __init__(self, folder: str) -> None:
        self._folder, self._token, self._is_released = folder, uuid.uuid4().hex.encode(), threading.Event()
        earlier = self._numbers()
        if earlier:
            self._outwait(earlier)
        self._number = max(earlier, default=0) + 1
        try:
            files.create(self._path(self._number), self._token)
        except OSError:  # stores word a lost race in their own ways, and may refuse the retry of a write that arrived
            found = self._content(self._number)
            if found is None:
                raise
            if found != self._token:
                raise in_use(folder) from None
        for number in earlier:
            files.remove(self._path(number))
        _held[folder] = self
        self._renewer = threading.Thread(target=self._keep_renewing, name="mtf-bert lease", daemon=True)
        self._renewer.start()

    def _path(self, number: int) -> str:
        return files.join(self._folder, f".lease-{number}")

    def _numbers(self) -> list[int]:
        found = (re.fullmatch(r"\.lease-(\d+)", name) for name in files.names_in(self._folder))
        return sorted(int(each[1]) for each in found if each)

    def _content(self, number: int) -> bytes | None:
        try:
            return files.read(self._path(number))
        except (UserError, FileNotFoundError):
            return None

    def _outwait(self, numbers: list[int]) -> None:
        """Returns once the holder has let go, or has been silent for the lease's time."""
        say(f"Another run has used {self._folder}. Waiting up to {SECONDS:g} s to see that it has ended.")
        first, deadline = self._content(numbers[-1]), time.monotonic() + SECONDS
        while first is not None and time.monotonic() < deadline:
            time.sleep(SECONDS / _RENEWALS / 3)
            if (now := self._content(numbers[-1])) is None:
                break
            if now != first:
                raise in_use(self._folder)
        if set(self._numbers()) - set(numbers):
            raise in_use(self._folder)

    def is_held(self) -> bool:
        is_ours = (self._content(self._number) or b"").startswith(self._token)
        return is_ours and self._number == max(self._numbers(), default=0)

    def _keep_renewing(self) -> None:
        for count in itertools.count():
            if self._is_released.wait(SECONDS / _RENEWALS):
                return
            with contextlib.suppress(OSError):  # the store may be back by the next turn
                if not self.is_held():
                    return
                files.write(self._path(self._number), b"%s %d" % (self._token, count))

    def close(self) -> None:
        self._is_released.set()
        self._renewer.join()
        _held.pop(self._folder, None)
        with contextlib.suppress(OSError):  # it frees itself
            if self.is_held():
                files.remove(self._path(self._number))
