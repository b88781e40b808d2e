"""An ONNX export's config files describe its model.onnx, whatever else the model has."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tokenizers import Tokenizer

from mtf_bert import UserError, load
from mtf_bert.config.embedder import Embedder
from mtf_bert.config.heads import Head
from tests.support.models import random_source
from tests.support.tokenizers import byte_level

onnxruntime = pytest.importorskip("onnxruntime")

from mtf_bert.export.onnx_model import write_onnx  # noqa: E402

TOPIC, TAGS = Head("classification", ("a", "b")), Head("tagging", ("O", "B-x", "I-x"))


def exported(source, folder="out"):
    Path(folder).mkdir()
    write_onnx(source, folder, False)
    return folder


def test_the_config_is_that_of_the_first_head():
    exported(replace(random_source({"tags": TAGS, "topic": TOPIC}), embedder=Embedder()))
    keys = json.loads(Path("out/config.json").read_text())
    assert keys["architectures"] == ["BertForTokenClassification"] and tuple(keys["id2label"].values()) == TAGS.labels
    assert not Path("out/modules.json").exists()


def test_a_model_of_no_family_has_no_config_and_still_opens(capsys):
    exported(random_source({"topic": TOPIC}, block_layers="feedforward,attention"))
    assert "has no config.json" in capsys.readouterr().err and not Path("out/config.json").exists()
    assert load("out").predict(["the cat"])[0]["label"] in TOPIC.labels


def test_a_taggers_tokenizer_cuts_words_only_for_other_tools():
    vocabulary, text = byte_level(), "Oslo (Bergen)"
    exported(random_source({"tags": TAGS}, vocabulary=vocabulary))
    ours = vocabulary.tokenizer().encode(text).ids
    assert load("out").encode(text).input_ids[0].tolist() == ours
    cut = vocabulary.tokenizer().encode(" Oslo ( Bergen )").ids
    assert Tokenizer.from_file("out/tokenizer.json").encode(text).ids == cut != ours
    Path("out/tokenizer_uncut.json").write_bytes(Path("out/tokenizer.json").read_bytes())
    with pytest.raises(UserError, match=r"tokenizer_uncut\.json .* not the file that was exported"):
        load("out")


def test_an_embedders_main_graph_gives_its_vectors_first_and_needs_no_prompt_length():
    exported(replace(random_source(), embedder=Embedder(include_prompt=False)))
    session, ids = onnxruntime.InferenceSession("out/model.onnx"), np.array([[2, 10, 11, 3], [2, 12, 13, 3]])
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    assert [each.name for each in session.get_inputs()] == list(inputs)
    vectors, _, states = session.run(None, inputs)
    assert_allclose(vectors, states.mean(1), atol=1e-6)
    (vectors,) = session.run(["sentence_embedding"], inputs | {"prompt_length": np.array([2, 1])})
    assert_allclose(vectors, [states[0, 2:].mean(0), states[1, 1:].mean(0)], atol=1e-6)
