"""The learning rate at a step."""

from mtf_bert.compat import tf


def learning_rate_at(step: tf.Tensor, peak: float, num_train_steps: int, num_warmup_steps: int) -> tf.Tensor:
    """Rises in a line to `peak`, then falls in a line to zero. `step` counts the updates already made."""
    step = tf.cast(step, tf.float32)
    rising = (step + 1) / max(num_warmup_steps, 1)
    falling = (num_train_steps - step) / max(num_train_steps - num_warmup_steps, 1)
    return peak * tf.where_v2(step < num_warmup_steps, rising, tf.maximum(falling, 0.0))
