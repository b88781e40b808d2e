"""Finds a step where an earlier launch wrote it."""

import pickle
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from mtf_bert.compat import tf
from mtf_bert.graph.step_definition import StepDefinition
from mtf_bert.xla.cache import CacheEntry
from mtf_bert.xla.fingerprint import fingerprint
from mtf_bert.xla.tuning import users_flags

T = TypeVar("T")

_COMPILER_FLAGS = ("TF_XLA_FLAGS", "XLA_FLAGS")


def cached_step(write: Callable[..., T], definition: StepDefinition, batch: Mapping[str, Any], target: Any) -> T:
    """Returns `write(definition, batch, target)`, which must depend on nothing else but the source files.

    `batch` has, for each feature, anything with a whole batch's shape and type.
    """
    shapes = [(name, [*map(int, x.shape)], tf.as_dtype(x.dtype).name) for name, x in sorted(batch.items())]
    key = fingerprint(definition, shapes, target, [*map(users_flags, _COMPILER_FLAGS)])
    if key is None:
        return write(definition, batch, target)
    entry = CacheEntry("step", key)
    if stored := entry.read():
        return pickle.loads(stored)
    step = write(definition, batch, target)
    if fingerprint() is not None:  # a module that was edited meanwhile may have been imported since
        entry.write(pickle.dumps(step))
    return step
