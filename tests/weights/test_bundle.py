"""TensorFlow reads what our own checkpoint writer writes."""

import tracemalloc

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy
from numpy.testing import assert_array_equal

from mtf_bert.compat import tf
from mtf_bert.families.stored import Stored
from mtf_bert.weights.bundle import write_checkpoint

_ARRAYS = st_numpy.arrays(st.sampled_from(["float32", "int64"]), st_numpy.array_shapes(min_dims=0, min_side=0))


@given(st.dictionaries(st.from_regex(r"[a-z/_0-9é]{1,200}", fullmatch=True), _ARRAYS, min_size=1, max_size=30))
def test_every_tensor_comes_back(tensors):
    write_checkpoint("model", {name: Stored(x.T.shape, x.transpose) for name, x in tensors.items()})
    reader = tf.train.load_checkpoint("model")
    assert reader.get_variable_to_shape_map().keys() == tensors.keys()
    for name, expected in tensors.items():
        assert_array_equal(reader.get_tensor(name), expected.T, strict=True)


def test_one_tensor_is_held_at_a_time():
    size = 1 << 23
    tracemalloc.start()
    write_checkpoint("model", {f"w{n}": Stored((size,), lambda: np.ones(size, np.float32)) for n in range(3)})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * 4 * size and tf.train.load_variable("model", "w2").sum() == size
