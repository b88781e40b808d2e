"""A loop over chunks of rows, for kernels whose intermediate values would grow with the square of their input."""

from collections.abc import Callable, Sequence
from typing import Any

from mtf_bert.compat import tf, tf2
from mtf_bert.ops.kernel import wide

ChunkStep = Callable[..., tuple[tf.Tensor, list[tf.Tensor]]]


def _in_chunks(x: tf.Tensor, axis: int, size: int) -> tf.Tensor:
    """Pads `axis` with zeros to a multiple of `size`, and stacks its chunks along a new first axis."""
    shape = x.shape.as_list()
    x = tf.pad(x, [(0, -shape[axis] % size if n == axis else 0) for n in range(len(shape))])
    x = tf.reshape(x, [*shape[:axis], -1, size, *shape[axis + 1 :]])
    return tf.transpose(x, [axis, *(n for n in range(len(shape) + 1) if n != axis)])


def over_chunks(
    step: ChunkStep, inputs: Sequence[tuple[tf.Tensor, int]], size: int, sums: list[tf.Tensor]
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """Calls `step` on each chunk of the `inputs`, which each come with the axis to cut.

    It returns a chunk of the result, with the shape and type of the first input's, and terms to add to the float32
    `sums`. Call this inside `fused`, which every backend can run, even from inside another loop.
    """
    first, axis = inputs[0]
    shape = first.shape.as_list()
    if size >= shape[axis]:
        result, terms = step(*(x for x, _ in inputs))
        return result, [total + wide(term) for total, term in zip(sums, terms, strict=True)]

    stacks = [_in_chunks(x, along, size) for x, along in inputs]
    count, *chunk_shape = stacks[0].shape.as_list()

    def body(turn: tf.Tensor, results: Any, totals: list[tf.Tensor]) -> tuple[Any, ...]:
        result, terms = step(*(tf.gather(x, turn) for x in stacks))
        totals = [total + wide(term) for total, term in zip(totals, terms, strict=True)]
        return turn + 1, results.write(turn, result), totals

    start = (0, tf2.TensorArray(first.dtype, count, element_shape=chunk_shape), sums)
    _, results, sums = tf2.while_loop(
        lambda turn, *_: turn < count, body, start, parallel_iterations=1, maximum_iterations=count
    )
    joined = tf.transpose(results.stack(), [*range(1, axis + 1), 0, *range(axis + 1, len(shape) + 1)])
    joined = tf.reshape(joined, [*shape[:axis], count * size, *shape[axis + 1 :]])
    return tf.slice(joined, [0] * len(shape), shape), sums
