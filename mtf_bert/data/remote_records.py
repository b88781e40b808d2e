"""Reads blocks of records from a remote store, for `tf.data`."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from mtf_bert.compat import tf
from mtf_bert.data.records import RecordSet, read_blocks
from mtf_bert.data.tfrecord import split_records
from mtf_bert.messages import UserError
from mtf_bert.storage import files

UNREADABLE = "mtf-bert could not read: "
"""Marks our message inside TensorFlow's own error."""
_BRIDGED_BYTES = 1 << 16  # a request costs more than this many bytes do
_LONGEST_REQUEST_BYTES = 1 << 23


def _in_graph(function: Callable[..., np.ndarray], inputs: list[tf.Tensor], dtype: tf.DType) -> tf.Tensor:
    def marked(*arguments: Any) -> np.ndarray:
        try:
            return function(*arguments)
        except UserError as error:
            raise UserError(f"{UNREADABLE}{error}") from None
        except OSError as error:
            raise UserError(f"{UNREADABLE}{error.filename}: {error.strerror}.") from None

    return tf.numpy_function(marked, inputs, dtype)


class RemoteRecords:
    def __init__(self, records: RecordSet) -> None:
        self._records = records

    @functools.cached_property
    def _blocks(self) -> np.ndarray:
        blocks = read_blocks(self._records.index_path)
        ends = np.roll(blocks[:, 1], -1)
        for last in np.flatnonzero(np.diff(blocks[:, 0], append=-1)):
            ends[last] = files.size(self._records.paths[blocks[last, 0]])
        return np.column_stack([blocks, ends - blocks[:, 1]])

    def blocks(self) -> tf.Tensor:
        """Returns the index's blocks, each with its size in bytes."""
        return tf.ensure_shape(_in_graph(lambda: self._blocks, [], tf.int64), [None, 4])

    def read(self, blocks: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(_in_graph(self._read, [blocks], tf.string), [None])

    def _read(self, blocks: np.ndarray) -> np.ndarray:
        paths, listed = self._records.paths, list(map(tuple, blocks.tolist()))
        requests: list[tuple[str, int, int]] = []
        request_of = {}
        for block in sorted(listed):
            number, start, _, size = block
            path, first, end = requests[-1] if requests else ("", 0, 0)
            if path == paths[number] and start - end <= _BRIDGED_BYTES and start - first < _LONGEST_REQUEST_BYTES:
                requests[-1] = path, first, start + size
            else:
                requests.append((paths[number], start, start + size))
            request_of[block] = len(requests) - 1
        contents = files.read_ranges(requests)

        def records_of(block: tuple[int, ...]) -> list[bytes]:
            (_, start, count, _), (path, first, _) = block, requests[request_of[block]]
            return split_records(contents[request_of[block]], start - first, count, path)

        return np.array(list(itertools.chain.from_iterable(map(records_of, listed))), object)
