"""Each tuned operation, and its gradient, against stock mtf on one device."""

import functools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mtf_bert import ops
from mtf_bert.compat import mtf, tf
from mtf_bert.ops import kernel
from tests.support.meshes import run, shared_mesh, stock_mesh, tensor

MESHES = {
    "one device": shared_mesh,
    "rows and last": lambda: shared_mesh("a:2,b:2", "batch:a,last:b"),
    "length, two devices": lambda: shared_mesh("a:4", "seq:a", devices=2),
    "stock": lambda: stock_mesh("a:2,b:2", "batch:a,last:b"),
}


def cases(mesh, tuned):
    draw = np.random.default_rng(0)
    x = tensor(mesh, 2 * draw.normal(size=(2, 4, 6)), "batch seq last")
    _, seq, last = x.shape.dims
    scale, bias = (tensor(mesh, draw.normal(size=6), "last") for _ in range(2))
    mask = tensor(mesh, draw.normal(size=(6, 2)), "last batch")
    table = tensor(mesh, draw.normal(size=(6, 3)), "last width")
    ids = tensor(mesh, draw.integers(0, 6, (2, 4)), "batch seq")
    places = tensor(mesh, draw.integers(0, 4, (2, 5)), "batch picks")

    def norm(y):
        return y * mtf.rsqrt(mtf.reduce_mean(mtf.square(y), reduced_dim=last) + 1e-3) * scale

    def pick(ours, stock):
        return ours() if tuned else stock()

    return {
        "gelu": (
            pick(
                lambda: ops.activation(x, "gelu"), lambda: x * (0.5 + 0.5 * mtf.cwise(tf.math.erf, [x / math.sqrt(2)]))
            ),
            [x],
        ),
        "gelu_tanh": (pick(lambda: ops.activation(x, "gelu_tanh"), lambda: mtf.gelu(x)), [x]),
        "silu": (pick(lambda: ops.activation(x, "silu"), lambda: x * mtf.sigmoid(x)), [x]),
        "add_bias": (pick(lambda: ops.add_bias(x, mask), lambda: x + mask), [x, mask]),
        "layer_norm": (
            pick(
                lambda: ops.layer_norm(x, scale, bias, 1e-3, True),
                lambda: norm(x - mtf.reduce_mean(x, reduced_dim=last)) + bias,
            ),
            [x, scale, bias],
        ),
        "rms_norm": (pick(lambda: ops.layer_norm(x, scale, None, 1e-3, False), lambda: norm(x)), [x, scale]),
        "softmax": (
            pick(lambda: ops.softmax(x, last, mask, scale=0.3), lambda: mtf.softmax(x * 0.3 + mask, last)),
            [x, mask],
        ),
        "cross_entropy": (
            pick(
                lambda: ops.cross_entropy(x, ids, last),
                lambda: mtf.layers.softmax_cross_entropy_with_logits(x, ids, last),
            ),
            [x],
        ),
        "lookup": (pick(lambda: ops.lookup(table, ids, last), lambda: mtf.gather(table, ids, last)), [table]),
        "lookup_by_row": (
            pick(lambda: ops.lookup(x, places, seq), lambda: mtf.gather(x, places, seq, places.shape + last)),
            [x],
        ),
    }


def values_and_gradients(mesh, tuned):
    results = {}
    for name, (y, inputs) in cases(mesh, tuned).items():
        dy = tensor(
            mesh, np.random.default_rng(1).normal(size=y.shape.to_integer_list), " ".join(y.shape.dimension_names)
        )
        results[name] = y
        results |= {f"{name}/d{i}": dx for i, dx in enumerate(mtf.gradients([y], inputs, [dy]))}
    return results


@functools.cache
def truth():
    return run(lambda mesh: values_and_gradients(mesh, False), stock_mesh())


def assert_matches_stock(mesh_impl):
    found = run(lambda mesh: values_and_gradients(mesh, True), mesh_impl)
    for name, expected in truth()["history"][0].items():
        assert_allclose(found[name], expected, atol=2e-5, err_msg=name)


@pytest.mark.parametrize("mesh", MESHES)
def test_values_and_gradients(mesh):
    assert_matches_stock(MESHES[mesh]())


def test_the_forms_for_a_tpu(monkeypatch):
    monkeypatch.setattr(kernel, "is_tpu", lambda _: True)
    assert_matches_stock(MESHES["rows and last"]())


def test_argmax_takes_the_first_peak_across_slices():
    values = np.array([[1.0, 5, 2, 5], [-9, -8, -7, -1], [3, 3, 3, 3]])

    def build(mesh):
        x = tensor(mesh, values, "batch last")
        return {"best": ops.argmax(x, x.shape.dims[1])}

    assert_array_equal(run(build, shared_mesh("a:2", "last:a"))["best"], values.argmax(1))


def test_an_id_past_the_limit_gives_both_numbers():
    with pytest.raises(tf.errors.InvalidArgumentError, match="a token id is 1013, but vocab_size is 1000"):
        run(lambda mesh: {"ids": ops.check_ids(tensor(mesh, [3, 1013], "batch"), 1000, "a token id", "vocab_size")})


def dropped(mesh_impl=None, seed=0, has_step=True):
    def build(mesh):
        if has_step:
            tf.train.get_or_create_global_step()
        x = tensor(mesh, np.ones((8, 128, 128)), "batch seq last")
        random = ops.RandomStream.of_global_step(mesh, seed)
        y = ops.dropout(x, 0.1, random)
        return {"y": y, "dx": mtf.gradients([y], [x])[0], "other": ops.dropout(x, 0.1, random, "other")}

    return run(build, mesh_impl, steps=2)["history"]


def test_dropout_drops_a_tenth_independently():
    first, second = dropped()
    assert_allclose(np.unique(first["y"]), [0, 1 / 0.9], rtol=1e-6)
    assert_array_equal(first["dx"], first["y"])
    gone = first["y"] == 0
    assert gone.mean() == pytest.approx(0.1, abs=0.003)
    others = [
        second["y"],
        first["other"],
        dropped(seed=1)[0]["y"],
        *(np.roll(first["y"], 1, axis) for axis in range(3)),
    ]
    for other in others:
        assert (gone & (other == 0)).mean() == pytest.approx(0.01, abs=0.001)


def test_dropout_does_not_depend_on_the_layout():
    expected = dropped()[1]["y"]
    assert_array_equal(dropped(MESHES["rows and last"]())[1]["y"], expected)
    assert_array_equal(dropped(MESHES["stock"]())[1]["y"], expected)


def test_dropout_still_varies_without_a_global_step():
    first, second = dropped(has_step=False)
    assert (first["y"] != second["y"]).mean() > 0.1
    assert_array_equal(second["dx"], second["y"])
