"""A run's JSON Lines files."""

import json
import math
import mmap
import os
from collections.abc import Iterator, Mapping
from typing import Any

from mtf_bert.storage import files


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


def _last_entry(content: bytes | mmap.mmap, step: float) -> tuple[dict[str, Any], int]:
    """The last whole line up to `step`, and where it ends. It reads from the back, so a long log takes no longer."""
    end = content.rfind(b"\n") + 1
    while end:
        start = content.rfind(b"\n", 0, end - 1) + 1
        if (entry := _entry(content[start:end])) and entry["step"] <= step:
            return entry, end
        end = start
    return {}, 0


def _line(entry: Mapping[str, Any]) -> bytes:
    """JSON has no NaN."""
    finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in entry.items()}
    return json.dumps(finite).encode() + b"\n"


class StepLog:
    """Continued from `step`. Later lines go: those steps were never saved, and will run again."""

    def __init__(self, path: str, step: float = math.inf) -> None:
        self._path = path
        self.last: Mapping[str, Any] = {}
        self._remote_content = b"" if files.is_remote(path) else None
        if not files.exists(path) or not files.size(path):
            return
        if files.is_remote(path):
            content = files.read(path)
            self.last, end = _last_entry(content, step)
            self._remote_content = content[:end]
            if end < len(content):
                files.write(path, self._remote_content)
            return
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            self.last, end = _last_entry(mapped, step)
        if end < files.size(path):
            os.truncate(path, end)

    def append(self, entry: Mapping[str, Any]) -> None:
        self.last = entry
        if self._remote_content is not None:  # object stores can't append
            self._remote_content += _line(entry)
            files.write(self._path, self._remote_content)
        else:
            with open(self._path, "ab") as file:
                file.write(_line(entry))
