"""Reads TensorFlow checkpoints, one tensor at a time."""

import errno
import functools
import re

import numpy as np

from mtf_bert.compat import tf
from mtf_bert.families.stored import Stored
from mtf_bert.messages import UserError
from mtf_bert.storage.literal import literal_prefix

_TRAINING_STATE = re.compile(
    r"^(optimizer|running)/|/(adam_[mv]|muon_m|adafactor_[a-z]+|Adam(_1)?)$|_slot_(m|v|vr|vc)$|^beta\d_power$"
)
_OUT_OF_REACH = re.compile(r"Permission ?denied|Unavailable|Unauthenticated|Deadline ?exceeded|HTTP request", re.I)


def checkpoint_weights(prefix: str, with_state: bool = False) -> dict[str, Stored]:
    """Without the step and, unless it is asked for, the optimizer's state."""

    def damaged(error: Exception) -> UserError:
        if _OUT_OF_REACH.search(f"{type(error).__name__} {error}"):
            raise OSError(errno.EIO, str(error).splitlines()[0], prefix) from None
        return UserError(f"the checkpoint {prefix} is damaged ({str(error).splitlines()[0]}). Copy it again.")

    def read(name: str) -> np.ndarray:
        try:
            return reader.get_tensor(name)
        except (tf.errors.OpError, RuntimeError, IndexError) as error:
            raise damaged(error) from None

    try:
        reader = tf.train.NewCheckpointReader(literal_prefix(prefix))
    except (tf.errors.OpError, RuntimeError, IndexError) as error:
        raise damaged(error) from None
    return {
        name: Stored(tuple(shape), functools.partial(read, name))
        for name, shape in reader.get_variable_to_shape_map().items()
        if name != "global_step" and (with_state or not _TRAINING_STATE.search(name))
    }


def is_whole(prefix: str) -> bool:
    """Reads every tensor, which checks its checksum."""
    try:
        for stored in checkpoint_weights(prefix, with_state=True).values():
            stored.read()
    except UserError:
        return False
    return True
