"""Attention for long rows, a chunk of queries at a time. The backward pass computes each chunk's weights again.

So memory grows with the length, and not with its square (Rabe and Staats, 2021).
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mtf_bert.compat import mtf, tf
from mtf_bert.config.derived import FARTHEST_BUCKET, MASKED, distance_buckets, queries_a_chunk
from mtf_bert.config.positions import DistanceRows
from mtf_bert.ops.chunks import ChunkStep, over_chunks
from mtf_bert.ops.kernel import fused, kernel, like, wide, with_gradient
from mtf_bert.ops.random import dropped


class Pairs(NamedTuple):
    """What decides whether a query sees a key, and how their weight is dropped. Each is [batch, queries or keys]."""

    query_places: Any
    query_examples: Any
    query_tokens: Any
    key_examples: Any
    """-1 for padding."""
    key_positions: Any


class Reach(NamedTuple):
    """Which of its example's keys a query sees."""

    window: int | None = None
    """So many on each side."""
    is_causal: bool = False


class DistanceScores(NamedTuple):
    """Disentangled attention's scores of each query, and each key, with each distance: [batch, heads, length, rows]."""

    of_queries: Any
    of_keys: Any
    rows: DistanceRows
    first_row: int
    """The table's row that their first column is for."""


class _Options(NamedTuple):
    reach: Reach
    rate: float
    has_table: bool
    scores_a_chunk: int
    distances: DistanceScores | None
    """Without its tensors."""


class _Shared(NamedTuple):
    """What every chunk reads. Keys and values come both ways round, so that no large matmul needs a transposed copy."""

    keys: tf.Tensor
    turned_keys: tf.Tensor
    values: tf.Tensor
    turned_values: tf.Tensor
    pairs: Pairs
    table: tf.Tensor | None
    """The bias of each bucket; or, in disentangled attention, the keys' scores with each distance."""
    seeds: Sequence[tf.Tensor]
    heads: tf.Tensor
    options: _Options

    @classmethod
    def of(cls, keys: tf.Tensor, values: tf.Tensor, rest: Sequence[tf.Tensor], options: _Options) -> "_Shared":
        pairs, (*more, first_head) = Pairs(*rest[:5]), rest[5:]
        table, heads = more.pop(0) if options.has_table else None, tf.range(keys.shape.as_list()[1]) + first_head
        return cls(keys, _turned(keys), values, _turned(values), pairs, table, more, heads, options)

    def offsets(self, places: tf.Tensor) -> tf.Tensor:
        return tf.range(self.keys.shape.as_list()[2]) - places[..., None]

    def apart(self, states: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns a chunk's queries, and any scores with each distance, which are chunked beside them."""
        width = self.keys.shape.as_list()[-1]
        return states[..., :width], states[..., width:]

    def distance_places(self, places: tf.Tensor) -> list[tf.Tensor]:
        """Returns where each pair's two scores lie in the flattened scores of the chunk's queries, and of the keys."""
        assert self.options.distances and self.table is not None
        *_, rows, first = self.options.distances
        (length, count), size = self.table.shape.as_list()[2:], places.shape.as_list()[1]
        by_offset = rows.rows(np.arange(length - 1, -length, -1)) - first
        columns = tf.gather(by_offset, self.offsets(places[0]) + length - 1)
        return [tf.range(size)[:, None] * count + columns, tf.range(length) * count + columns]

    def weights(self, queries: tf.Tensor, places: tf.Tensor, examples: tf.Tensor) -> tf.Tensor:
        is_hidden = tf.not_equal(examples[..., None], self.pairs.key_examples[:, None])
        if self.options.reach.window is not None:
            is_hidden |= tf.abs(self.offsets(places)) > self.options.reach.window
        if self.options.reach.is_causal:
            is_hidden |= self.offsets(places) > 0
        queries, by_distance = self.apart(queries)
        logits = wide(tf.matmul(queries, self.turned_keys)) * _scale(queries) + wide(is_hidden)[:, None] * MASKED
        if self.options.distances:
            tables: list[tf.Tensor] = [by_distance, self.table]
            for scores, index in zip(tables, self.distance_places(places), strict=True):
                logits += wide(tf.gather(tf.reshape(scores, [*scores.shape[:2], -1]), index, axis=2))
        elif self.table is not None:
            logits += tf.transpose(tf.gather(self.table, _buckets(self.offsets(places)), axis=1), [1, 0, 2, 3])
        return tf.nn.softmax(logits)

    def dropped(self, x: tf.Tensor, tokens: tf.Tensor) -> tf.Tensor:
        if not self.options.rate:
            return x
        places = (tokens, self.pairs.key_positions, self.heads)
        return dropped(x, *self.seeds, *places, rate=self.options.rate, axes=((0, 2), (0, 3), (1,)))


def _turned(x: tf.Tensor) -> tf.Tensor:
    return tf.transpose(x, [0, 1, 3, 2])


def _scale(queries: tf.Tensor) -> float:
    return queries.shape.as_list()[-1] ** -0.5


def _buckets(offsets: tf.Tensor) -> tf.Tensor:
    return tf.gather(distance_buckets(), tf.clip_by_value(offsets + FARTHEST_BUCKET, 0, 2 * FARTHEST_BUCKET))


def _scattered(dlogits: tf.Tensor, index: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
    """Returns the gradient of the `scores`, from that of what was gathered from them."""
    total = tf.unsorted_segment_sum(tf.transpose(dlogits, [2, 3, 0, 1]), index, scores.shape[2:].num_elements())
    return tf.reshape(tf.transpose(total, [1, 2, 0]), scores.shape)


def _over_chunks(
    step: ChunkStep, states: Sequence[tf.Tensor], shared: _Shared, sums: list[tf.Tensor]
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """Calls `step` on each chunk of the `states` and the queries' `Pairs`."""
    batch, heads, length, _ = states[0].shape.as_list()
    size = queries_a_chunk(length, batch * heads * shared.keys.shape.as_list()[2], shared.options.scores_a_chunk)
    return over_chunks(step, [*((x, 2) for x in states), *((x, 1) for x in shared.pairs[:3])], size, sums)


def _forward(queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, *rest: tf.Tensor, options: _Options) -> tf.Tensor:
    shared = _Shared.of(keys, values, rest, options)

    def step(
        chunk: tf.Tensor, places: tf.Tensor, examples: tf.Tensor, tokens: tf.Tensor
    ) -> tuple[tf.Tensor, list[Any]]:
        weights = tf.cast(shared.dropped(shared.weights(chunk, places, examples), tokens), values.dtype)
        return tf.concat([tf.matmul(weights, values), shared.apart(chunk)[1]], -1), []

    return shared.apart(_over_chunks(step, [queries], shared, [])[0])[0]


def _backward(
    queries: tf.Tensor, dy: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, *rest: tf.Tensor, options: _Options
) -> tuple[tf.Tensor, ...]:
    shared, scale = _Shared.of(keys, values, rest, options), _scale(keys)

    def step(
        chunk: tf.Tensor, dchunk: tf.Tensor, places: tf.Tensor, examples: tf.Tensor, tokens: tf.Tensor
    ) -> tuple[tf.Tensor, list[Any]]:
        weights = shared.weights(chunk, places, examples)
        kept = shared.dropped(weights, tokens)
        products = kept * wide(tf.matmul(dchunk, shared.turned_values))
        dlogits = products - weights * tf.reduce_sum(products, -1, keepdims=True)
        dscores = tf.cast(dlogits * scale, keys.dtype)
        chunk, by_distance = shared.apart(chunk)
        dqueries = tf.matmul(dscores, keys)
        terms = [tf.matmul(_turned(chunk), dscores), tf.matmul(_turned(dchunk), tf.cast(kept, keys.dtype))]
        if options.distances:
            of_queries, of_keys = map(
                functools.partial(_scattered, dlogits), shared.distance_places(places), (by_distance, shared.table)
            )
            dqueries = tf.concat([dqueries, tf.cast(of_queries, keys.dtype)], -1)
            terms.append(of_keys)
        elif shared.table is not None:
            by_pair, buckets = tf.transpose(dlogits, [0, 2, 3, 1]), _buckets(shared.offsets(places))
            terms.append(tf.transpose(tf.unsorted_segment_sum(by_pair, buckets, shared.table.shape.as_list()[1])))
        return dqueries, terms

    zeros = [tf.zeros(x.shape) for x in (shared.turned_keys, shared.turned_values, shared.table) if x is not None]
    dqueries, (dkeys, dvalues, *dtable) = _over_chunks(step, [queries, dy], shared, zeros)
    if options.distances:
        dtable = [tf.cast(dtable[0], keys.dtype)]
    return dqueries, *(tf.cast(_turned(x), keys.dtype) for x in (dkeys, dvalues)), *dtable


def _long_attention(*slices: tf.Tensor, compute: Callable[..., Any], options: _Options) -> Any:
    """The loop is in a function of its own, which every backend can call, even from inside another loop."""
    if not options.distances:
        return fused(compute, *slices, options=options)
    by_distance, queries, *rest = slices
    width, states = queries.shape.as_list()[-1], tf.concat([queries, by_distance], -1)
    results = fused(compute, states, *rest, options=options)
    return results if compute is _forward else (results[0][..., width:], results[0][..., :width], *results[1:])


def long_attention(
    queries: mtf.Tensor,
    keys: mtf.Tensor,
    values: mtf.Tensor,
    pairs: Pairs,
    reach: Reach,
    table: mtf.Tensor | None,
    distances: DistanceScores | None,
    rate: float,
    seeds: Sequence[mtf.Tensor],
    scores_a_chunk: int,
) -> mtf.Tensor:
    """Returns what the `queries` attend to. The first three arguments are [batch, heads, length, width].

    `table` has each head's bias for each bucket of distances. With `seeds`, weights are dropped as `dropout` would.
    """
    beside, tables = [], [table] if table else []
    if distances:
        beside, tables = [distances.of_queries], [distances.of_keys]
        distances = distances._replace(of_queries=None, of_keys=None)
    rest = [keys, values, *pairs, *tables, *seeds]
    how: dict[str, Any] = {"whole": keys.shape.dims[2:], "starts": keys.shape.dims[1:2], "fuse": False}
    how["options"] = _Options(reach, rate if seeds else 0.0, bool(tables), scores_a_chunk, distances)
    trained = [*beside, queries, keys, values, *tables]
    flops = 4 * queries.size * keys.shape.dims[2].size
    (y,) = kernel(_long_attention, [*beside, queries, *rest], [like(queries)], compute=_forward, flops=flops, **how)

    def gradient(dy: mtf.Tensor) -> list[mtf.Tensor]:
        inputs, outputs = [*beside, queries, dy, *rest], list(map(like, trained))
        return kernel(_long_attention, inputs, outputs, compute=_backward, flops=2 * flops, **how)

    return with_gradient(y, trained, gradient)
