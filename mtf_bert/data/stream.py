"""The order in which records are read, as a `tf.data` graph. Only remote records need Python in it.

Each epoch permutes the index's blocks and cuts them into windows; each window is read whole and shuffled. So the
examples at any position follow from the seed alone, and starting there costs one window.
"""

import functools
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mtf_bert.compat import tf, tf2
from mtf_bert.data.mixture import Mixture
from mtf_bert.data.records import RecordSet
from mtf_bert.data.remote_records import RemoteRecords
from mtf_bert.storage import files

Features = dict[str, tf.Tensor]
PrepareWindow = Callable[[tf.Tensor, tf.Tensor], Features]
IS_REAL = "is_real"
"""The feature that is 0 for the rows that pad the last batch."""

as_written = tf.autograph.experimental.do_not_convert
"""Nothing here branches on a tensor, and rewriting its source would take seconds."""

_FOREVER = 2**40
_LONGEST_READ_BYTES = 4 << 20


def random_key(seed: int, purpose: str, number: Any) -> tf.Tensor:
    """Returns a seed for stateless random operations."""
    return tf.stack([tf.constant(seed << 32 | zlib.crc32(purpose.encode()), tf.int64), tf.cast(number, tf.int64)])


@dataclass(frozen=True)
class Share:
    """What one reader takes of each batch. The rows that it gets are those that a reader of all would."""

    rows: tuple[int, ...] | None = None
    """None for all."""
    batch_size: int = 0
    is_tpu_host: bool = False
    """A TPU's host runs no Python, so TensorFlow reads even remote files there."""

    def places(self, batch_size: int) -> tf.Tensor:
        return tf.range(batch_size) if self.rows is None else tf.constant(self.rows)

    def size(self, batch_size: int) -> int:
        return batch_size if self.rows is None else len(self.rows)

    def uniform(self, like: tf.Tensor, key: tf.Tensor, **options: Any) -> tf.Tensor:
        """Draws a number for each value of `like`, which holds these rows."""
        if self.rows is None:
            return tf.random.stateless_uniform(tf.shape(like), key, **options)
        shape = tf.concat([[self.batch_size], tf.shape(like)[1:]], 0)
        return tf.ensure_shape(tf.gather(tf.random.stateless_uniform(shape, key, **options), self.rows), like.shape)

    def remote(self, records: RecordSet) -> RemoteRecords | None:
        is_remote = any(map(files.is_remote, (records.index_path, *records.paths)))
        return RemoteRecords(records) if is_remote and not self.is_tpu_host else None


WHOLE = Share()


@dataclass(frozen=True)
class Order:
    seed: int
    shuffle_size: int
    threads: int = 4
    single_pass: bool = False
    shuffled: bool = True

    def permute(self, rows: tf.Tensor, purpose: str, number: tf.Tensor) -> tf.Tensor:
        if not self.shuffled:
            return rows
        draws = tf.random.stateless_uniform(
            tf.shape(rows)[:1], random_key(self.seed, purpose, number), dtype=tf.float64
        )
        return tf.gather(rows, tf.argsort(draws, stable=True))


def _blocks(records: RecordSet) -> tf.Tensor:
    """Returns the index's blocks, each with its size in bytes."""
    blocks = tf.reshape(tf.io.decode_raw(tf.io.read_file(records.index_path), tf.int64), [-1, 3])
    # A file's last block has no next offset to go by, but there the end of the file stops the read.
    sizes = tf.roll(blocks[:, 1:2], -1, 0) - blocks[:, 1:2]
    sizes = tf.where_v2(sizes > 0, tf.minimum(sizes, _LONGEST_READ_BYTES), _LONGEST_READ_BYTES)
    return tf.concat([blocks, sizes], 1)


def _windows(records: RecordSet, blocks: tf.Tensor, order: Order, epoch: tf.Tensor) -> tf.data.Dataset:
    """Yields each window of an epoch: its position in the whole stream, and its blocks."""
    total = tf.shape(blocks, out_type=tf.int64)[0]
    blocks = order.permute(blocks, "blocks", epoch)
    count = tf.minimum(tf.constant(-(-records.count // order.shuffle_size), tf.int64), total)
    edges = tf.range(count + 1) * total // count
    positions = epoch * records.count + tf.gather(tf.cumsum(blocks[:, 2], exclusive=True), edges[:-1])
    return tf.data.Dataset.range(count).map(lambda i: (positions[i], blocks[edges[i] : edges[i + 1]]))


def _read(records: RecordSet, blocks: tf.Tensor, threads: int) -> tf.Tensor:
    paths = tf.constant(records.paths)

    def read_block(block: tf.Tensor) -> tf.data.Dataset:
        source = tf.raw_ops.TFRecordDatasetV2(
            filenames=paths[block[0]], compression_type="", buffer_size=block[3], byte_offsets=block[1]
        )
        return tf.data.experimental.from_variant(source, tf.TensorSpec([], tf.string)).take(block[2]).batch(block[2])

    # A map keeps the order whatever the number of threads; an interleave would not.
    read = tf.data.Dataset.from_tensor_slices(blocks).map(lambda block: read_block(block).get_single_element(), threads)
    return read.unbatch().batch(tf.reduce_sum(blocks[:, 2])).get_single_element()


def _rows(records: RecordSet, order: Order, start: int, prepare_window: PrepareWindow, share: Share) -> tf.data.Dataset:
    remote = share.remote(records)

    def windows(epoch: tf.Tensor) -> tf.data.Dataset:
        return _windows(records, remote.blocks() if remote else _blocks(records), order, epoch)

    def load(position: tf.Tensor, blocks: tf.Tensor) -> Features:
        window = remote.read(blocks) if remote else _read(records, blocks, order.threads)
        window = order.permute(window, "window", position)
        consumed = tf.maximum(start - position, 0)
        return {name: rows[consumed:] for name, rows in prepare_window(window, position).items()}

    return (
        tf.data.Dataset.range(start // records.count, 1 if order.single_pass else _FOREVER)
        .flat_map(windows)
        .filter(lambda position, blocks: position + tf.reduce_sum(blocks[:, 2]) > start)
        .map(load)
        .prefetch(1)
        .unbatch()
    )


def _mixed_rows(
    mixture: Mixture, order: Order, start: int, prepare_window: PrepareWindow, share: Share
) -> tf.data.Dataset:
    sources = []
    for name, position in mixture.positions(start).items():
        # With one seed, sources of one size, such as translations, would be read side by side.
        own_order = replace(order, seed=(order.seed + zlib.crc32(name.encode())) % 2**31)
        sources.append(_rows(mixture.sources[name], own_order, position, prepare_window, share))
    choices = []
    for stage, end in mixture.spans():
        first = max(start, stage.first_row)
        if first < end:
            numbers = np.array([list(mixture.sources).index(name) for name in stage.rows], np.int64)
            turn = tf.data.Dataset.from_tensor_slices(np.roll(numbers[stage.pattern], stage.first_row - first))
            choices.append(turn.repeat().take(-1 if math.isinf(end) else int(end) - first))
    return tf2.data.Dataset.choose_from_datasets(sources, functools.reduce(tf2.data.Dataset.concatenate, choices))


@as_written
def batches(
    records: RecordSet | Mixture,
    order: Order,
    batch_size: int,
    first_step: int,
    parse: Callable[[Features, tf.Tensor], Features],
    prepare_window: PrepareWindow = lambda window, _: {"record": window},
    share: Share = WHOLE,
) -> tf.data.Dataset:
    """Returns the batches from `first_step` on.

    Args:
        parse: makes a batch's features from its rows and its step.
        prepare_window: makes rows from a shuffled window of records and its position.
    """

    def finish(step: tf.Tensor, rows: Features) -> Features:
        real = tf.shape(next(iter(rows.values())))[0]
        places, size = share.places(batch_size), share.size(batch_size)
        filled = tf.minimum(places, real - 1)
        features = parse({name: tf.gather(values, filled) for name, values in rows.items()}, step)
        features[IS_REAL] = tf.cast(places < real, tf.float32)
        return {name: tf.ensure_shape(x, [size, *x.shape.as_list()[1:]]) for name, x in features.items()}

    if isinstance(records, Mixture):
        rows = _mixed_rows(records, order, first_step * batch_size, prepare_window, share)
    else:
        rows = _rows(records, order, first_step * batch_size, prepare_window, share)
    return repeatable(rows.batch(batch_size).enumerate(first_step).map(finish, order.threads).prefetch(2))


@as_written
def rebatched(dataset: tf.data.Dataset, size: int, new_size: int) -> tf.data.Dataset:
    """Returns batches of another size. Rows that are not real fill the last."""
    rows = dataset.unbatch()
    if size % new_size:
        filler = rows.take(1).map(lambda row: row | {IS_REAL: tf.zeros_like(row[IS_REAL])})
        rows = rows.concatenate(filler.flat_map(lambda row: tf.data.Dataset.from_tensors(row).repeat(new_size - 1)))
    return rows.batch(new_size, drop_remainder=True)


def repeatable(dataset: tf.data.Dataset) -> tf.data.Dataset:
    options = tf.data.Options()
    options.deterministic = True
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    return dataset.with_options(options)
