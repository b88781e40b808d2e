"""A set of record files and its index, which lets training start anywhere and draw from everywhere.

The index lists blocks: short runs of consecutive records, each as three little-endian int64s (file, offset, count).
"""

import array
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mtf_bert import world
from mtf_bert.data.tfrecord import record_offsets
from mtf_bert.messages import UserError, progress_bar
from mtf_bert.storage import files

_SMALLEST_BLOCK = 32
_BYTES_FOR_EACH_BLOCK_RECORD = 512 << 20  # keeps an index to about a million blocks


@dataclass(frozen=True)
class RecordSet:
    paths: tuple[str, ...]
    index_path: str
    count: int


def fingerprint(paths: Sequence[str], *settings: Any) -> str:
    """Returns a digest that changes when a file or a setting does."""
    state = [[path, *files.version(path)] for path in paths], settings
    return hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()[:10]


class Index:
    def __init__(self, total_bytes: int) -> None:
        self._block_size = max(_SMALLEST_BLOCK, total_bytes // _BYTES_FOR_EACH_BLOCK_RECORD)
        self._rows = array.array("q")
        self.count = 0

    def add(self, file_number: int, offset: int) -> None:
        if not self._rows or self._rows[-3] != file_number or self._rows[-1] == self._block_size:
            self._rows.extend((file_number, offset, 0))
        self._rows[-1] += 1
        self.count += 1

    def write(self, path: str) -> None:
        files.write(path, np.frombuffer(self._rows, np.int64).astype("<i8").tobytes())


def read_blocks(index_path: str) -> np.ndarray:
    """Reads an index's blocks. It returns none if the index is truncated inside one."""
    content = files.read(index_path)
    return np.frombuffer(b"" if len(content) % 24 else content, "<i8").reshape(-1, 3)


def count_indexed(index_path: str) -> int:
    return int(read_blocks(index_path)[:, 2].sum())


def _reaches_the_end(blocks: np.ndarray, paths: Sequence[str]) -> bool:
    """Says whether the blocks reach the end of the files. An index truncated between two blocks looks complete."""
    if not len(blocks):
        return False
    number, offset, count = blocks[-1].tolist()
    if not 0 <= number < len(paths) or offset < 0 or any(map(files.size, paths[number + 1 :])):
        return False
    try:
        return sum(1 for _ in record_offsets(paths[number], offset)) == count
    except UserError:  # indexing again tells whether the records or the index are at fault
        return False


@world.on_first
def _index(paths: Sequence[str], folder: str) -> tuple[str, int]:
    index_path = files.join(folder, f"{fingerprint(paths)}.index")
    if files.exists(index_path) and _reaches_the_end(blocks := read_blocks(index_path), paths):
        return index_path, int(blocks[:, 2].sum())
    index = Index(sum(map(files.size, paths)))
    for number, path in enumerate(progress_bar("indexing", len(paths), iterable=paths, unit="file", delay=2)):
        for offset in record_offsets(path):
            index.add(number, offset)
    files.make_folder(folder)
    index.write(index_path)
    return index_path, index.count


def index_files(paths: Sequence[str], folder: str) -> RecordSet:
    """Indexes record files that have no index, such as Google's, and caches the result in `folder`."""
    return RecordSet(tuple(paths), *_index(paths, folder))
