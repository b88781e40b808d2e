"""Reads and writes TensorFlow checkpoints, one tensor at a time."""

import functools
import re
from collections.abc import Mapping

import numpy as np

from mtf_bert.compat import internals, tf
from mtf_bert.messages import UserError
from mtf_bert.weights.source import Stored, shards

_TRAINING_STATE = re.compile(r"^global_step$|^optimizer/|/(adam_[mv]|Adam(_1)?)$|_slot_(m|v|vr|vc)$|^beta\d_power$")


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
        reader = tf.train.NewCheckpointReader(prefix)
    except (tf.errors.OpError, RuntimeError, IndexError) as error:
        raise damaged(error) from None
    return {
        name: Stored(tuple(shape), functools.partial(read, name))
        for name, shape in reader.get_variable_to_shape_map().items()
        if not _TRAINING_STATE.search(name)
    }


def write_checkpoint(prefix: str, tensors: Mapping[str, Stored]) -> None:
    parts: list[str] = []
    with internals.eager_mode(), tf.device("/device:CPU:0"):
        for shard in shards(tensors):
            parts.append(f"{prefix}-parts/{len(parts)}")
            values = [tf.convert_to_tensor(stored.read()) for stored in shard.values()]
            tf.raw_ops.SaveV2(
                prefix=parts[-1], tensor_names=list(shard), shape_and_slices=[""] * len(shard), tensors=values
            )
        tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix=prefix)
