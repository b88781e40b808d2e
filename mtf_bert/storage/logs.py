"""A run's JSON Lines files."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

from mtf_bert.storage import files

_TAIL_BYTES = 1 << 16


def _entry(line: bytes) -> dict[str, Any]:
    """Empty for a line that a kill cut short."""
    try:
        entry = json.loads(line)
    except ValueError:
        return {}
    return entry if isinstance(entry, dict) and "step" in entry else {}


def entries(path: str, most: int | None = None) -> Iterator[dict[str, Any]]:
    """All, or an even sample of at `most` so many that ends with the last."""
    lines = files.read(path).splitlines() if files.exists(path) else []
    stride = math.ceil(len(lines) / most) if most and lines else 1
    return filter(None, map(_entry, lines[(len(lines) - 1) % stride :: stride]))


def _last_entry(path: str, step: float) -> tuple[dict[str, Any], int]:
    """The last whole line up to `step`, and where it ends. It reads from the back, so a long log takes no longer."""
    start = size = files.size(path) if files.exists(path) else 0
    while start:
        start = max(start - 3 * (size - start) - _TAIL_BYTES, 0)
        with files.open_read(path) as file:
            file.seek(start)
            *lines, unfinished = file.read().split(b"\n")
        end = size - len(unfinished)
        for line in reversed(lines[1:] if start else lines):  # the first may have begun earlier
            if (entry := _entry(line)) and entry["step"] <= step:
                return entry, end
            end -= len(line) + 1
    return {}, 0


def _line(entry: Mapping[str, Any]) -> bytes:
    """JSON has no NaN."""
    finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in entry.items()}
    return json.dumps(finite).encode() + b"\n"


class StepLog:
    """Continued from `step`. Later lines go: those steps were never saved, and will run again."""

    def __init__(self, path: str, step: float = math.inf) -> None:
        self._path = path
        last, end = _last_entry(path, step)
        self.last: Mapping[str, Any] = last
        self._remote_content = (files.read(path)[:end] if end else b"") if files.is_remote(path) else None
        if files.exists(path) and end < files.size(path):
            if self._remote_content is None:
                os.truncate(path, end)
            else:
                files.write(path, self._remote_content)

    def append(self, entry: Mapping[str, Any]) -> None:
        self.last = entry
        if self._remote_content is not None:  # object stores can't append
            self._remote_content += _line(entry)
            files.write(self._path, self._remote_content)
        else:
            with open(self._path, "ab") as file:
                file.write(_line(entry))
