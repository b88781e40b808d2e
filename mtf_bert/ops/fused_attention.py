"""Attention by cuDNN, which stores no scores.

Keys go to the kernel in an order of ours, which attention's result does not depend on. Real keys come first, so a
length says any mask. With dropout they are also shuffled: the kernel's masks depend only on a constant and a count of
its calls, and would be the same on every device and after every resume.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mtf_bert.compat import mtf, stablehlo, tf
from mtf_bert.ops.bias import bias_gradient
from mtf_bert.ops.kernel import aligned, kernel, like, with_gradient
from mtf_bert.ops.random import random_bits
from mtf_bert.xla import cudnn

CALLS = "mtf_bert_cudnn_calls"
"""The collection of a graph that lists each `cudnn.Attention` in it."""


class KeyOrder(NamedTuple):
    """Each is [*rows, keys]. With dropout it differs between processors, whatever its dimensions say."""

    sources: mtf.Tensor
    """For each place in the kernel's order, the key that goes there."""
    places: mtf.Tensor
    """For each key, its place."""
    mask: mtf.Tensor


def _order(mask: tf.Tensor, numbers: tf.Tensor, *seeds_and_starts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    ranks = tf.zeros(mask.shape, tf.int32)
    if seeds_and_starts:
        step, salt, *starts = seeds_and_starts
        ranks = tf.cast(tf.bitwise.right_shift(random_bits(step, salt, [numbers, *starts]), np.uint32(2)), tf.int32)
    sources = tf.argsort(tf.where_v2(mask > 0, ranks, 1 << 30), stable=True)
    return sources, tf.argsort(sources)


def key_order(mask: mtf.Tensor, numbers: mtf.Tensor, splits: tuple[mtf.Dimension, ...], *seeds: mtf.Tensor) -> KeyOrder:
    """`numbers` tells the step's tokens apart, and the `splits` tell apart processors that hold the same keys."""
    outputs, starts = [(mask.shape, tf.int32)] * 2, splits if seeds else ()
    sources, places = kernel(_order, [mask, numbers, *seeds], outputs, starts=starts)
    return KeyOrder(sources, places, mask)


def _moved(x: tf.Tensor, source: int, destination: int) -> tf.Tensor:
    axes = list(range(x.shape.rank))
    axis = axes.pop(source)
    axes.insert(destination % x.shape.rank, axis)
    return tf.transpose(x, axes)


def _taken(x: tf.Tensor, order: tf.Tensor, axis: int) -> tf.Tensor:
    return tf.gather(x, order, axis=axis % x.shape.rank, batch_dims=order.shape.rank - 1)


def _reordered(x: tf.Tensor, order: tf.Tensor) -> tf.Tensor:
    """Reorders the keys of [*rows, keys, heads, width]. As whole rows of one table, they move in one kernel."""
    *rows, keys = order.shape.as_list()
    firsts = tf.reshape(tf.range(math.prod(rows)) * keys, [*rows, 1])
    return tf.gather(tf.reshape(x, [-1, *x.shape.as_list()[-2:]]), order + firsts)


def _summed_bias(*parts: tf.Tensor, axes: tuple[tuple[int, ...], ...], rank: int, dtype: tf.DType) -> tf.Tensor:
    total = sum(aligned(part, along, rank) for part, along in zip(parts, axes, strict=False))
    total = tf.cast(tf.maximum(total, cudnn.HIDDEN), dtype)
    return _taken(total, parts[-1], -1) if len(parts) > len(axes) else total


def _in_own_order(dy: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    return _taken(dy, places, -1)


def kernel_bias(
    dims: tuple[mtf.Dimension, ...], dtype: tf.DType, order: KeyOrder | None, *parts: mtf.Tensor
) -> mtf.Tensor:
    """Adds up the `parts` as one bias for the kernel, of [*rows, queries, keys] or [*rows, heads, queries, keys]."""
    axes = tuple(tuple(map(dims.index, part.shape.dims)) for part in parts)
    inputs = [*parts, order.sources] if order else parts
    (bias,) = kernel(_summed_bias, inputs, [(dims, dtype)], axes=axes, rank=len(dims), dtype=dtype)

    def gradient(dy: mtf.Tensor) -> list[mtf.Tensor]:
        if order:
            (dy,) = kernel(_in_own_order, [dy, order.places], [like(dy)])
        return [bias_gradient(dy, part) for part in parts]

    return with_gradient(bias, parts, gradient)


class _Options(NamedTuple):
    has_bias: bool
    trains_bias: bool
    rate: float
    seed: int


def _call(
    queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, hiding: tf.Tensor, options: _Options
) -> tuple[cudnn.Attention, list[tf.Tensor]]:
    """Returns the kernel's description and its forward arguments. `hiding` is the bias, or else the keys' mask."""
    *leading, length, heads, width = queries.shape.as_list()
    rows, memory = math.prod(leading), keys.shape.as_list()[-3]
    bias_heads = (heads if options.trains_bias else 1) if options.has_bias else 0
    call = cudnn.Attention(rows, length, memory, heads, width, queries.dtype.name, bias_heads, *options[1:])
    if options.has_bias:
        return call, [queries, keys, values, hiding]
    # Every query attends, so that the whole output is written. A row of padding alone sees its first key.
    lengths = tf.maximum(tf.reduce_sum(tf.cast(hiding > 0, tf.int32), -1), 1)
    return call, [queries, keys, values, tf.fill([rows], length), lengths]


def _apply(function: cudnn.Function, arguments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    shaped = [tf.reshape(x, each.shape) for x, each in zip(arguments, function.arguments, strict=True)]
    return stablehlo.call(f"module {{ {function.text('main', 'public')} }}", shaped, function.results)


def _arranged(x: tf.Tensor, *sources: tf.Tensor) -> tf.Tensor:
    x = _moved(x, 1, -2)
    return _reordered(x, *sources) if sources else x


def _forward(*slices: tf.Tensor, options: _Options) -> tuple[tf.Tensor, tf.Tensor]:
    queries, keys, values, hiding = slices
    call, arguments = _call(queries, keys, values, hiding, options)
    tf.add_to_collection(CALLS, call)
    output, statistics = _apply(call.forward(), arguments)
    *rows, length, heads, _ = queries.shape.as_list()
    return tf.reshape(output, queries.shape), tf.reshape(statistics, [*rows, heads, length])


def _backward(*slices: tf.Tensor, options: _Options) -> tuple[tf.Tensor, ...]:
    queries, keys, values, hiding, output, statistics, dy, *places = slices
    call, arguments = _call(queries, keys, values, hiding, options)
    dqueries, dkeys, dvalues, *dbias = _apply(call.backward(), [*arguments, output, statistics, _moved(dy, 1, -2)])

    def of_keys(dx: tf.Tensor) -> tf.Tensor:
        dx = tf.reshape(dx, keys.shape)
        dx = _reordered(dx, *places) if places else dx
        return dx if options.has_bias else tf.where_v2(hiding[..., None, None] > 0, dx, tf.zeros([], dx.dtype))

    states = [tf.reshape(dqueries, queries.shape), of_keys(dkeys), of_keys(dvalues)]
    return *(_moved(x, -2, 1) for x in states), *(tf.reshape(x, hiding.shape) for x in dbias)


def fused_attention(
    queries: mtf.Tensor,
    keys: mtf.Tensor,
    values: mtf.Tensor,
    order: KeyOrder | None,
    bias: mtf.Tensor | None,
    rate: float,
    seed: int,
) -> mtf.Tensor:
    """Returns what the `queries` attend to. The first three arguments are [batch, heads, ..., length, width].

    Keys are hidden by a `kernel_bias` in that `order`, or else by the order's mask. A bias for each head is trained.
    """
    batch, heads, *blocks, length, width = queries.shape.dims

    def arranged(x: mtf.Tensor, sources: Sequence[mtf.Tensor]) -> mtf.Tensor:
        return kernel(_arranged, [x, *sources], [([batch, *blocks, x.shape.dims[-2], heads, width], x.dtype)])[0]

    hiding = bias or (order and order.mask)
    assert hiding
    sources, places = ([order.sources], [order.places]) if order else ([], [])
    inputs = [arranged(queries, []), arranged(keys, sources), arranged(values, sources), hiding]
    trained = [queries, keys, values]
    if heads in hiding.shape.dims:
        trained.append(hiding)
    options = _Options(bias is not None, len(trained) > 3, rate, seed)
    flops, statistics = 4 * queries.size * keys.shape.dims[-2].size, ([batch, *blocks, heads, length], tf.float32)
    results = kernel(_forward, inputs, [like(inputs[0]), statistics], flops=flops, fuse=False, options=options)

    def gradient(dy: mtf.Tensor) -> list[mtf.Tensor]:
        outputs = list(map(like, trained))
        return kernel(
            _backward, [*inputs, *results, dy, *places], outputs, flops=2 * flops, fuse=False, options=options
        )

    return with_gradient(mtf.transpose(results[0], queries.shape), trained, gradient)
