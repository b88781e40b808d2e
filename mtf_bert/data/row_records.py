"""Fine-tuning rows as records, and those records as batches."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mtf_bert import world
from mtf_bert.compat import tf
from mtf_bert.data.records import Index, RecordSet
from mtf_bert.data.stream import WHOLE, Features, Order, Share, as_written, batches, random_key, repeatable
from mtf_bert.data.tfrecord import encode_record
from mtf_bert.messages import UserError
from mtf_bert.storage import files
from mtf_bert.tokenization.tokenizer import TOKEN_INPUTS, Row

FeatureDims = Mapping[str, tuple[str, ...]]
_LENGTH_MULTIPLE = 8


@dataclass(frozen=True)
class RowFormat:
    """Holds the shape and type of each feature. Missing or short features are padded with zeros."""

    shapes: Mapping[str, tuple[int, ...]]
    floats: frozenset[str]

    @classmethod
    def of(cls, features: FeatureDims, rows: Sequence[Row], length: int, defaults: Row) -> "RowFormat":
        """Infers the format of `rows`. `defaults` has a sample of each feature that all may lack, such as a label."""
        shapes, floats = {}, set()
        for name, dims in features.items():
            values = [[1]] if name in TOKEN_INPUTS else [row[name] for row in (defaults, *rows) if name in row]
            if not values:
                raise UserError(
                    f"the task needs the feature '{name}', which no example has. Give the task `feature_examples`."
                )
            is_table = len(dims) > 1  # only its first dimension may vary, since it is padded at its end
            if any(np.ndim(value) != len(dims) for value in values[:100]) or "seq" in dims[1:]:
                raise UserError(f"the feature '{name}' must have the dimensions that it declares, and `seq` first.")
            if is_table and len({np.shape(value)[1:] for value in values}) > 1:
                raise UserError(f"the feature '{name}' differs in size after its first dimension. Pad it there.")
            first = tuple(length if dim == "seq" else max(1, *map(len, values)) for dim in dims[:1])
            shapes[name] = first + np.shape(values[0])[1:]
            items = map(np.ravel, values) if is_table else values
            if any(isinstance(x, float | np.floating) for value in items for x in (value if dims else [value])):
                floats.add(name)
        return cls(shapes, frozenset(floats))

    def dtype(self, name: str) -> type:
        return np.float32 if name in self.floats else np.int32

    def values(self, row: Row, name: str) -> list[float] | list[int]:
        value = [1] * len(row["input_ids"]) if name == "input_mask" else row.get(name, [])
        if name in TOKEN_INPUTS and type(value) is list:  # most of the work
            return value
        return np.asarray(value, self.dtype(name)).reshape(-1).tolist()

    def arrays(self, rows: Sequence[Row], batch_size: int) -> dict[str, np.ndarray]:
        """Returns the rows as one padded batch of NumPy arrays."""
        batch: dict[str, np.ndarray] = {
            name: np.zeros((batch_size, *shape), self.dtype(name)) for name, shape in self.shapes.items()
        }
        for name, array in batch.items():
            for place, row in enumerate(rows):
                values = self.values(row, name)
                array.reshape(batch_size, -1)[place, : len(values)] = values
        return batch


def padded_length(rows: Sequence[Row], max_seq_length: int, parts: int = 1) -> int:
    """Returns the shortest length that fits every row, since padding changes no result.

    A row of several segments is padded to the end of its last.
    """
    longest, multiple = max(len(row["input_ids"]) for row in rows), int(np.lcm(_LENGTH_MULTIPLE, parts))
    return (
        min(longest + -longest % multiple, max_seq_length)
        if longest <= max_seq_length
        else longest + -longest % max_seq_length
    )


@world.on_first
def _write_rows(rows: Iterable[Row], form: RowFormat, stem: str) -> int:
    index, offset = Index(0), 0
    files.make_folder(os.path.dirname(stem) or ".")
    with files.writing(f"{stem}.tfrecord") as file:
        for row in rows:
            index.add(0, offset)
            offset += file.write(encode_record({name: v for name in form.shapes if (v := form.values(row, name))}))
    index.write(f"{stem}.index")
    return index.count


def write_rows(rows: Iterable[Row], form: RowFormat, stem: str) -> RecordSet:
    return RecordSet((f"{stem}.tfrecord",), f"{stem}.index", _write_rows(rows, form, stem))


def _parse(records: tf.Tensor, form: RowFormat, batch_size: int) -> Features:
    spec = {name: tf.io.RaggedFeature(tf.float32 if name in form.floats else tf.int64) for name in form.shapes}
    features = {}
    for name, ragged in tf.io.parse_example(records, spec).items():
        padded = ragged.to_tensor(shape=[batch_size, math.prod(form.shapes[name])])
        features[name] = tf.cast(tf.reshape(padded, [batch_size, *form.shapes[name]]), form.dtype(name))
    return features


def row_batches(
    records: RecordSet, form: RowFormat, order: Order, batch_size: int, first_step: int, share: Share = WHOLE
) -> tf.data.Dataset:
    def parse(rows: Features, step: tf.Tensor) -> Features:
        return _parse(rows["record"], form, share.size(batch_size))

    return batches(records, order, batch_size, first_step, parse, share=share)


@as_written
def dealt_batches(
    records: RecordSet, form: RowFormat, order: Order, batch_size: int, first_step: int, share: Share = WHOLE
) -> tf.data.Dataset:
    """Batches records that are stored band after band, as `deal` orders them, and that say whether they are real."""
    steps = records.count // batch_size

    def epoch_of(everything: tf.Tensor, epoch: tf.Tensor) -> tf.data.Dataset:
        bands = tf.reshape(everything, [batch_size, steps])
        if order.shuffled:
            draws = tf.random.stateless_uniform(bands.shape, random_key(order.seed, "bands", epoch), dtype=tf.float64)
            bands = tf.gather(bands, tf.argsort(draws, stable=True), batch_dims=1)
        return tf.data.Dataset.from_tensor_slices(tf.transpose(bands))

    def epochs(everything: tf.Tensor) -> tf.data.Dataset:
        numbers = tf.data.Dataset.range(first_step // steps, 1 if order.single_pass else 2**40)
        return numbers.flat_map(lambda epoch: epoch_of(everything, epoch))

    def parse(rows: tf.Tensor) -> Features:
        return _parse(tf.gather(rows, share.places(batch_size)), form, share.size(batch_size))

    if remote := share.remote(records):
        whole = tf.data.Dataset.range(1).map(lambda _: remote.read(remote.blocks()))
    else:
        whole = tf.data.TFRecordDataset(records.paths).batch(records.count)
    return repeatable(whole.flat_map(epochs).skip(first_step % steps).map(parse).prefetch(2))
