"""The index of a TensorFlow checkpoint: a LevelDB table from each tensor, or slice of one, to its place in a file."""

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence

import google_crc32c

from mtf_bert.data.tfrecord import masked

_MAGIC, _HANDLES_BYTES = struct.pack("<Q", 0xDB4775248B80FB57), 40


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


def _trailer(block: bytes) -> bytes:
    """Says that the block is not compressed, and gives its checksum."""
    return b"\0" + struct.pack("<I", masked(google_crc32c.value(block + b"\0")))


def write_table(entries: Mapping[bytes, bytes]) -> bytes:
    content = bytearray()

    def add(block: bytes) -> bytes:
        handle = _varint(len(content)) + _varint(len(block))
        content.extend(block + _trailer(block))
        return handle

    data = add(_block(sorted(entries.items())))
    handles = add(_block([])) + add(_block([(max(entries), data)]))
    return bytes(content) + handles.ljust(_HANDLES_BYTES, b"\0") + _MAGIC


def _read_varints(content: bytes, place: int, count: int) -> tuple[list[int], int]:
    numbers = []
    for _ in range(count):
        number = 0
        for shift in range(0, 70, 7):
            if place >= len(content):
                raise ValueError("its index is cut short")
            number, place = number | (content[place] & 127) << shift, place + 1
            if content[place - 1] < 128:
                break
        numbers.append(number)
    return numbers, place


def _read_block(table: bytes, start: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    block = table[start : start + size]
    if table[start + size : start + size + 5] != _trailer(block):
        raise ValueError("its index fails its checksum")
    place, key, end = 0, b"", size - 4 * (int.from_bytes(block[-4:], "little") + 1)
    while place < end:
        (shared, own, length), place = _read_varints(block, place, 3)
        key, place = key[:shared] + block[place : place + own], place + own + length
        yield key, block[place - length : place]


def read_table(table: bytes) -> dict[bytes, bytes]:
    """Raises `ValueError` if it is damaged."""
    if not table.endswith(_MAGIC):
        raise ValueError("its index is cut short, or is not TensorFlow's")
    handles, _ = _read_varints(table[-_HANDLES_BYTES - len(_MAGIC) :], 0, 4)
    blocks = (_read_varints(handle, 0, 2)[0] for _, handle in _read_block(table, *handles[2:]))
    return {key: value for start, size in blocks for key, value in _read_block(table, start, size)}


def _ordered_unsigned(number: int) -> bytes:
    length = -(-number.bit_length() // 8)
    return bytes([length]) + number.to_bytes(length, "big")


def _ordered_signed(number: int) -> bytes:
    """Seven bits go in each byte, after as many leading ones as there are bytes."""
    length = max(number, ~number).bit_length() // 7 + 1
    return (number % 256**length ^ (2**length - 1) << 7 * length).to_bytes(length, "big")


def slice_key(name: str, extents: Sequence[Sequence[int]]) -> bytes:
    """Returns the key of a slice, in TensorFlow's OrderedCode. It has a start and a length along each axis."""
    numbers = b"".join(_ordered_signed(number) for extent in extents for number in extent)
    return b"\0" + name.encode().replace(b"\0", b"\0\xff") + b"\0\1" + _ordered_unsigned(len(extents)) + numbers
