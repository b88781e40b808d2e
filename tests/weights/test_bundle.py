"""TensorFlow reads the checkpoints that we write, and we read those that it writes."""

import itertools
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy
from numpy.testing import assert_array_equal

from mtf_bert import UserError
from mtf_bert.compat import tf
from mtf_bert.families.stored import Stored
from mtf_bert.weights.bundle import Part, data_path, write_checkpoint, write_data, write_index
from mtf_bert.weights.checkpoint import Checkpoint, is_whole
from mtf_bert.xla.portable import index_of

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


@st.composite
def _tilings(draw):
    """Gives a tensor, regions that tile it, and any one region of it. Long axes need keys of several bytes."""
    shape = draw(st.sampled_from([(5,), (70, 3), (2, 9000), (4, 3, 6)]))
    edges = [sorted({0, size, *draw(st.sets(st.integers(0, size), max_size=2))}) for size in shape]
    tiles = itertools.product(*([*itertools.starmap(range, itertools.pairwise(each))] for each in edges))
    wanted = [range(*sorted(draw(st.tuples(st.integers(0, size), st.integers(0, size))))) for size in shape]
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape), list(tiles), wanted


def _at(whole, region):
    return whole[index_of(region, [*map(range, whole.shape)])]


@given(_tilings())
def test_slices_from_several_writers_are_one_tensor(tiling):
    whole, tiles, wanted = tiling
    parts = [Part("a/w", whole.shape, [each.start for each in tile], _at(whole, tile).copy) for tile in tiles]
    write_index("model", [write_data(data_path("model", n, 3), parts[n::3]) for n in range(3)])
    assert_array_equal(tf.train.load_variable("model", "a/w"), whole, strict=True)
    assert_array_equal(Checkpoint("model").read("a/w", wanted), _at(whole, wanted), strict=True)


@given(_tilings())
def test_tensorflows_slices_are_read(tiling):
    whole, tiles, wanted = tiling

    def spec(tile):
        extents = ("-" if len(x) == size else f"{x.start},{len(x)}" for x, size in zip(tile, whole.shape, strict=True))
        return f"{' '.join(map(str, whole.shape))} {':'.join(extents)}"

    names = [f"a/long/shared/beginning/{n}" for n in range(40)]  # which TensorFlow stores only once
    tensors = [*(_at(whole, tile) for tile in tiles), *map(np.int64, range(40))]
    given = {"tensor_names": ["w"] * len(tiles) + names, "shape_and_slices": [*map(spec, tiles), *[""] * 40]}
    tf.raw_ops.SaveV2(prefix="./model", tensors=tensors, **given)
    checkpoint = Checkpoint("model")
    assert checkpoint.shapes == {"w": whole.shape} | dict.fromkeys(names, ())
    assert_array_equal(checkpoint.read("w", wanted), _at(whole, wanted), strict=True)
    assert [checkpoint.read(name) for name in names] == list(range(40))


def _write_halves():
    halves = [Part("w", (2, 4), (n, 0), np.full((1, 4), n, np.float32).copy) for n in range(2)]
    write_index("model", [write_data(data_path("model", n, 2), [halves[n]]) for n in range(2)])


def test_only_the_slices_that_are_needed_are_read():
    _write_halves()
    Path(data_path("model", 0, 2)).unlink()
    assert Checkpoint("model").read("w", [range(1, 2), range(4)]).tolist() == [[1] * 4]
    assert [is_whole("model", reader, 2) for reader in range(2)] == [False, True]
    with pytest.raises(UserError, match="data-00000-of-00002 is missing"):
        Checkpoint("model").read("w")


@given(st.sampled_from(["model.index", "model.data-00001-of-00002"]), st.booleans(), st.data())
def test_damage_is_never_read_as_other_values(name, is_cut, data):
    _write_halves()
    content = bytearray(Path(name).read_bytes())
    place = data.draw(st.integers(0, len(content) - 1))
    content[place] ^= data.draw(st.integers(1, 255))
    Path(name).write_bytes(content[:place] if is_cut else content)
    if is_whole("model"):  # the index has padding
        assert name == "model.index" and Checkpoint("model").read("w").tolist() == [[0] * 4, [1] * 4]
