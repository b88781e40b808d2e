"""A run's JSON Lines files."""

import json
import math
import mmap
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from mtf_bert.messages import warn
from mtf_bert.storage import files

SECONDS_BETWEEN_UPLOADS = 120

Follower = Callable[[dict[str, Any]], bool]
"""Takes each new line of a run's logs, and says whether the run should stop."""


def _entry(line: bytes) -> dict[str, Any]:
    """Parses a line. One that a kill cut short gives an empty entry."""
    try:
        entry = json.loads(line)
    except ValueError:
        return {}
    return entry if isinstance(entry, dict) and "step" in entry else {}


def entries(path: str, most: int | None = None) -> Iterator[dict[str, Any]]:
    """Yields all entries, or an even sample of at most `most` that ends with the last."""
    lines = files.read(path).splitlines() if files.exists(path) else []
    stride = math.ceil(len(lines) / most) if most and lines else 1
    return filter(None, map(_entry, lines[(len(lines) - 1) % stride :: stride]))


def _last_entry(content: bytes | mmap.mmap, step: float) -> tuple[dict[str, Any], int]:
    """Returns the last whole line up to `step`, and where it ends. It reads from the back, so a long log is quick."""
    end = content.rfind(b"\n") + 1
    while end:
        start = content.rfind(b"\n", 0, end - 1) + 1
        if (entry := _entry(content[start:end])) and entry["step"] <= step:
            return entry, end
        end = start
    return {}, 0


def _line(entry: Mapping[str, Any]) -> bytes:
    """Encodes an entry, with null for NaN and infinity, which JSON lacks."""
    finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in entry.items()}
    return json.dumps(finite).encode() + b"\n"


def as_stored(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of an entry, as a reader of its log gets it."""
    return json.loads(_line(entry))


def rewrite(path: str, new_entries: Iterable[Mapping[str, Any]]) -> None:
    files.write(path, b"".join(map(_line, new_entries)))


class GrowingFile:
    """A file that is appended to. Object stores can't append, so a remote one is held in memory and uploaded whole."""

    def __init__(self, path: str, content: bytes = b"") -> None:
        """`content` is what a remote file already holds."""
        self._path, self._held, self._uploaded_bytes = path, bytearray(content), len(content)
        self._uploading, self._uploaded_at = threading.Lock(), time.monotonic()

    def append(self, content: bytes) -> None:
        """Never waits for a remote store: a thread uploads now and then, and `flush` sends the rest."""
        if not files.is_remote(self._path):
            with open(self._path, "ab") as file:
                file.write(content)
            return
        self._held += content
        if not self._uploading.locked() and time.monotonic() - self._uploaded_at >= SECONDS_BETWEEN_UPLOADS:
            self._uploaded_at = time.monotonic()
            threading.Thread(target=self.flush_or_warn, name="mtf-bert log upload").start()

    def flush(self) -> None:
        """Returns once everything is stored, or raises."""
        with self._uploading:
            if self._uploaded_bytes != len(self._held):
                content, self._uploaded_at = bytes(self._held), time.monotonic()
                files.write(self._path, content)
                self._uploaded_bytes = len(content)

    def flush_or_warn(self) -> None:
        """Flushes where a failure must not end the run, or hide why it ended."""
        try:
            self.flush()
        except OSError as error:
            warn(f"{self._path} lacks its latest lines, since their upload failed: {error.strerror or error}.")


class StepLog:
    """A log that goes on from `step`. Later lines are dropped, since those steps were never saved and run again."""

    def __init__(self, path: str, step: float = math.inf) -> None:
        self.last: Mapping[str, Any] = {}
        kept = b""
        if files.is_remote(path) and files.exists(path):
            content = files.read(path)
            self.last, end = _last_entry(content, step)
            if (kept := content[:end]) != content:
                files.write(path, kept)
        elif os.path.exists(path) and (size := os.path.getsize(path)):
            with open(path, "rb") as file, mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY) as mapped:
                self.last, end = _last_entry(mapped, step)
            if end < size:
                os.truncate(path, end)
        self.file = GrowingFile(path, kept)

    def append(self, entry: Mapping[str, Any]) -> None:
        self.append_lazily(entry)
        self.file.flush()

    def append_lazily(self, entry: Mapping[str, Any]) -> None:
        self.last = entry
        self.file.append(_line(entry))
