"""A model is served, exported and converted at its own length."""

import json
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from mtf_bert import Pretrained, finetune, load
from mtf_bert.commands.shipping import convert, export
from mtf_bert.config.heads import Head
from tests.support.models import MODERN, add_modules, change_json, write_model

HEADS = {"classification": Head("classification", ("a", "b"))}


def key(path, name):
    return json.loads(Path(path).read_text())[name]


def test_a_rotary_model_trained_past_its_configs_length():
    change_json(f"{write_model('model', **MODERN)}/config.json", mtf_bert_max_seq_length=600)
    change_json("model/tokenizer_config.json", model_max_length=600)
    convert("model", "converted", to="huggingface")
    assert key("converted/config.json", "max_position_embeddings") == 600
    assert Pretrained("converted").tokenizer.max_seq_length == 600
    assert load("model").encode("cat " * 700).input_ids.shape == (1, 600)


@pytest.mark.parametrize("heads", [HEADS, None])
def test_a_model_that_states_no_shorter_length_reads_all_that_it_has_room_for(heads):
    write_model("model", heads, max_position_embeddings=2048, **MODERN)
    assert Pretrained("model").tokenizer.max_seq_length == 2048


@pytest.mark.parametrize(("limit", "length"), [(20, 20), (64, 64), (10**30, 8)])
def test_a_limit_that_was_changed_after_convert_counts(limit, length):
    change_json(f"{write_model('model', HEADS)}/config.json", mtf_bert_max_seq_length=8)
    change_json("model/tokenizer_config.json", model_max_length=limit)
    assert Pretrained("model").tokenizer.max_seq_length == length


@pytest.mark.slow
def test_an_embedder_tuned_at_another_length_keeps_that_one():
    pytest.importorskip("onnxruntime")
    add_modules(write_model("model"), "Pooling", "Normalize")
    change_json("model/sentence_bert_config.json", max_seq_length=8, query_length=5)
    rows = [{"anchor": "cat", "positive": "the cat"}, {"anchor": "mat", "positive": "on the mat"}]
    settings = {"task_name": "embedding", "num_train_steps": 1, "train_batch_size": 2, "output_dir": "run"}
    finetune(train_examples=rows, init_checkpoint="model", max_seq_length=16, **settings)
    convert("run", "converted", to="huggingface")
    export("run", "onnx", to="onnx")
    assert key("converted/sentence_bert_config.json", "max_seq_length") == 16
    words = ["the", "cat", "sat", "on", "mat"] * 5
    expected = load("run", max_seq_length=64).embed([" ".join(words[:14]), " ".join(words[:3])])
    for model in map(load, ("run", "converted", "onnx")):
        found = [model.embed(" ".join(words), prompt_name=name)[0] for name in ("document", "query")]
        assert_allclose(found, expected, atol=1e-5)
