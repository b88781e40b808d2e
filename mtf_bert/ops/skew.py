"""Turns scores by token and offset into scores by pair of tokens, with reshapes alone (Huang et al., 2018)."""

from mtf_bert.compat import mtf, tf
from mtf_bert.ops.kernel import kernel, like, with_gradient


def _columns(x: tf.Tensor, first: tf.Tensor, count: int) -> tf.Tensor:
    *leading, width = x.shape.as_list()
    return x if count == width else tf.slice(x, [*(0 for _ in leading), first], [*leading, count])


def _padded(x: tf.Tensor, before: int, after: int) -> tf.Tensor:
    return tf.pad(x, [*((0, 0) for _ in x.shape.as_list()[1:]), (before, after)])


def _skew(x: tf.Tensor, row_start: tf.Tensor, column_start: tf.Tensor, *, columns: int) -> tf.Tensor:
    """Rows that are read one value shorter than they are stored each start one further to the left."""
    *leading, rows, offsets = x.shape.as_list()
    width = rows + columns
    flat = tf.reshape(_columns(x, column_start - row_start + offsets // 2 - rows, width), [*leading, rows * width])
    shorter = tf.reshape(flat[..., rows - 1 : rows * width - 1], [*leading, rows, width - 1])
    return shorter[..., :columns]


def _unskew(dy: tf.Tensor, row_start: tf.Tensor, column_start: tf.Tensor, *, offsets: int) -> tf.Tensor:
    *leading, rows, columns = dy.shape.as_list()
    width = rows + columns
    flat = tf.reshape(_padded(dy, 0, rows - 1), [*leading, rows * (width - 1)])
    window, margin = tf.reshape(_padded(flat, rows - 1, 1), [*leading, rows, width]), offsets - width
    first = column_start - row_start + offsets // 2 - rows
    return _columns(_padded(window, margin, margin), margin - first, offsets)


def skewed(x: mtf.Tensor, others: mtf.Dimension, other_parts: int) -> mtf.Tensor:
    """Returns y[..., i, j] = x[..., i, j - i + length - 1]. The last dimension of `x` is twice the length.

    `others` is the dimension of j, which the layout cuts into `other_parts`.
    """
    *_, own, offsets = x.shape.dims
    output, starts = (x.shape - offsets + others, x.dtype), [own, others]
    (y,) = kernel(_skew, [x], [output], starts=starts, columns=others.size // other_parts)
    return with_gradient(y, [x], lambda dy: kernel(_unskew, [dy], [like(x)], starts=starts, offsets=offsets.size))
