"""Reads TensorFlow checkpoints, local or remote: a whole tensor, or only the stored slices that a region needs."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import google_crc32c
import numpy as np
from google.protobuf.message import DecodeError

from mtf_bert.compat import internals, tf
from mtf_bert.data.tfrecord import masked
from mtf_bert.families.stored import Stored
from mtf_bert.messages import UserError
from mtf_bert.storage import files
from mtf_bert.weights.bundle import data_path
from mtf_bert.weights.bundle_index import read_table, slice_key
from mtf_bert.xla.portable import index_of

_TRAINING_STATE = re.compile(
    r"^(optimizer|running)/|/(adam_[mv]|muon_m|adafactor_[a-z]+|Adam(_1)?)$|_slot_(m|v|vr|vc)$|^beta\d_power$"
)
_WHOLE_AXIS = -1

Region = Sequence[range]


def _shape(entry: Any) -> tuple[int, ...]:
    return tuple(dim.size for dim in entry.shape.dim)


class Checkpoint:
    def __init__(self, prefix: str) -> None:
        self._prefix, messages = prefix, internals.tensor_bundle_pb2
        try:
            table = read_table(files.read(f"{prefix}.index"))
            self._shards = messages.BundleHeaderProto.FromString(table.pop(b"", b"")).num_shards
            self._entries = {key: messages.BundleEntryProto.FromString(value) for key, value in table.items()}
        except (ValueError, DecodeError) as error:
            raise self._damaged(error) from None
        self.shapes = {key.decode(errors="replace"): _shape(x) for key, x in self._entries.items() if key[:1] != b"\0"}

    def _damaged(self, cause: object) -> UserError:
        return UserError(f"the checkpoint {self._prefix} is damaged ({cause}). Copy it again.")

    def _parts(self, name: str) -> list[tuple[Region, Any]]:
        """Returns the region and the entry of each stored part of a tensor."""
        whole, parts = self._entries[name.encode()], list[tuple[Region, Any]]()
        for each in whole.slices:
            extents = [(x.start, x.length if x.HasField("length") else _WHOLE_AXIS) for x in each.extent]
            if (entry := self._entries.get(slice_key(name, extents))) is not None:
                region = [range(start, start + size) for (start, _), size in zip(extents, _shape(entry), strict=True)]
                parts.append((region, entry))
        if whole.slices and sum(math.prod(_shape(entry)) for _, entry in parts) != math.prod(self.shapes[name]):
            raise self._damaged(f"it lacks a part of {name}")
        return parts or [([range(size) for size in self.shapes[name]], whole)]

    def _values(self, name: str, entry: Any) -> np.ndarray:
        """Returns an array that can't be written to."""
        path = data_path(self._prefix, entry.shard_id, self._shards)
        try:
            content = files.read_ranges([(path, entry.offset, entry.offset + entry.size)])[0] if entry.size else b""
        except FileNotFoundError:
            raise self._damaged(f"{path} is missing") from None
        except OSError:
            if files.size(path) > entry.offset:  # a store refuses a range that begins after the file's end
                raise
            content = b""
        if len(content) != entry.size or masked(google_crc32c.value(content)) != entry.crc32c:
            raise self._damaged(f"{name} is cut short, or fails its checksum")
        return np.frombuffer(content, tf.as_dtype(entry.dtype).as_numpy_dtype).reshape(_shape(entry))

    def read(self, name: str, region: Region | None = None) -> np.ndarray:
        wanted = [range(size) for size in self.shapes[name]] if region is None else list(region)
        dtype = tf.as_dtype(self._entries[name.encode()].dtype).as_numpy_dtype
        result = np.empty([*map(len, wanted)], dtype)
        for stored, entry in self._parts(name):
            if stored == wanted:
                return self._values(name, entry)
            shared = [range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(stored, wanted, strict=True)]
            if all(shared):
                result[index_of(shared, wanted)] = self._values(name, entry)[index_of(shared, stored)]
        return result

    def check(self, reader: int = 0, readers: int = 1) -> None:
        """Reads one reader's share of the stored parts, which checks their checksums."""
        parts = [(name, entry) for name in self.shapes for _, entry in self._parts(name)]
        for name, entry in sorted(parts, key=lambda part: part[1].size)[reader::readers]:
            self._values(name, entry)


def checkpoint_weights(prefix: str, with_state: bool = False) -> dict[str, Stored]:
    """Without the step and, unless it is asked for, the optimizer's state."""
    checkpoint = Checkpoint(prefix)
    return {
        name: Stored(shape, functools.partial(checkpoint.read, name))
        for name, shape in checkpoint.shapes.items()
        if name != "global_step" and (with_state or not _TRAINING_STATE.search(name))
    }


def is_whole(prefix: str, reader: int = 0, readers: int = 1) -> bool:
    try:
        Checkpoint(prefix).check(reader, readers)
    except UserError:
        return False
    return True
