"""Tells a step whose loss or gradient norm is far above those of recent steps.

The range comes from medians, which earlier spikes do not widen. The recent values are variables of the graph, so every
backend decides alike, and a checkpoint has them.
"""

from mtf_bert.compat import mtf, tf
from mtf_bert.ops.kernel import kernel, like
from mtf_bert.ops.variables import state

DEVIATIONS = 6.0
RECENT_STEPS, FEWEST_STEPS = 100, 30
MOST_IN_A_ROW = 5
LEAST_DEVIATIONS = (0.01, 0.1)
"""Of the loss, as a share of it, and of the norm's logarithm. In a very even run, any ripple would be a spike."""

_DEVIATION_OVER_MEDIAN = 1.4826  # for normally distributed values
_LARGEST = 3e38


def _medians(values: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Returns the median of the first `count` values of each row. Counting needs no sort, which is slow to compile."""
    values = tf.where_v2(tf.range(RECENT_STEPS, dtype=tf.float32) < count, values, _LARGEST)
    ranks = tf.reduce_sum(tf.cast(values[:, None, :] <= values[:, :, None], tf.float32), 2)
    return tf.reduce_min(tf.where_v2(2 * ranks >= count, values, _LARGEST), 1)


def _judged(
    recent: tf.Tensor, count: tf.Tensor, in_a_row: tf.Tensor, loss: tf.Tensor, norm: tf.Tensor
) -> tuple[tf.Tensor, ...]:
    """Returns 1 for a spike or else 0, and the next values of the first three. `recent` has the newest step first."""
    values, usual = tf.stack([loss, tf.log(tf.maximum(norm, 1e-30))]), _medians(recent, count)
    deviations = _DEVIATION_OVER_MEDIAN * _medians(tf.abs(recent - usual[:, None]), count)
    least = tf.stack([LEAST_DEVIATIONS[0] * tf.abs(usual[0]), LEAST_DEVIATIONS[1]])
    is_finite = tf.is_finite(loss) & tf.is_finite(norm)
    is_far = tf.reduce_any(values > usual + DEVIATIONS * tf.maximum(deviations, least)) & (count >= FEWEST_STEPS)
    is_spike = tf.cast(is_finite & is_far & (in_a_row < MOST_IN_A_ROW), tf.float32)

    # A rise that lasts is the new level, as after a change of data, so the range is measured again from it.
    new_count = tf.where_v2(is_far & (in_a_row >= MOST_IN_A_ROW), 1.0, tf.minimum(count + 1, RECENT_STEPS))
    return (
        is_spike,
        tf.where_v2(is_finite, tf.concat([values[:, None], recent[:, :-1]], 1), recent),
        tf.where_v2(is_finite, new_count, count),
        (in_a_row + 1) * is_spike,
    )


def find_spike(loss: mtf.Tensor, norm: mtf.Tensor) -> tuple[mtf.Tensor, mtf.Operation]:
    """Returns 1 if this step is a spike or else 0, and the operation that remembers it."""
    window = [mtf.Dimension("loss_and_norm", 2), mtf.Dimension("recent_steps", RECENT_STEPS)]
    shapes: dict[str, list[mtf.Dimension]] = {"recent": window, "count": [], "in_a_row": []}
    present = [state(loss.mesh, f"optimizer/spikes/{x}", dims, tf.zeros_initializer()) for x, dims in shapes.items()]
    is_spike, *following = kernel(_judged, [*present, loss, norm], [like(norm), *map(like, present)], fuse=False)
    return is_spike, mtf.Assign([each.operation for each in present], following)
