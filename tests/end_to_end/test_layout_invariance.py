"""The layout never changes the answer."""

import functools

import pytest
from numpy.testing import assert_allclose

from mtf_bert import pretrain
from tests.support.models import DEBERTA, MODERN, QWEN
from tests.support.samples import copy_as_of_step_3, logged, placement, saved, write_config

WORDS = "bert/embeddings/word_embeddings"
QUERY = "bert/encoder/block_0/attention/query/kernel"


@pytest.mark.parametrize(
    ("mesh_shape", "layout", "words", "query"),
    [
        ("all:8", "num_heads:all", [1013, 32], [32, 1, 4]),
        pytest.param("all:4", "batch:all", [1013, 32], [32, 8, 4], marks=pytest.mark.slow),
        ("b:2,m:4", "two_dimensional", [254, 32], [32, 2, 4]),
        ("x:3,y:2", "num_heads:x,intermediate:x,vocab:x,hidden:y", [338, 16], [16, 3, 4]),
    ],
)
def test_six_steps_match_one_device(inputs, one_device, mesh_shape, layout, words, query):
    run = pretrain(**inputs, mesh_shape=mesh_shape, layout=layout)
    assert_allclose(logged(run), logged(one_device), atol=1e-4, rtol=0)
    assert_allclose(logged(run, "grad_norm"), logged(one_device, "grad_norm"), rtol=1e-4)
    assert run.metrics == pytest.approx(one_device.metrics, abs=1e-4)
    variables = placement(run)["variables"]
    assert (variables[WORDS]["shape"], variables[WORDS]["slice_shape"]) == ([1013, 32], words)
    assert variables[QUERY]["slice_shape"] == query
    assert {k: v.shape for k, v in saved(run).items()} == {k: v.shape for k, v in saved(one_device).items()}


@pytest.mark.slow
def test_five_heads_on_three_processors_train_as_on_one(inputs):
    settings = inputs | {"bert_config_file": write_config("five.json", num_attention_heads=5, hidden_size=40)}
    run = pretrain(**settings, mesh_shape="all:3", layout="num_heads:all")
    assert_allclose(logged(run), logged(pretrain(**settings)), atol=1e-4, rtol=0)
    assert placement(run)["variables"][QUERY]["slice_shape"] == [40, 2, 8] and saved(run)[QUERY].shape == (40, 5, 8)


def test_a_checkpoint_resumes_on_another_mesh(one_device):
    run = pretrain(output_dir=copy_as_of_step_3(one_device, "run"), mesh_shape="all:4", layout="megatron", mode="train")
    assert logged(run, "step") == [1, 2, 3, 4, 5, 6]
    assert_allclose(logged(run), logged(one_device), atol=1e-4, rtol=0)
    assert pretrain(output_dir="run", mode="eval").metrics == pytest.approx(one_device.metrics, abs=1e-4)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


DROPOUT = {"num_hidden_layers": 2, "hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
LATER_FAMILIES = {
    "modernbert": MODERN,
    "deberta": DEBERTA,
    "qwen": {key: value for key, value in QWEN.items() if key != "attention_num_heads"},
    "mpnet": {"position_signal": "both", "position_offset": 2, "type_vocab_size": 0},
}
RECIPE = {"optimizer": "muon", "lr_hold_proportion": 0.5, "initial_mask_prob": 0.4, "mode": "train"}


@functools.cache
def later_losses(family, inputs, placement=()):
    config = write_config("later.json", **DROPOUT, **LATER_FAMILIES[family])
    return logged(pretrain(**dict(inputs) | RECIPE | dict(placement) | {"bert_config_file": config}))


@pytest.mark.parametrize(
    ("family", "where"),
    [
        ("modernbert", {"mesh_shape": "b:2,m:3", "split_optimizer_state": True}),
        slow("modernbert", {"mesh_shape": "s:2,w:2", "layout": "seq:s,attention_head:w", "recompute": True}),
        slow("modernbert", {"mesh_shape": "s:2,h:2", "layout": "memory_seq:s,hidden:h"}),
        slow("modernbert", {"mesh_shape": "b:2,m:2", "platform": "cpu", "num_accumulation_steps": 2}),
        slow("modernbert", {"mesh_shape": "b:2,m:4", "simulate_tpu": True, "iterations_per_loop": 1}),
        slow("deberta", {"mesh_shape": "b:2,m:2", "platform": "cpu", "process_count": 2, "split_weights": True}),
        slow("deberta", {"mesh_shape": "b:2,m:4", "simulate_tpu": True, "iterations_per_loop": 1}),
        slow("qwen", {"mesh_shape": "b:2,m:2", "platform": "cpu", "split_weights": True, "num_accumulation_steps": 2}),
        slow("qwen", {"mesh_shape": "b:2,m:4", "simulate_tpu": True, "iterations_per_loop": 1}),
        slow("mpnet", {"mesh_shape": "s:2,m:2", "layout": "seq:s,num_heads:m"}),
        slow("mpnet", {"mesh_shape": "b:2,m:2", "platform": "cpu"}),
        slow("mpnet", {"mesh_shape": "b:2,m:4", "simulate_tpu": True, "iterations_per_loop": 1}),
    ],
)
def test_later_families_and_muon_match_one_device(inputs, family, where):
    found, expected = (later_losses(family, (*inputs.items(),), (*each.items(),)) for each in (where, {}))
    assert_allclose(found, expected, atol=1e-4, rtol=0)
