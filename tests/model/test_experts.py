import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

from mtf_bert import BertConfig, finetune
from mtf_bert.compat import tf
from mtf_bert.model.bert_model import BertModel
from mtf_bert.model.experts import route
from tests.support.finetuning import from_nothing, write_squad
from tests.support.meshes import run, shared_mesh, tensor
from tests.support.samples import CONFIG, logged, write_config

EXPERTS = {"moe_num_experts": 3, "moe_intermediate_size": 12}
IDS = np.random.default_rng(0).integers(0, 1013, (2, 10))


def test_an_evaluation_matches_numpy():
    config = BertConfig(**CONFIG, **EXPERTS, block_layers="moe", hidden_act="relu")

    def build(mesh):
        model = BertModel(config, False, tensor(mesh, IDS, "batch seq"), mesh_shape="all:2", layout="experts:all")
        return {"x": model.get_embedding_output(), "y": model.get_sequence_output(), "extra": model.get_extra_loss()}

    found = run(build, shared_mesh("all:2", "experts:all"), steps=2)
    router, first, second = (
        found["weights"][f"bert/encoder/block_0/moe/{name}/kernel"] for name in ("router", "intermediate", "output")
    )
    gates = softmax(found["x"] @ router, -1)
    shares = gates * (gates > gates.min(-1, keepdims=True))
    outputs = [np.maximum(found["x"] @ a, 0) @ b for a, b in zip(first, second, strict=True)]
    y = found["x"] + np.einsum("ebsh,bse->bsh", outputs, shares / shares.sum(-1, keepdims=True))
    for each in found["history"]:
        assert_allclose(each["y"], (y - y.mean(-1, keepdims=True)) / y.std(-1, keepdims=True), atol=1e-4)
    load = np.eye(3)[gates.argmax(-1)].mean(1)
    assert found["extra"] == pytest.approx(0.01 * 3 * (load * gates.mean(1)).sum(-1).mean(), rel=1e-4)


def test_a_full_expert_turns_away_later_tokens_and_padding_takes_no_seat():
    mask = tf.constant([[0] * 2 + [1] * 12])
    routes = route(tf.constant([[[0.5, 0.3, 0.1, 0.1]] * 14]), mask, experts=4, factor=1.0)
    assert routes.kept.numpy()[0].T.tolist() == [[0] * 2 + [1] * 6 + [0] * 6] * 2 + [[0] * 14] * 2


def test_the_balancing_loss_reaches_squad():
    config = write_config("experts.json", **EXPERTS, block_layers="attention,moe", moe_loss_coef=1)
    settings = from_nothing(".") | {"bert_config_file": config, "num_train_steps": 1}
    result = finetune(**settings, train_file=write_squad("s.json", 16))
    assert 0.9 < logged(result)[0] - logged(result, "squad_loss")[0] < 3
