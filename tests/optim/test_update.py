import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mtf_bert import BertConfig
from mtf_bert.compat import mtf, tf
from mtf_bert.config.heads import Head
from mtf_bert.config.training import OptimizerSettings
from mtf_bert.config.weight_record import Part, Place, Role, Weight
from mtf_bert.ops.variables import weight
from mtf_bert.optim.loss_scale import FIRST_SCALE
from mtf_bert.optim.schedule import Recipe
from mtf_bert.optim.update import build_update
from mtf_bert.plain.weights import weight_records
from tests.support.meshes import run, shared_mesh, stock_mesh, variable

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
        return {"rate": update.learning_rate, **update.figures, "updates": update.operations}

    return run(build, mesh_impl, steps)


@pytest.mark.parametrize(
    ("clip", "mesh"),
    [(True, lambda: shared_mesh("a:2,b:2", "rows:a", 2)), (False, lambda: stock_mesh("a:3", "columns:a"))],
)
def test_adamw_matches_numpy(clip, mesh):
    found = train(Recipe(0.1, 6, 2, OptimizerSettings(weight_decay_rate=0.3, clip_gradients=clip)), mesh())
    rates = [0.05, 0.1, 0.1, 0.075, 0.05, 0.025]
    assert_allclose([step["rate"] for step in found["history"]], rates, rtol=1e-6)
    w = np.float64(list(START.values()))
    m, v, decay = 0, 0, np.array([0.3, 0, 0])[:, None, None]
    for t, rate in enumerate(rates, 1):
        g = 4 * w**3
        norm = np.linalg.norm(g)
        assert found["history"][t - 1]["grad_norm"] == pytest.approx(norm, rel=1e-5)
        g = g / max(norm, 1) if clip else g
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        w = w - rate * (m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-6) + decay * w)
    assert_allclose([found["weights"][name] for name in START], w, atol=2e-6)


def lamb_step(name, w, g, t, state):
    state["m"], state["v"] = 0.9 * state.get("m", 0) + 0.1 * g, 0.999 * state.get("v", 0) + 0.001 * g * g
    r = state["m"] / (1 - 0.9**t) / (np.sqrt(state["v"] / (1 - 0.999**t)) + 1e-6)
    return r if name != "a/kernel" else np.linalg.norm(w) / np.linalg.norm(r + 0.3 * w) * (r + 0.3 * w)


def adafactor_step(name, w, g, t, state):
    """Algorithm 4 of the paper."""
    beta, squares = 1 - t**-0.8, g * g + 1e-30
    state["r"] = beta * state.get("r", 0) + (1 - beta) * squares.sum(1)
    state["c"] = beta * state.get("c", 0) + (1 - beta) * squares.sum(0)
    u = g / np.sqrt(np.outer(state["r"], state["c"]) / state["r"].sum())
    return max(1e-3, np.sqrt(np.mean(w * w))) * u / max(1, np.sqrt(np.mean(u * u))) + 0.3 * w * (name == "a/kernel")


@pytest.mark.parametrize(("optimizer", "step"), [("lamb", lamb_step), ("adafactor", adafactor_step)])
def test_norms_are_those_of_whole_tensors(optimizer, step):
    settings = OptimizerSettings(optimizer=optimizer, weight_decay_rate=0.3, clip_gradients=False, lr_decay_power=0)
    found = train(Recipe(0.05, 6, 0, settings), shared_mesh("a:2,b:3", "rows:a,columns:b", 2))
    squared_sizes = np.zeros(6)
    for name, start in START.items():
        w, state = np.float64(start), {}
        for t in range(1, 7):
            change = 0.05 * step(name, w, 4 * w**3, t, state)
            w, squared_sizes[t - 1] = w - change, squared_sizes[t - 1] + np.sum(change**2)
        assert_allclose(found["weights"][name], w, atol=3e-6)
    assert_allclose([each["update_norm"] for each in found["history"]], np.sqrt(squared_sizes), rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"lr_decay": "cosine", "min_lr_ratio": 0.2}, [0.5, 1, 1, 0.8828427, 0.6, 0.3171573, 0.2]),
        ({"lr_decay_power": 2}, [0.5, 1, 1, 0.5625, 0.25, 0.0625, 0]),
        ({"lr_hold_proportion": 0.5}, [0.5, 1, 1, 1, 1, 0.5, 0]),
    ],
)
def test_schedules(settings, rates):
    assert_allclose(Recipe(1, 6, 2, OptimizerSettings(**settings)).progress(tf.range(7)), rates, atol=1e-6)


def test_layerwise_decay_leaves_the_head_the_full_rate():
    rate = Recipe(1, 6, 2, OptimizerSettings(layerwise_lr_decay=0.8), num_blocks=12).peak_rate_of
    blocks = [f"bert/encoder/block_{n}/attention/query/kernel" for n in reversed(range(12))]
    names = ["heads/sst2/kernel", *blocks, "bert/embeddings/word_embeddings"]
    records = weight_records(BertConfig(), {"sst2": Head("classification", ("a", "b"))})
    assert_allclose([rate(records[name]) for name in names], 0.8 ** np.arange(14))


def test_an_overflow_skips_the_step_and_halves_the_scale():
    recipe = Recipe(0.1, 10**9, 0, scales_loss=True)
    found = train(recipe, steps=3, poison=lambda step: tf.where(tf.equal(step, 1), 1e35, 1.0))
    assert [each["loss_scale"] for each in found["history"]] == [FIRST_SCALE, FIRST_SCALE, FIRST_SCALE / 2]
    assert found["history"][1]["update_norm"] == 0
    unscaled = train(Recipe(0.1, 10**9, 0), steps=2)["weights"]
    assert_allclose(found["weights"]["a/kernel"], unscaled["a/kernel"], atol=1e-6)


@pytest.mark.parametrize("optimizer", ["adam", "lamb", "adafactor"])
def test_a_step_that_is_not_finite_changes_nothing(optimizer):
    recipe = Recipe(0.1, 10**9, 0, OptimizerSettings(optimizer=optimizer))
    skipping = train(recipe, steps=3, poison=lambda step: tf.where(tf.equal(step, 1), np.nan, 1.0))["weights"]
    for name, expected in train(recipe, steps=2)["weights"].items():
        if name != "global_step":
            assert_array_equal(skipping[name], expected)


def test_groups_scale_or_freeze():
    weights = train(Recipe(0.1, 10, 0, groups={"bias": 0.5, "norm": 0}), steps=1)["weights"]
    assert np.abs(weights["a/bias"] - START["a/bias"]).max() == pytest.approx(0.05, rel=1e-3)
    assert_array_equal(weights["layer_norm/scale"], START["layer_norm/scale"])
    assert "layer_norm/scale/adam_m" not in weights


def orthogonalized(matrix):
    """Applies Muon's polynomial to the singular values, as its iteration does."""
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize(
    ("cuts", "dims", "matrices"),
    [
        ((0, 1), "hidden:4,heads:2,width:3", (1, 4, 6)),
        ((0, 2), "heads:2,width:3,hidden:4", (1, 6, 4)),
        ((1, 2), "heads:2,width:3,hidden:4", (2, 3, 4)),
    ],
)
def test_muon_matches_numpy_and_skips_a_step_that_is_not_finite(cuts, dims, matrices):
    name, shape = "named_like_a_bias", mtf.convert_to_shape(dims)
    experts, inputs, outputs = (tuple(shape.dims[a:b]) for a, b in itertools.pairwise((0, *cuts, 3)))
    record = Weight(name, Role.MATRIX, Place("bert", Part.BLOCK, 0), outputs, inputs, experts)
    w = np.float64(START["a/kernel"]).reshape(matrices)
    settings = OptimizerSettings(optimizer="muon", muon_lr_ratio=2, weight_decay_rate=0.3, clip_gradients=False)

    def build(mesh):
        x = weight(mesh, record, tf.constant_initializer(w.reshape(shape.to_integer_list)))
        poison = tf.where(tf.equal(tf.train.get_or_create_global_step(), 1), np.nan, 1.0)
        loss = mtf.reduce_sum(x * x * x * x) * mtf.import_tf_tensor(mesh, poison, [])
        return {"updates": build_update(loss, Recipe(0.05, 10**9, 0, settings)).operations}

    found, momentum = run(build, shared_mesh("a:2,b:2", "heads:a,hidden:b", 2), 4)["weights"][name], 0
    for _ in range(3):
        momentum = 0.95 * momentum + 4 * w**3
        direction = np.array([orthogonalized(each) for each in 4 * w**3 + 0.95 * momentum])
        w = w - 0.1 * (0.2 * np.sqrt(max(matrices[1:])) * direction + 0.3 * w)
    assert_allclose(found.reshape(matrices), w, atol=1e-5)
