"""Reads TensorFlow checkpoints, one tensor at a time."""

import functools
import re

import numpy as np

from mtf_bert.compat import tf
from mtf_bert.messages import UserError
from mtf_bert.weights.source import Stored

_TRAINING_STATE = re.compile(r"^global_step$|^optimizer/|/adam_[mv]$")


def checkpoint_weights(prefix: str) -> dict[str, Stored]:
    """Without the step and the optimizer's state."""

    def damaged(error: Exception) -> UserError:
        return UserError(f"the checkpoint {prefix} is damaged ({str(error).splitlines()[0]}). Copy it again.")

    def read(name: str) -> np.ndarray:
        try:
            return reader.get_tensor(name)
        except (tf.errors.OpError, RuntimeError, IndexError) as error:
            raise damaged(error) from None

    try:
        reader = tf.train.load_checkpoint(prefix)
    except (tf.errors.OpError, RuntimeError, IndexError) as error:
        raise damaged(error) from None
    return {
        name: Stored(tuple(shape), functools.partial(read, name))
        for name, shape in reader.get_variable_to_shape_map().items()
        if not _TRAINING_STATE.search(name)
    }
