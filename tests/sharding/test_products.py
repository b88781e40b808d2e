import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtf_bert.compat import tf
from mtf_bert.sharding import products

SIZES = dict(zip("abcdef", (2, 3, 4, 5, 1, 3), strict=True))


@pytest.fixture(autouse=True)
def _every_product_counts_as_large(monkeypatch):
    monkeypatch.setattr(products, "_FEWEST_MULTIPLICATIONS", 0)


@st.composite
def equations(draw):
    roles = {letter: draw(st.sampled_from(["xz", "yz", "xy", "xz", "yz", "xy", "xyz", "x", ""])) for letter in SIZES}
    x, y, z = ("".join(draw(st.permutations([k for k in roles if part in roles[k]]))) for part in "xyz")
    return f"{x},{y}->{z}"


def computed(equation, dtype):
    random = np.random.default_rng(0)
    operands = [random.integers(-2, 3, [SIZES[k] for k in each]) for each in equation.split("->")[0].split(",")]
    result = products.cpu_einsum(equation, *(tf.cast(tf.constant(x, tf.float32), dtype) for x in operands))
    assert result.dtype == dtype
    return tf.cast(result, tf.float32).numpy(), np.einsum(equation, *operands)


@given(equations())
def test_any_equation_gives_what_numpy_does(equation):
    np.testing.assert_array_equal(*computed(equation, tf.float32), strict=False)


@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16, tf.float16])
@pytest.mark.parametrize("equation", ["abc,cdf->adbf", "abc,adbf->cdf", "adbf,cdf->abc", "abc,dc->abd", "ab,bc,cd->ad"])
def test_the_products_of_a_dense_layer_and_its_gradients(equation, dtype):
    np.testing.assert_array_equal(*computed(equation, dtype), strict=False)
