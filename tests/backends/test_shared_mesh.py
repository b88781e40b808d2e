import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mtf_bert.compat import mtf, tf
from tests.support.meshes import run, shared_mesh, tensor, variable

X = np.random.default_rng(0).normal(size=(12, 12, 101)).astype(np.float32)


def test_unsplit_work_and_variables_exist_once():
    with tf.Graph().as_default() as graph:
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        for name in ("whole", "split"):
            mtf.tanh(mtf.get_variable(mesh, name, [mtf.Dimension(name, 8)], initializer=tf.ones_initializer()))
        mtf.Lowering(mesh.graph, {mesh: shared_mesh("a:2,b:4", "split:a")})
    kinds = [op.type for op in graph.get_operations()]
    assert kinds.count("Tanh") == 1 + 2
    assert kinds.count("VarHandleOp") == 2 + 2  # two masters, and the two distinct slices of one


@pytest.mark.parametrize("devices", [1, 3, 4])
def test_collectives_match_numpy(devices):
    def build(mesh):
        x = tensor(mesh, X, "rows columns depth")
        rows = x.shape.dims[0]
        swapped = mtf.reshape(x, [mtf.Dimension("whole", 12), mtf.Dimension("rows", 12), x.shape.dims[2]])
        return {
            "sum": mtf.reduce_sum(x, reduced_dim=rows),
            "max": mtf.reduce_max(x, reduced_dim=rows),
            "count": mtf.reduce_sum(mtf.ones(mesh, [rows])),  # every processor holds the very same tensor
            "gathered": mtf.anonymize(x),
            "swapped": swapped,
        }

    found = run(build, shared_mesh("a:4,b:3", "rows:a", devices))
    assert_allclose(found["sum"], X.sum(0), atol=1e-5)
    assert_array_equal(found["max"], X.max(0))
    assert found["count"] == 12
    assert_array_equal(found["gathered"], X)
    assert_array_equal(found["swapped"], X)


def test_random_slices_differ_and_their_copies_agree():
    def build(mesh):
        x = mtf.random_uniform(mesh, [mtf.Dimension("rows", 4)])
        copies = mtf.broadcast(x, x.shape + mtf.Dimension("copies", 2))
        return {"x": copies}

    x = run(build, shared_mesh("a:2,b:2", "rows:a,copies:b", 4))["x"]
    assert_array_equal(x[:, 0], x[:, 1])
    assert len(set(x[:, 0])) == 4


def test_a_gradient_never_sees_this_steps_update():
    def build(mesh):
        w = mtf.get_variable(mesh, "w", [mtf.Dimension("n", 4)], initializer=tf.ones_initializer())
        update = mtf.assign(w, w * 0.0)
        return {"late": mtf.depend(mtf.zeros_like(w), [update]) + w, "updates": [update]}

    assert_array_equal(run(build)["late"], np.ones(4))


@pytest.mark.slow
def test_as_many_variables_as_a_deep_model_has():
    def build(mesh):
        dims = [mtf.Dimension("n", 2)]
        return {"last": [variable(mesh, f"v{n}", dims, tf.constant_initializer(n)) for n in range(400)][-1]}

    assert_array_equal(run(build, shared_mesh("all:2", "n:all"))["last"], [399, 399])
