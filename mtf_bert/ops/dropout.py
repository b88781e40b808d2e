"""Stateless randomness: a value's draw is a hash of the seed, the step, the operation and the value's index.

So nothing is stored for the backward pass, a resumed run draws what an unbroken one does, and slices agree.
"""

import math
import zlib
from dataclasses import dataclass
from typing import Any

from mtf_bert.compat import mtf, tf
from mtf_bert.ops.kernel import is_tpu, kernel, like, wide, with_gradient
from mtf_bert.ops.variables import logical_size


class _Step(mtf.Operation):
    """The global step, found when the graph is lowered. Without one, a fresh number for each run."""

    def __init__(self, mesh: mtf.Mesh) -> None:
        super().__init__([], mesh=mesh, name="step")
        self._outputs = [mtf.Tensor(self, mtf.Shape([]), tf.int32)]

    def lower(self, lowering: mtf.Lowering) -> None:
        mesh_impl, step = lowering.mesh_impl(self), tf.train.get_global_step()
        if step is not None:
            slices = mesh_impl.import_tf_tensor(self.outputs[0], tf.cast(step, tf.int32))
        elif is_tpu(mesh_impl):  # where each core would draw its own
            drawn = mesh_impl.random(mtf.Shape([]), tf.random.uniform, {"maxval": 2.0**24})
            slices = mesh_impl.slicewise(tf.cast, drawn, tf.int32)
        else:
            slices = mesh_impl.import_tf_tensor(self.outputs[0], tf.random.uniform([], 0, 2**31 - 1, tf.int32))
        lowering.set_tensor_lowering(self.outputs[0], slices)


@dataclass(frozen=True)
class RandomStream:
    seed: int
    step: mtf.Tensor

    @classmethod
    def of_global_step(cls, mesh: mtf.Mesh, seed: int) -> "RandomStream":
        return cls(seed, _Step(mesh).outputs[0])

    def key(self, name: str) -> list[mtf.Tensor]:
        """Scalars that set one operation's draws apart from all others."""
        mesh = self.step.mesh
        salt = zlib.crc32(f"{self.seed}/{mesh.graph.unique_name(name)}".encode()) >> 1
        return [self.step, mtf.constant(mesh, salt, dtype=tf.int32)]


def _unsigned(value: int) -> tf.Tensor:
    return tf.constant(value % 2**32, tf.uint32)


def _mix(x: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
    """Chris Wellons' lowbias32 integer hash, keyed between its two rounds."""

    def fold(value: tf.Tensor, shift: int) -> tf.Tensor:
        return tf.bitwise.bitwise_xor(value, tf.bitwise.right_shift(value, _unsigned(shift)))

    x = tf.bitwise.bitwise_xor(fold(x, 16) * _unsigned(0x7FEB352D), key)
    return fold(fold(x, 15) * _unsigned(0x846CA68B), 16)


def random_bits(shape: list[int], step: tf.Tensor, salt: tf.Tensor, starts: Any, sizes: tuple[int, ...]) -> tf.Tensor:
    """32 random bits for each value of the slice that has `shape` and lies at `starts` in a tensor of `sizes`."""
    step, salt = tf.cast(step, tf.uint32), tf.cast(salt, tf.uint32)
    key = _mix(step, _mix(salt, salt))
    index = _mix(salt, key)
    for axis, (length, start) in enumerate(zip(shape, starts, strict=True)):
        along = tf.cast(tf.range(length) + start, tf.uint32) * _unsigned(math.prod(sizes[axis + 1 :]))
        index = tf.expand_dims(index, -1) + along
    return _mix(index, key)


def _dropout(
    x: tf.Tensor, step: tf.Tensor, salt: tf.Tensor, *starts: tf.Tensor, rate: float, sizes: tuple[int, ...]
) -> tf.Tensor:
    kept = random_bits(x.shape.as_list(), step, salt, starts, sizes) >= _unsigned(int(rate * 2**32))
    return tf.cast(tf.where_v2(kept, wide(x) * (1 / (1 - rate)), 0.0), x.dtype)


def dropout(x: mtf.Tensor, rate: float, random: RandomStream | None) -> mtf.Tensor:
    """Zero a share `rate` of the values, and scale up the rest. Without a stream, as in evaluation, it does nothing."""
    if random is None or not rate:
        return x
    key = random.key("dropout")
    sizes = tuple(logical_size(dim) for dim in x.shape)

    def apply(value: mtf.Tensor) -> list[mtf.Tensor]:
        return kernel(_dropout, [value, *key], [like(x)], starts=x.shape.dims, rate=rate, sizes=sizes)

    return with_gradient(apply(x)[0], [x], apply)
