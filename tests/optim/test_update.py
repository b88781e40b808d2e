import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mtf_bert.compat import mtf, tf
from mtf_bert.ops.variables import variable
from mtf_bert.optim.update import Recipe, build_update
from tests.support.meshes import run, shared_mesh, stock_mesh

START = {
    name: np.random.default_rng(seed).normal(size=(4, 6)).astype(np.float32)
    for seed, name in enumerate(["a/kernel", "a/bias", "layer_norm/scale"])
}


def train(recipe, mesh_impl=None, steps=6, poison=lambda step: 1.0):
    def build(mesh):
        dims = [mtf.Dimension("rows", 4), mtf.Dimension("columns", 6)]
        weights = [variable(mesh, name, dims, tf.constant_initializer(value)) for name, value in START.items()]
        factor = tf.convert_to_tensor(poison(tf.train.get_or_create_global_step()))
        loss = mtf.add_n([mtf.reduce_sum(w * w * w * w) for w in weights]) * mtf.import_tf_tensor(mesh, factor, [])
        update = build_update(loss, recipe)
        return {"rate": update.learning_rate, "norm": update.grad_norm, "updates": update.operations}

    return run(build, mesh_impl, steps)


@pytest.mark.parametrize(
    ("clip", "mesh"),
    [(True, lambda: shared_mesh("a:2,b:2", "rows:a", 2)), (False, lambda: stock_mesh("a:3", "columns:a"))],
)
def test_adamw_matches_numpy(clip, mesh):
    found = train(Recipe(0.1, 6, 2, weight_decay_rate=0.3, clip_gradients=clip), mesh())
    rates = [0.05, 0.1, 0.1, 0.075, 0.05, 0.025]
    assert_allclose([step["rate"] for step in found["history"]], rates, rtol=1e-6)
    w = np.float64(list(START.values()))
    m, v, decay = 0, 0, np.array([0.3, 0, 0])[:, None, None]
    for t, rate in enumerate(rates, 1):
        g = 4 * w**3
        norm = np.linalg.norm(g)
        assert found["history"][t - 1]["norm"] == pytest.approx(norm, rel=1e-5)
        g = g / max(norm, 1) if clip else g
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        w = w - rate * (m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-6) + decay * w)
    assert_allclose([found["weights"][name] for name in START], w, atol=2e-6)


def test_a_step_that_is_not_finite_changes_nothing():
    recipe = Recipe(0.1, 10**9, 0)
    skipping = train(recipe, steps=3, poison=lambda step: tf.where(tf.equal(step, 1), np.nan, 1.0))["weights"]
    for name, expected in train(recipe, steps=2)["weights"].items():
        if name != "global_step":
            assert_array_equal(skipping[name], expected)


def test_groups_scale_or_freeze():
    weights = train(Recipe(0.1, 10, 0, groups={"bias": 0.5, "norm": 0}), steps=1)["weights"]
    assert np.abs(weights["a/bias"] - START["a/bias"]).max() == pytest.approx(0.05, rel=1e-3)
    assert_array_equal(weights["layer_norm/scale"], START["layer_norm/scale"])
    assert "layer_norm/scale/adam_m" not in weights
