"""The export has a forward pass of its own. Each of its signatures must give what the trained model gives."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

from mtf_bert import load, pretrain
from mtf_bert.cli.main import mtf_bert
from mtf_bert.compat import tf2
from tests.support.samples import make_vocabulary, saved, write_config

TEXTS = ["w11 w7 w12", "w13 w14", "w15 w16 w17 w18 w7 w19"]  # each word is one token


def export(run, folder):
    assert mtf_bert(["export", run.output_dir, str(folder)]) == 0
    saved_model = tf2.saved_model.load(str(folder))

    def call(signature, texts):
        """Takes texts or pairs, and pads them to one batch."""
        ids, rows = make_vocabulary().ids, []
        for first, *second in ([each] if isinstance(each, str) else each for each in texts):
            parts = [f"[CLS] {first} [SEP]", *(f"{each} [SEP]" for each in second)]
            rows.append([(ids[word], 1, segment) for segment, part in enumerate(parts) for word in part.split()])
        padded = np.array([row + [(ids["[PAD]"], 0, 0)] * (max(map(len, rows)) - len(row)) for row in rows], np.int32)
        inputs = dict(zip(("input_ids", "input_mask", "segment_ids"), padded.transpose(2, 0, 1), strict=True))
        return {name: x.numpy() for name, x in saved_model.signatures[signature](**inputs).items()}

    return call


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("export") / "model"


@pytest.fixture(scope="module")
def exported(finetuned, folder):
    return export(finetuned, folder)


@pytest.fixture(scope="module")
def model(finetuned):
    with load(finetuned.output_dir) as loaded:
        yield loaded


def label_names(folder, head):
    return json.loads(Path(folder, "export.json").read_text())["heads"][head]["labels"]


@pytest.mark.parametrize("head", ["topic", "words"])
def test_probabilities_of_one_label_and_of_several(exported, model, folder, head):
    found, names = exported(head, TEXTS), label_names(folder, head)
    expected = np.array([[each["probabilities"][name] for name in names] for each in model.predict(TEXTS, head)])
    assert_allclose(found["probabilities"], expected, rtol=1e-3)
    odds = np.exp(found["logits"])
    assert_allclose(odds / (odds.sum(1, keepdims=True) if head == "topic" else 1 + odds), expected, rtol=1e-3)


def test_regression(exported, model):
    expected = [[each["score"]] for each in model.predict(TEXTS, "amount")]
    assert_allclose(exported("amount", TEXTS)["logits"], expected, atol=1e-4)


def test_tagging(exported, model, finetuned):
    found, expected = exported("entities", TEXTS), [each["tags"] for each in model.predict(TEXTS, "entities")]
    assert expected[0] == ["O", "B-seven", "O"]
    assert [list(row[1 : len(tags) + 1].astype(str)) for row, tags in zip(found["labels"], expected, strict=True)] == (
        expected
    )
    # `predict` gives no logits for tags, so they come from the model's states and the head's stored weights.
    encoded, weights = model.encode(TEXTS), saved(finetuned)
    logits = encoded.sequence_output @ weights["heads/entities/kernel"] + weights["heads/entities/bias"]
    is_real = encoded.input_mask == 1
    assert_allclose(found["logits"][is_real], logits[is_real], atol=1e-4)
    assert_allclose(found["probabilities"][is_real], softmax(logits[is_real], -1), atol=1e-5)


def test_squad(exported, model):
    questions = [("w1 !", text) for text in TEXTS]
    found, predictions = exported("answers", questions), model.predict(questions, "answers")
    for starts, ends, text, predicted in zip(
        found["start_logits"], found["end_logits"], TEXTS, predictions, strict=True
    ):
        places = {word: place for place, word in enumerate(text.split(), 4)} | {"": 0}  # no answer is read at [CLS]
        assert len(predicted["n_best"]) > 3
        for span in predicted["n_best"]:
            words = span["text"].split(" ")
            logits = starts[places[words[0]]], ends[places[words[-1]]]
            assert logits == pytest.approx((span["start_logit"], span["end_logit"]), abs=1e-4)
        padding = max(places.values()) + 2
        assert (starts[padding:] < -1000).all() and (ends[padding:] < -1000).all()


def test_experts(inputs):
    experts = {"block_layers": "attention,moe", "moe_num_experts": 32, "moe_intermediate_size": 12}
    config = write_config("experts.json", **experts)
    run = pretrain(**inputs | {"bert_config_file": config, "num_train_steps": 2}, mode="train")
    texts = [*TEXTS, "w7 " * 40]  # its tokens crowd into the same experts, which turn some away
    found = export(run, "model")("encode", texts)
    with load(run.output_dir, max_seq_length=64) as model:
        expected = model.encode(texts)
    assert_allclose(found["sequence_output"] * expected.input_mask[..., None], expected.sequence_output, atol=1e-4)
    assert_allclose(found["pooled_output"], expected.pooled_output, atol=1e-4)
