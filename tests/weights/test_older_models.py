"""Weights as they are published: with older names, a stored decoder, and no optimizer state."""

import json
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal, assert_equal
from safetensors.numpy import load_file, save_file

from mtf_bert import pretrain
from mtf_bert.commands.shipping import convert
from mtf_bert.weights.finding import open_source
from tests.support.samples import logged, saved

FILE = "face/model.safetensors"


def values(source):
    return {name: stored.read() for name, stored in open_source(source).tensors().items()}


@pytest.fixture(autouse=True)
def face(one_device, _in_a_scratch_folder):
    convert(one_device.output_dir, "face", to="huggingface")


def test_gamma_beta_and_a_stored_decoder(one_device):
    weights = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for name, value in load_file(FILE).items()
    }
    assert "bert.embeddings.LayerNorm.gamma" in weights
    weights["cls.predictions.decoder.weight"] = weights["bert.embeddings.word_embeddings.weight"].copy()
    weights["cls.predictions.decoder.bias"] = weights.pop("cls.predictions.bias")
    save_file(weights, FILE)
    assert_equal(values("face"), values(one_device.output_dir))


@pytest.mark.parametrize(
    ("theirs", "ours"), [("gelu", "gelu"), ("gelu_new", "gelu_tanh"), ("gelu_pytorch_tanh", "gelu_tanh")]
)
def test_the_form_of_gelu_is_the_sources(theirs, ours):
    config = Path("face/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_act": theirs}))
    assert open_source("face").config.hidden_act == ours


@pytest.mark.slow
def test_pre_training_goes_on_from_bare_weights(inputs, one_device, capsys):
    save_file({name: x for name, x in load_file(FILE).items() if "seq_relationship" not in name}, FILE)
    changes = {"num_train_steps": 1, "learning_rate": 0, "mode": "train"}
    run, before = pretrain(**inputs | changes, init_checkpoint="face"), values("face")
    after = saved(run)
    assert logged(run, "step") == [1] and after["optimizer/updates"] == 1
    for name, value in before.items():
        assert_array_equal(after[name], value)
    output = capsys.readouterr().out
    assert f"Loaded {len(before)} variables" in output and "2 new: cls/seq_relationship" in output
