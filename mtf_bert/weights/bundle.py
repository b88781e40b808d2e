"""Writes a TensorFlow checkpoint while holding one tensor at a time. TensorFlow's saver needs a file's all at once.

The data file is the tensors' bytes, one after another. The index is a LevelDB table from names to their places.
"""

import struct
from collections.abc import Iterable, Mapping
from typing import BinaryIO

import google_crc32c
import numpy as np

from mtf_bert.compat import internals, tf
from mtf_bert.data.tfrecord import masked
from mtf_bert.families.stored import Stored
from mtf_bert.storage import files
from mtf_bert.storage.partial import start_writing_back

_CHUNK_BYTES = 1 << 22
_TABLE_MAGIC, _HANDLES_BYTES = 0xDB4775248B80FB57, 40


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _block(entries: Iterable[tuple[bytes, bytes]]) -> bytes:
    """No key borrows letters from the one before it, so a search may start at any."""
    content, starts = bytearray(), []
    for key, value in entries:
        starts.append(len(content))
        content += _varint(0) + _varint(len(key)) + _varint(len(value)) + key + value
    starts = starts or [0]
    return bytes(content) + struct.pack(f"<{len(starts) + 1}I", *starts, len(starts))


def _table(entries: Mapping[bytes, bytes]) -> bytes:
    content = bytearray()

    def add(block: bytes) -> bytes:
        handle, uncompressed = _varint(len(content)) + _varint(len(block)), block + b"\0"
        content.extend(uncompressed + struct.pack("<I", masked(google_crc32c.value(uncompressed))))
        return handle

    data = add(_block(sorted(entries.items())))
    handles = add(_block([])) + add(_block([(max(entries), data)]))
    return bytes(content) + handles.ljust(_HANDLES_BYTES, b"\0") + struct.pack("<Q", _TABLE_MAGIC)


def _write_tensor(file: BinaryIO, offset: int, values: np.ndarray) -> tuple[bytes, int]:
    """Returns its entry in the index, and where the next tensor starts."""
    content, checksum = np.ascontiguousarray(values).reshape(-1).view(np.uint8), 0
    for start in range(0, content.size, _CHUNK_BYTES):
        file.write(chunk := content[start : start + _CHUNK_BYTES].tobytes())
        checksum = google_crc32c.extend(checksum, chunk)
    entry = internals.tensor_bundle_pb2.BundleEntryProto(
        dtype=tf.as_dtype(values.dtype).as_datatype_enum,
        shape=tf.TensorShape(values.shape).as_proto(),
        offset=offset,
        size=content.size,
        crc32c=masked(checksum),
    )
    return entry.SerializeToString(), offset + content.size


def write_checkpoint(prefix: str, tensors: Mapping[str, Stored]) -> None:
    """The index comes last, so a checkpoint that has one is whole."""
    header = internals.tensor_bundle_pb2.BundleHeaderProto(num_shards=1, version={"producer": 1})
    entries, offset = {b"": header.SerializeToString()}, 0
    with files.writing(f"{prefix}.data-00000-of-00001") as file:
        for name in sorted(tensors):
            entries[name.encode()], offset = _write_tensor(file, offset, tensors[name].read())
            start_writing_back(file)
    files.write(f"{prefix}.index", _table(entries))
