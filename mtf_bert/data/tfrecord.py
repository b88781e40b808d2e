"""TFRecord files of `tf.train.Example`, without TensorFlow, which takes seconds and hundreds of MB to load."""

import collections
import functools
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, text_format

from mtf_bert.messages import UserError
from mtf_bert.storage import files
from mtf_bert.storage.decoding import refuse_binary_formats

_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")

# The wire format of tf.train.Example, in a pool of our own so that it can't clash with TensorFlow's.
_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "Floats" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Ints" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type { name: "Feature"
  field { name: "floats" number: 2 type_name: "Floats" } field { name: "ints" number: 3 type_name: "Ints" } }
message_type { name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING } field { name: "value" number: 2 type_name: "Feature" } }
message_type { name: "Features" field { name: "entries" number: 1 label: LABEL_REPEATED type_name: "Entry" } }
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
"""


@functools.cache
def _example_class() -> Any:
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def masked(crc: int) -> int:
    """Returns a CRC in the form that TensorFlow's files store."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _checksum(data: bytes) -> int:
    return masked(google_crc32c.value(data))


def encode_record(features: Mapping[str, Sequence[Any]]) -> bytes:
    """Returns one example, framed as it is in a TFRecord file."""
    example = _example_class()()
    for name, values in features.items():
        feature = example.features.entries.add(key=name).value
        (feature.floats if values and isinstance(values[0], float) else feature.ints).value.extend(values)
    return framed(example.SerializeToString())


def framed(data: bytes) -> bytes:
    length = struct.pack("<Q", len(data))
    return b"".join((length, _CHECKSUM.pack(_checksum(length)), data, _CHECKSUM.pack(_checksum(data))))


def _damaged(path: str, number: int, is_framed: bool) -> UserError:
    if number == 1 and not is_framed:
        return UserError(
            f"{path} is not an uncompressed TFRecord file, or is damaged at record 1. For text, use --corpus; "
            "for gzip, decompress it first."
        )
    return UserError(f"{path} is damaged or cut short at record {number:,}. Copy or build it again.")


def _frames(file: BinaryIO, path: str, offset: int = 0) -> Iterator[tuple[int, int]]:
    """Yields the offset and length of each record, with the file positioned at the start of its data."""
    size, number = files.size(path), 0
    while offset < size:
        number += 1
        file.seek(offset)
        header = file.read(_HEADER.size)
        length, checksum = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
        end = offset + _HEADER.size + length + _CHECKSUM.size
        is_framed = checksum == _checksum(header[:8])
        if not is_framed and not offset:
            refuse_binary_formats(path, header + file.read(4096))
        if not is_framed or end > size:
            raise _damaged(path, number, is_framed)
        yield offset, length
        offset = end


def record_offsets(path: str, start: int = 0) -> Iterator[int]:
    with files.open_read(path) as file:
        for offset, _ in _frames(file, path, start):
            yield offset


def _records(path: str) -> Iterator[bytes]:
    with files.open_read(path) as file:
        for number, (_, length) in enumerate(_frames(file, path), 1):
            data = file.read(length)
            if file.read(_CHECKSUM.size) != _CHECKSUM.pack(_checksum(data)):
                raise UserError(f"{path} is damaged at record {number:,}. Copy or build it again.")
            yield data


def split_records(content: bytes, offset: int, count: int, path: str) -> list[bytes]:
    """Returns `count` records from a piece of the file at `path`."""
    records = []
    for _ in range(count):
        start = offset + _HEADER.size
        end = start + int.from_bytes(content[offset : offset + 8], "little")
        records.append(content[start:end])
        offset = end + _CHECKSUM.size
        if content[end:offset] != _CHECKSUM.pack(_checksum(records[-1])):
            raise UserError(first_damage([path]) or f"{path} does not match its index. Copy or build it again.")
    return records


def first_damage(paths: Iterable[str]) -> str | None:
    """Checks every record's checksums. The message names the first bad file and record, as TensorFlow's does not."""
    try:
        for path in paths:
            collections.deque(_records(path), maxlen=0)
    except UserError as error:
        return str(error)
    return None


def read_examples(path: str) -> Iterator[dict[str, list[Any]]]:
    for number, data in enumerate(_records(path), 1):
        try:
            entries = _example_class().FromString(data).features.entries
        except message.DecodeError:
            raise UserError(f"{path}: record {number:,} is not a tf.train.Example.") from None
        yield {entry.key: list(entry.value.ints.value or entry.value.floats.value) for entry in entries}
