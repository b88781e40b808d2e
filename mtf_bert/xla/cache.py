"""Keeps compiled programs between starts."""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from mtf_bert.storage import files

FOLDER_VARIABLE = "MTF_BERT_CACHE"
MOST_BYTES = 2 << 30
_ENDING = ".pjrt"


def _folder() -> Path | None:
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "mtf-bert")
    chosen = os.environ.get(FOLDER_VARIABLE, usual)
    return Path(chosen, "programs") if chosen else None


class CacheEntry:
    """The file of one compiled program. A cache that can't be read or written only costs time."""

    def __init__(self, *key: Any) -> None:
        folder = _folder()
        self._path = folder and folder / (hashlib.sha256(json.dumps(key).encode()).hexdigest() + _ENDING)

    def read(self) -> bytes | None:
        """Returns None for a file that is absent or damaged. It holds machine code, so its digest is checked."""
        if self._path is None:
            return None
        try:
            stored = self._path.read_bytes()
            self._path.touch()
        except OSError:
            return None
        digest, content = stored[:32], stored[32:]
        return content if hashlib.sha256(content).digest() == digest else None

    def write(self, content: bytes) -> None:
        if self._path is None:
            return
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            files.write(str(self._path), hashlib.sha256(content).digest() + content)
            _remove_least_recently_used(self._path.parent)


def _remove_least_recently_used(folder: Path) -> None:
    total = 0
    for path in sorted(folder.glob(f"*{_ENDING}"), key=lambda path: -path.stat().st_mtime):
        total += path.stat().st_size
        if total > MOST_BYTES:
            path.unlink()
