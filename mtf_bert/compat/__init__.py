"""Mesh-TensorFlow and Estimator, importable on today's TensorFlow. The only user of private TensorFlow modules.

`tf` is `tensorflow.compat.v1` with `tf.estimator` attached, and with Keras 2 as `tf.keras` whatever the user's own is.
Eager mode stays as it was: build inside a `tf.Graph`.
"""

from typing import Any

from mtf_bert.compat import repairs

tf: Any
tf2: Any
mtf: Any
tf, tf2, mtf = repairs.load()

__all__ = ["mtf", "tf"]
