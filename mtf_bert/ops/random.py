"""Stateless randomness: a value's draw is a hash of the seed, the step, the operation and the value's place.

So nothing is stored for the backward pass, a resumed run draws what an unbroken one does, and slices agree.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mtf_bert.compat import mtf, stablehlo, tf
from mtf_bert.ops.kernel import SliceFunction, aligned, axes_in, is_tpu, kernel, like, wide, with_gradient
from mtf_bert.ops.softmax import argmax

_STRIDES = (0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F, 0x165667B1)  # odd, and far from one another's multiples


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
    name: str
    step: mtf.Tensor

    @classmethod
    def of_global_step(cls, mesh: mtf.Mesh, seed: int) -> "RandomStream":
        return cls(f"{seed}/{mesh.graph.unique_name('random')}", _Step(mesh).outputs[0])

    def salt(self, name: str) -> int:
        """Returns a number that sets the draws for `name`, in the current variable scope, apart from all others."""
        return zlib.crc32(f"{self.name}/{tf.get_variable_scope().name}/{name}".encode()) >> 1

    def key(self, name: str) -> list[mtf.Tensor]:
        """Returns the step and the salt, as scalars."""
        return [self.step, mtf.constant(self.step.mesh, self.salt(name), dtype=tf.int32)]


def _unsigned(value: int) -> tf.Tensor:
    return tf.constant(value % 2**32, tf.uint32)


def _mix(x: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
    """Chris Wellons' lowbias32 integer hash, keyed between its two rounds."""

    def fold(value: tf.Tensor, shift: int) -> tf.Tensor:
        return tf.bitwise.bitwise_xor(value, tf.bitwise.right_shift(value, _unsigned(shift)))

    x = tf.bitwise.bitwise_xor(fold(x, 16) * _unsigned(0x7FEB352D), key)
    return fold(fold(x, 15) * _unsigned(0x846CA68B), 16)


def _random_bits(key: tf.Tensor, coordinates: Sequence[tf.Tensor]) -> tf.Tensor:
    """32 bits for each combination of the `coordinates`, which broadcast against one another."""
    index = key
    for coordinate, stride in zip(coordinates, _STRIDES, strict=False):
        index += tf.cast(coordinate, tf.uint32) * _unsigned(stride)
    return _mix(index, key)


def random_bits(step: tf.Tensor, salt: tf.Tensor, coordinates: Sequence[tf.Tensor]) -> tf.Tensor:
    salt = tf.cast(salt, tf.uint32)
    return _random_bits(_mix(tf.cast(step, tf.uint32), _mix(salt, salt)), coordinates)


def dropped(
    x: tf.Tensor, step: tf.Tensor, salt: tf.Tensor, *places: tf.Tensor, rate: float, axes: tuple[tuple[int, ...], ...]
) -> tf.Tensor:
    coordinates = [aligned(place, along, x.shape.rank) for place, along in zip(places, axes, strict=True)]
    kept = random_bits(step, salt, coordinates) >= _unsigned(int(rate * 2**32))
    return tf.cast(tf.where_v2(kept, wide(x) * (1 / (1 - rate)), 0.0), x.dtype)


def _dropped_again(x: tf.Tensor, step: tf.Tensor, *rest: tf.Tensor, **constants: Any) -> tf.Tensor:
    """XLA would see that this is the forward pass's mask, and store that."""
    return dropped(x, *stablehlo.barrier(step), *rest, **constants)


def dropout(
    x: mtf.Tensor, rate: float, random: RandomStream | None, name: str = "", places: Sequence[mtf.Tensor] = ()
) -> mtf.Tensor:
    """Zero a share `rate` of the values, and scale up the rest. Without a stream, as in evaluation, it does nothing.

    `places` stand in for the index along their dimensions, so that a token draws the same wherever it is computed.
    """
    if random is None or not rate:
        return x
    covered = {dim for place in places for dim in place.shape}
    places = [*places, *(mtf.range(x.mesh, dim, tf.int32) for dim in x.shape if dim not in covered)]
    inputs, axes = [*random.key(name), *places], tuple(axes_in(place, x) for place in places)

    def apply(value: mtf.Tensor, on_gpu: SliceFunction | None = None) -> list[mtf.Tensor]:
        return kernel(dropped, [value, *inputs], [like(x)], on_gpu=on_gpu, rate=rate, axes=axes)

    return with_gradient(apply(x)[0], [x], lambda dy: apply(dy, _dropped_again))


def _with_gumbel_noise(logits: tf.Tensor, seeds: tf.Tensor, start: tf.Tensor, *, temperature: float) -> tf.Tensor:
    bits = _random_bits(tf.cast(seeds, tf.uint32)[..., None], [tf.range(logits.shape.as_list()[-1]) + start])
    uniform = (wide(tf.bitwise.right_shift(bits, _unsigned(9))) + 0.5) * 2.0**-23
    return wide(logits) - temperature * tf.log(-tf.log(uniform))


def sample(logits: mtf.Tensor, seeds: mtf.Tensor, temperature: float) -> mtf.Tensor:
    """A draw from the softmax over the last dimension, for each seed. A split one is never gathered."""
    dim = logits.shape.dims[-1]
    output = (logits.shape, tf.float32)
    return argmax(kernel(_with_gumbel_noise, [logits, seeds], [output], starts=[dim], temperature=temperature)[0], dim)
