import numpy as np
import pytest
from numpy.testing import assert_allclose

from mtf_bert import BertConfig, BertModel, UserError, create_optimizer
from mtf_bert.compat import mtf, tf
from tests.support.meshes import run, shared_mesh, stock_mesh, tensor
from tests.support.numpy_bert import NumpyBert, log_softmax
from tests.support.samples import CONFIG

draw = np.random.default_rng(0)
IDS, TYPES = draw.integers(0, 1013, (4, 20)), draw.integers(0, 2, (4, 20))
MASK = np.arange(20) < np.array([[20], [3], [11], [16]])
POSITIONS, LABELS, WEIGHTS = draw.integers(0, 3, (4, 5)), draw.integers(0, 1013, (4, 5)), draw.random((4, 5))
SMALL = BertConfig(**CONFIG)


def build(mesh, config, shape=None, layout=None, trains=False):
    inputs = [tensor(mesh, value, "rows length") for value in (IDS, MASK, TYPES)]
    model = BertModel(config, trains, *inputs, mesh_shape=shape, layout=layout)
    loss, losses, logits = model.get_masked_lm_output(
        *(tensor(mesh, x, "rows picks") for x in (POSITIONS, LABELS, WEIGHTS))
    )
    next_loss, _, _ = model.get_next_sentence_output(tensor(mesh, [0, 1, 1, 0], "rows"))
    outputs = {"sequence": model.get_sequence_output(), "pooled": model.get_pooled_output(), "logits": logits}
    return model, outputs | {"loss": loss, "losses": losses, "next_loss": next_loss}


@pytest.mark.parametrize(
    ("changes", "shape", "layout"),
    [
        ({"num_blocks": 2}, "all:1", ""),
        ({"attention_num_heads": 5, "attention_head_size": 6}, "all:3", "num_heads:all,intermediate:all,vocab:all"),
        ({"residual_structure": "direct", "use_bias": False}, "a:2,b:2", "hidden:a,length:b"),
        ({"position_signal": "relative_attention_bias"}, "a:2,b:2", "num_heads:a,memory_seq:b"),
    ],
)
def test_matches_numpy(changes, shape, layout, monkeypatch):
    monkeypatch.setattr(tf, "zeros_initializer", lambda: tf.random_normal_initializer(seed=1))  # so that biases count
    config = SMALL.replace(**changes)
    found = run(lambda mesh: build(mesh, config, shape, layout)[1], shared_mesh(shape, layout))
    truth = NumpyBert(config, found["weights"], IDS, MASK, TYPES)
    assert_allclose(found["sequence"], truth.sequence, atol=1e-4)
    assert_allclose(found["pooled"], truth.pooled, atol=1e-4)
    logits = truth.masked_lm_logits(POSITIONS)
    assert_allclose(found["logits"][..., :1013], logits, atol=1e-4)
    assert (found["logits"][..., 1013:] < -1e8).all()
    losses = -np.take_along_axis(log_softmax(logits), LABELS[..., None], -1)[..., 0]
    assert_allclose(found["losses"], losses, atol=1e-4)
    assert_allclose(found["loss"], np.average(losses, weights=WEIGHTS), atol=1e-4)
    pair = log_softmax(truth.dense(truth.pooled, "cls/seq_relationship"))
    assert_allclose(found["next_loss"], -pair[range(4), [0, 1, 1, 0]].mean(), atol=1e-4)


def test_a_program_for_upstream_trains_alike_on_a_stock_mesh():
    def train(shape, layout, make_mesh):
        def program(mesh):
            model, outputs = build(mesh, SMALL, mtf.convert_to_shape(shape), mtf.convert_to_layout_rules(layout), True)
            classes = mtf.Dimension("classes", 3)
            logits = mtf.layers.dense(
                model.get_pooled_output(),
                [classes],
                [model.model_dim],
                kernel_initializer=model.dense_initializer,
                name="own",
            )
            own = mtf.layers.softmax_cross_entropy_with_logits(logits, tensor(mesh, [0, 1, 2, 0], "rows"), classes)
            loss = outputs["loss"] + mtf.reduce_mean(own) + model.get_extra_loss()
            return {"loss": loss, "updates": create_optimizer(loss, 0.01, 10, 1, clip_gradients=False)[1]}

        return run(program, make_mesh(shape, layout), steps=4)

    one, split = train("all:1", "", shared_mesh), train("a:2,b:2", "rows:a,num_heads:b,vocab:b", stock_mesh)
    losses = [step["loss"] for step in one["history"]]
    assert losses[-1] < losses[0] - 1
    assert_allclose([step["loss"] for step in split["history"]], losses, atol=1e-4)
    assert {k: v.shape for k, v in split["weights"].items()} == {k: v.shape for k, v in one["weights"].items()}


def test_a_packed_row_gives_each_example_its_own_states():
    def program(mesh):
        apart = BertModel(SMALL, False, tensor(mesh, IDS[:2, :6], "batch seq"), scope="bert")
        packed = BertModel(
            SMALL,
            False,
            tensor(mesh, IDS[:2, :6].reshape(1, 12), "batch seq"),
            scope="bert",
            position_ids=tensor(mesh, [list(range(6)) * 2], "batch seq"),
            example_ids=tensor(mesh, [[1] * 6 + [2] * 6], "batch seq"),
        )
        return {"apart": apart.get_sequence_output(), "packed": packed.get_sequence_output()}

    found = run(program)
    assert_allclose(found["packed"].reshape(2, 6, -1), found["apart"], atol=1e-5)


def test_each_dropout_setting_has_its_effect_in_training_only():
    keys = ("layer_output_dropout_prob", "attention_probs_dropout_prob", "feedforward_intermediate_dropout_prob")

    def program(mesh):
        def states(trains, **changes):
            return BertModel(
                SMALL.replace(**changes), trains, tensor(mesh, IDS, "b s"), scope="bert"
            ).get_sequence_output()

        return {key: states(True, **{key: 0.1}) for key in keys} | {
            "none": states(True),
            "evaluation": states(False, **dict.fromkeys(keys, 0.1)),
        }

    found = run(program)
    assert_allclose(found["evaluation"], found["none"])
    for key in keys:
        assert np.abs(found[key] - found["none"]).max() > 0.01, key


def test_mistakes_are_named(capsys):
    with pytest.raises(UserError, match=r"length is 20, but the model's max_position_embeddings is 16"):
        run(lambda mesh: build(mesh, SMALL.replace(max_position_embeddings=16))[1])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"is 10\d\d, but vocab_size is 1000"):
        run(lambda mesh: build(mesh, SMALL.replace(vocab_size=1000), "all:2", "num_head:all")[1])
    assert "Did you mean 'num_heads'?" in capsys.readouterr().err
