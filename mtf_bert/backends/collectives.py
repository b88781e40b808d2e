"""All-reduce over placed tensors."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from mtf_bert.compat import mtf, tf
from mtf_bert.compat.internals import has_pending_allreduce
from mtf_bert.ops.kernel import sum_in_order

_SMALLEST_SCATTERED = 1024  # below this many values, latency outweighs bandwidth


def same_device(a: str, b: str) -> bool:
    """An empty name lets TensorFlow choose, and so goes with any other."""
    return not a or not b or tf.DeviceSpec.from_string(a) == tf.DeviceSpec.from_string(b)


def add_before_reducing(mesh_impl: mtf.MeshImpl, function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """The sum of two tensors that owe the same all-reduce, which then owes it once. None for all else."""
    if (
        function is not tf.add
        or not all(map(has_pending_allreduce, inputs))
        or inputs[0].mesh_axes != inputs[1].mesh_axes
    ):
        return None
    partial = mesh_impl.slicewise(tf.add, *(each.laid_out_input for each in inputs))
    return mtf.LazyAllreduceSum(mesh_impl, partial, inputs[0].mesh_axes)


def _reduce_on(device: str, values: list[tf.Tensor], reduction: str) -> tf.Tensor:
    if len(values) == 1:
        return values[0]
    with tf.device(device):
        if reduction == "SUM":
            return sum_in_order(*values)
        return functools.reduce({"MAX": tf.maximum, "MIN": tf.minimum}[reduction], values)


def allreduce(slices: list[tf.Tensor], devices: list[str], reduction: str) -> list[tf.Tensor]:
    """Reduce within each device, then between devices by reduce-scatter and gather.

    Each device reduces one share of the values, so each sends and receives the same amount: under twice the tensor.
    All devices end with the same bits, which keeps their copies of a variable equal.
    """
    by_device: dict[str, list[tf.Tensor]] = {}
    for device, value in zip(devices, slices, strict=True):
        by_device.setdefault(device, []).append(value)
    local = {device: _reduce_on(device, values, reduction) for device, values in by_device.items()}

    shape = slices[0].shape.as_list()
    size, count = math.prod(shape), len(local)
    if count == 1 or size < max(_SMALLEST_SCATTERED, count):
        return [_reduce_on(devices[0], list(local.values()), reduction)] * len(devices)

    share_sizes = [size // count + (i < size % count) for i in range(count)]
    shares = []
    for device, value in local.items():
        with tf.device(device):
            shares.append(tf.split(tf.reshape(value, [size]), share_sizes))
    reduced = [_reduce_on(device, [each[i] for each in shares], reduction) for i, device in enumerate(local)]
    whole = {}
    for device in local:
        with tf.device(device):
            whole[device] = tf.reshape(tf.concat(reduced, 0), shape)
    return [whole[device] for device in devices]
