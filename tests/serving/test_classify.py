"""Classifying by the names of labels."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax

from mtf_bert import UserError, load
from mtf_bert.cli.main import mtf_bert
from mtf_bert.config.heads import Head
from mtf_bert.weights.finding import open_source
from tests.support.models import add_modules, exported_model, random_source, write_model

pytest.importorskip("onnxruntime")
TEXTS, LABELS = ["the cat sat", "on the mat", ""], ["cat", "mat", "sat on"]


def entailment_model(labels=("neutral", "ENTAILMENT", "contradiction")):
    return exported_model("nli", random_source({"nli": Head("classification", labels)}))


def chances(predictions):
    return np.array([list(each["probabilities"].values()) for each in predictions])


def test_an_entailment_model_and_the_command(capsys):
    model = load(entailment_model())
    pairs = chances(model.predict([(text, f"the {label}") for text in TEXTS for label in LABELS])).reshape(3, 3, 3)
    found = model.classify(TEXTS, LABELS, "the {}", multi_label=True)
    assert chances(found) == pytest.approx(pairs[..., 1] / pairs[..., 1:].sum(-1), abs=1e-5)
    assert [each["labels"] for each in found] == [np.compress(row > 0.5, LABELS).tolist() for row in chances(found)]
    assert model.classify(TEXTS[0], "cat", "the {}")[0]["score"] == pytest.approx(chances(found)[0, 0], abs=1e-5)

    Path("new.csv").write_text("id,text\n" + "".join(f"{n},{text}\n" for n, text in enumerate(TEXTS)))
    flags = ["--input=new.csv", "--candidate_labels", ",".join(LABELS), "--keep_columns=id"]
    assert mtf_bert(["predict", "nli", *flags]) == 0
    lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert lines == [{"id": str(n), **each} for n, each in enumerate(model.classify(TEXTS, LABELS))]
    assert chances(lines).sum(1) == pytest.approx(1)
    for flag in ("--decision_threshold=0.5", "--text_pair_column=id"):
        assert mtf_bert(["predict", "nli", *flags, flag]) == 1 and "has no effect" in capsys.readouterr().err
    assert mtf_bert(["predict", "nli", "--multi_label"]) == 1 and "--candidate_labels" in capsys.readouterr().err


def test_only_the_text_is_cut_short(capsys):
    model, label = load(entailment_model(), max_seq_length=12), "cat sat on the mat cat"
    long, cut = model.classify(["the cat on " + "mat " * 20, "the cat on"], [label], "{}")
    assert long == cut and "1 of 2 texts" in capsys.readouterr().err
    with pytest.raises(UserError, match="leaves no room"):
        model.classify("the", [label * 2], "{}")


def test_an_embedding_model_takes_the_nearest_label():
    with load(exported_model("embedder", open_source(add_modules(write_model("folder"), "Pooling")))) as model:
        for labels in (LABELS, LABELS[::-1]):
            cosines = model.embed(TEXTS, normalize=True) @ model.embed(labels, normalize=True).T
            found = model.classify(TEXTS, labels)
            assert chances(found) == pytest.approx(softmax(20 * cosines, 1), abs=1e-4)
            assert [each["label"] for each in found] == [labels[n] for n in cosines.argmax(1)]
        with pytest.raises(UserError, match="use an entailment model"):
            model.classify(TEXTS, LABELS, multi_label=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([[]], "give the labels"), (["a,,b"], "empty"), ([["a", "a"]], "twice"), ([LABELS, "about"], "where the label")],
)
def test_bad_labels(arguments, message):
    with pytest.raises(UserError, match=message):
        load(entailment_model()).classify(TEXTS, *arguments)


def test_another_classifier_is_refused():
    with pytest.raises(UserError, match="has no label 'entailment'"):
        load(entailment_model(("LABEL_0", "LABEL_1", "LABEL_2"))).classify(TEXTS, LABELS)


@pytest.mark.slow
def test_the_scores_are_those_of_the_zero_shot_pipeline():
    transformers = pytest.importorskip("transformers", reason="needs the `peers` extra")
    name, labels = "cross-encoder/nli-deberta-v3-xsmall", ["travel", "cooking", "a sport, or a game"]
    texts = ["The ferry leaves at 7:45.", "Zoë simmers the rice for ten minutes!", "They scored twice. " * 150]
    theirs = transformers.pipeline("zero-shot-classification", name)
    with load(name) as model:
        for options in ({}, {"multi_label": True, "hypothesis_template": "It is about {}."}):
            for ours, expected in zip(
                model.classify(texts, labels, **options), theirs(texts, labels, **options), strict=True
            ):
                scores = dict(zip(expected["labels"], expected["scores"], strict=True))
                print(f"largest difference {max(abs(ours['probabilities'][x] - scores[x]) for x in labels):.1e}")
                assert ours["probabilities"] == pytest.approx(scores, abs=1e-4)
