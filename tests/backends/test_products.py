from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtf_bert.backends import products
from mtf_bert.compat import tf

SIZES = dict(zip("abcdef", (2, 3, 4, 5, 1, 3), strict=True))
LOCAL, WORKER = "/device:CPU:0", "/job:worker/replica:0/task:1/device:CPU:0"


@pytest.fixture(autouse=True)
def _large_products_on_a_cpu_with_bfloat16(monkeypatch):
    monkeypatch.setattr(products, "_has_bfloat16_instructions", lambda: True)
    monkeypatch.setattr(products, "_FEWEST_MULTIPLICATIONS", 0)


@st.composite
def equations(draw):
    roles = {letter: draw(st.sampled_from(["xz", "yz", "xy", "xz", "yz", "xy", "xyz", "x", ""])) for letter in SIZES}
    x, y, z = ("".join(draw(st.permutations([k for k in roles if part in roles[k]]))) for part in "xyz")
    return f"{x},{y}->{z}"


def computed(equation, dtype, device=LOCAL):
    random = np.random.default_rng(0)
    operands = [random.integers(-2, 3, [SIZES[k] for k in each]) for each in equation.split("->")[0].split(",")]
    result = products.cpu_einsum(device, equation, *(tf.cast(tf.constant(x, tf.float32), dtype) for x in operands))
    assert result.dtype == dtype
    return tf.cast(result, tf.float32).numpy(), np.einsum(equation, *operands)


@given(equations())
def test_any_equation_gives_what_numpy_does(equation):
    np.testing.assert_array_equal(*computed(equation, tf.float32), strict=False)


@pytest.mark.parametrize("device", [LOCAL, WORKER])
@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16, tf.float16])
@pytest.mark.parametrize("equation", ["abc,cdf->adbf", "abc,adbf->cdf", "adbf,cdf->abc", "abc,dc->abd", "ab,bc,cd->ad"])
def test_the_products_of_a_dense_layer_and_its_gradients(equation, dtype, device):
    np.testing.assert_array_equal(*computed(equation, dtype, device), strict=False)


@pytest.mark.parametrize(
    ("device", "onednn", "has_instructions", "multiplied_in"),
    [
        (LOCAL, "1", True, tf.bfloat16),
        (LOCAL, "1", False, tf.float32),
        (LOCAL, "0", True, tf.float32),
        (LOCAL, "False", True, tf.float32),
        (WORKER, "1", True, tf.float32),
    ],
)
def test_bfloat16_is_widened_where_it_may_meet_a_slow_loop(
    device, onednn, has_instructions, multiplied_in, monkeypatch
):
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", onednn)
    monkeypatch.setattr(products, "_has_bfloat16_instructions", lambda: has_instructions)
    with tf.Graph().as_default() as graph:
        x = tf.placeholder(tf.bfloat16, [2, 3, 4])
        assert products.cpu_einsum(device, "hqk,hmk->hqm", x, x).dtype == tf.bfloat16
    assert [op.get_attr("T") for op in graph.get_operations() if op.type == "Einsum"] == [multiplied_in]


@given(equations())
def test_any_equation_that_is_ordered_for_xla_gives_what_numpy_does(equation):
    random = np.random.default_rng(0)
    operands = [random.integers(-2, 3, [SIZES[k] for k in each]) for each in equation.split("->")[0].split(",")]
    with mock.patch.object(products.stablehlo, "barrier", lambda *tensors: tensors):  # it has no kernel outside XLA
        found = products.compiled_cpu_einsum(equation, *(tf.constant(x, tf.float32) for x in operands))
    np.testing.assert_array_equal(found, np.einsum(equation, *operands))
