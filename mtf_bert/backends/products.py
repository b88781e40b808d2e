"""Einsums on a CPU, each by the kernel that is quickest for its kind."""

import contextlib
import functools
import math
import os
from collections.abc import Sequence

from mtf_bert.compat import stablehlo, tf
from mtf_bert.hardware.this_machine import cpu_features

_FEWEST_MULTIPLICATIONS = 1 << 27  # a smaller product would not win back the graph's extra nodes
_LEAST_WIDE_SIDE = 384


@functools.cache
def _has_bfloat16_instructions() -> bool:
    return any("_bf16" in feature for feature in cpu_features())


@functools.cache
def _has_only_avx2() -> bool:
    return "avx2" in cpu_features() and "avx512f" not in cpu_features()


def _eigen_sums_quicker(x: tf.Tensor, y: tf.Tensor) -> bool:
    """Eigen shares out the long sum of a weight's gradient. With AVX2, oneDNN is a tenth quicker on wide layers."""
    is_wide = min(x.shape.as_list() + y.shape.as_list()) >= _LEAST_WIDE_SIDE
    return x.dtype == tf.float32 and not (is_wide and _has_only_avx2())


def multiplies_bfloat16(device: str) -> bool:
    """Only oneDNN uses the instructions; Eigen's einsum is 50 times slower. A worker's CPU and settings are unknown."""
    uses_onednn = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "1").lower() not in {"0", "false"}
    return not tf.DeviceSpec.from_string(device).job and uses_onednn and _has_bfloat16_instructions()


def _once_all_are_ready(operands: Sequence[tf.Tensor]) -> contextlib.AbstractContextManager[None]:
    """A gradient's copy of an activation would otherwise be made in the forward pass, and held until it is used."""
    return tf.control_dependencies(operands)


def _as_matrix(x: tf.Tensor, letters: str, rows: str, columns: str) -> tuple[tf.Tensor, bool]:
    """`x` as [rows, columns]; or, where that saves a copy, as its transpose and True."""
    is_transposed = letters == columns + rows != rows + columns
    first, second = (columns, rows) if is_transposed else (rows, columns)
    sizes = dict(zip(letters, x.shape.as_list(), strict=True))
    if letters != first + second:
        x = tf.transpose(x, [letters.index(each) for each in first + second])
    return tf.reshape(x, [math.prod(sizes[each] for each in part) for part in (first, second)]), is_transposed


def _quickest_einsum(equation: str, *operands: tf.Tensor) -> tf.Tensor:
    """oneDNN's einsum is the quickest on attention's small matrices, and half as quick as others on wide layers."""
    inputs, output = equation.split("->")
    if len(operands) != 2:
        return tf.einsum(equation, *operands)
    (x, y), (left, right) = operands, inputs.split(",")
    sizes = dict(zip(left + right, x.shape.as_list() + y.shape.as_list(), strict=True))
    summed = "".join(each for each in left if each in right)
    is_one_product = summed and output and {*left} ^ {*right} == {*output}
    if not is_one_product or math.prod(sizes.values()) < _FEWEST_MULTIPLICATIONS:
        return tf.einsum(equation, x, y)

    if output[0] in right:
        (x, left), (y, right) = (y, right), (x, left)
    rows, columns = ("".join(each for each in letters if each not in summed) for letters in (left, right))
    with _once_all_are_ready(operands):
        (x, adj_x), (y, adj_y) = _as_matrix(x, left, rows, summed), _as_matrix(y, right, summed, columns)
    if adj_x and _eigen_sums_quicker(x, y):  # oneDNN does not take this operation over
        result = tf.raw_ops.BatchMatMulV3(x=x, y=y, Tout=x.dtype, adj_x=True, adj_y=adj_y)
    else:
        result = tf.matmul(x, y, transpose_a=adj_x, transpose_b=adj_y)
    made = rows + columns
    result = tf.reshape(result, [sizes[each] for each in made])
    return result if made == output else tf.transpose(result, [made.index(each) for each in output])


def cpu_einsum(device: str, equation: str, *operands: tf.Tensor) -> tf.Tensor:
    dtype = operands[0].dtype
    if dtype == tf.float32 or (dtype == tf.bfloat16 and multiplies_bfloat16(device)):
        return _quickest_einsum(equation, *operands)
    if dtype in (tf.float16, tf.bfloat16):  # many times faster, widened
        with _once_all_are_ready(operands):
            widened = [tf.cast(x, tf.float32) for x in operands]
        return tf.cast(_quickest_einsum(equation, *widened), dtype)
    return tf.einsum(equation, *operands)


def compiled_cpu_einsum(equation: str, *operands: tf.Tensor) -> tf.Tensor:
    """XLA's quick CPU matmul sums only along its left operand's last axis, and so may copy that operand, transposed."""
    inputs, output = equation.split("->")
    if len(operands) != 2 or not all(x.shape.rank for x in operands):
        return tf.einsum(equation, *operands)
    (x, y), (left, right) = operands, inputs.split(",")
    shared = {*left} & {*right}
    if next((each for each in output if each not in shared), left[0]) not in left:
        (x, left), (y, right) = (y, right), (x, left)  # XLA would fold the result's transpose into a slower matmul
    is_copied = left[-1] in output and not shared & {*output}
    if not is_copied or x.shape.num_elements() <= y.shape.num_elements():
        return tf.einsum(f"{left},{right}->{output}", x, y)
    # This is a weight's gradient. Transposing the smaller operand and the result moves less.
    made = "".join(each for each in right + left if each in output)
    (product,) = stablehlo.barrier(tf.einsum(f"{right},{left}->{made}", y, x))
    return tf.transpose(product, [made.index(each) for each in output])
