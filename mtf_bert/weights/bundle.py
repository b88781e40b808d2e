"""Writes a TensorFlow checkpoint, from one process or several, while holding one tensor at a time.

Each writer's data file is its tensors' bytes, one after another. One index lists them all.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from mtf_bert.compat import internals, tf
from mtf_bert.data.tfrecord import masked
from mtf_bert.families.stored import Stored
from mtf_bert.storage import files
from mtf_bert.storage.partial import start_writing_back
from mtf_bert.weights.bundle_index import slice_key, write_table

_CHUNK_BYTES = 1 << 22
_Entry = internals.tensor_bundle_pb2.BundleEntryProto

Listing = list[dict[str, Any]]
"""Says, as JSON, where each part is in a data file."""


class Part(NamedTuple):
    """A tensor, or a slice of one."""

    name: str
    whole_shape: Sequence[int]
    starts: Sequence[int]
    read: Callable[[], np.ndarray]


def data_path(prefix: str, shard: int, shards: int) -> str:
    return f"{prefix}.data-{shard:05}-of-{shards:05}"


def write_data(path: str, parts: Iterable[Part]) -> Listing:
    listing, offset = [], 0
    with files.writing(path) as file:
        for part in parts:
            values, checksum = np.asarray(part.read(), order="C"), 0
            content = values.reshape(-1).view(np.uint8)
            for start in range(0, content.size, _CHUNK_BYTES):
                file.write(content[start : start + _CHUNK_BYTES].data)
                checksum = google_crc32c.extend(checksum, content[start : start + _CHUNK_BYTES])
            start_writing_back(file)
            place = {"offset": offset, "size": content.size, "crc32c": masked(checksum)}
            shapes = {"whole": list(part.whole_shape), "starts": list(part.starts), "shape": list(values.shape)}
            listing.append({"name": part.name, "dtype": values.dtype.name, "place": place, **shapes})
            offset += content.size
            del part, values, content
    return listing


def _entry(dtype: str, shape: Sequence[int], **place: int) -> Any:
    return _Entry(dtype=tf.as_dtype(dtype).as_datatype_enum, shape=tf.TensorShape(shape).as_proto(), **place)


def write_index(prefix: str, listings: Sequence[Listing]) -> None:
    """The index comes last, so a checkpoint that has one is whole."""
    entries = {b"": internals.tensor_bundle_pb2.BundleHeaderProto(num_shards=len(listings), version={"producer": 1})}
    for shard, listing in enumerate(listings):
        for part in listing:
            key = part["name"].encode()
            if part["shape"] != part["whole"]:
                extents = list(zip(part["starts"], part["shape"], strict=True))
                whole = entries.setdefault(key, _entry(part["dtype"], part["whole"]))
                whole.slices.add(extent=[{"start": start, "length": length} for start, length in extents])
                key = slice_key(part["name"], extents)
            entries[key] = _entry(part["dtype"], part["shape"], shard_id=shard, **part["place"])
    files.write(f"{prefix}.index", write_table({key: each.SerializeToString() for key, each in entries.items()}))


def write_checkpoint(prefix: str, tensors: Mapping[str, Stored]) -> None:
    parts = (Part(name, each.shape, [0] * len(each.shape), each.read) for name, each in sorted(tensors.items()))
    write_index(prefix, [write_data(data_path(prefix, 0, 1), parts)])
