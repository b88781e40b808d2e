"""A small set: more epochs, and a classifier that starts from an embedding model's vectors."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import mtf_bert
from mtf_bert import UserError, finetune
from mtf_bert.cli.main import mtf_bert as command
from mtf_bert.config.heads import Head
from mtf_bert.finetuning import from_vectors
from mtf_bert.tasks.problem import Problem
from mtf_bert.text.labelled import LabelledText
from tests.support.finetuning import from_nothing, sentences, write_table
from tests.support.models import add_modules, write_model
from tests.support.samples import logged, make_vocabulary
from tests.support.settings import FinetuneSettings

TEXTS = [" ".join(words) for words in sentences(24, 0)]
DATA = {"text": TEXTS, "label": ["seven" if "w7" in text else "ab"[len(text) % 2] for text in TEXTS]}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("few") / "embedder", vocabulary=make_vocabulary())
    return add_modules(folder, "Pooling", prompts={"task": "w1 "}, default_prompt_name="task")


def few_shot(embedder, **more):
    return finetune(None, DATA, DATA, DATA, init_checkpoint=embedder, log_every_steps=1, train_batch_size=8, **more)


@pytest.fixture(scope="module")
def run(embedder):
    return few_shot(embedder, output_dir=embedder.parent / "run", save_checkpoints_steps=10)


def chances(predictions):
    return np.array([[*each["probabilities"].values()] for each in predictions])


def test_it_starts_as_scikit_learns_regression_on_the_vectors(embedder):
    with mtf_bert.load(embedder) as model:
        vectors = model.embed(TEXTS, normalize=True)
    expected = LogisticRegression(C=10, tol=1e-9, max_iter=9999).fit(vectors, DATA["label"]).predict_proba(vectors)
    start = few_shot(embedder, learning_rate=0, num_train_steps=1)
    assert chances(start.predictions) == pytest.approx(expected, abs=1e-3)


def test_it_trains_for_longer_and_resumes_exactly(embedder, run):
    assert run.step == 30
    shutil.copytree(run.output_dir, "run")
    assert logged(few_shot(embedder, output_dir="run", resume_from_step=10)) == logged(run)


def test_another_layout_gives_the_same_losses(embedder, run):
    split = few_shot(embedder, mesh_shape="b:2,m:2", layout="batch:b,num_heads:m", num_accumulation_steps=2)
    assert logged(split) == pytest.approx(logged(run), abs=1e-4)


@pytest.mark.parametrize("words", [("export", "--to=onnx"), ("convert", "--to=huggingface")])
def test_it_ships(run, words, capsys):
    pytest.importorskip("onnxruntime")
    assert command([words[0], run.output_dir, "shipped", words[1]]) == 0
    assert ("--nofrom_vectors" in capsys.readouterr().err) == (words[0] == "convert")
    with mtf_bert.load("shipped") as model:
        assert chances(model.predict(TEXTS)) == pytest.approx(chances(run.predictions), abs=1e-4)


def test_the_usual_head_is_kept_if_asked_or_for_many_examples(embedder, monkeypatch):
    def has_modules(run):
        return bool(json.loads(Path(run.output_dir, "run.json").read_text())["heads"]["classification"]["modules"])

    settings = {"train_examples": DATA, "init_checkpoint": embedder, "num_train_steps": 1}
    assert not has_modules(finetune(**settings, from_vectors=False))
    monkeypatch.setattr(from_vectors, "MOST_EXAMPLES_A_LABEL", 7)
    assert not has_modules(finetune(**settings))
    with pytest.raises(UserError, match="it needs a run without --long_texts windows"):
        finetune(**settings, from_vectors=True, long_texts="windows")


def test_a_head_over_vectors_does_not_pass_for_the_usual_one(run):
    with pytest.raises(UserError, match="can't change the head that the source already has"):
        few_shot(run.output_dir, from_vectors=False)


def test_several_labels_and_class_weights_count():
    vectors = np.random.default_rng(0).normal(size=(40, 5))
    present = np.column_stack([vectors[:, 0] > 0, vectors[:, 1] > 0.8, np.zeros(40, bool)])
    train = [LabelledText("", label=list(np.flatnonzero(row) + 1)) for row in present]
    problem = Problem("x", FinetuneSettings(class_weights=(1, 4, 1)), train, head=Head("multilabel", ("a", "b", "c")))
    layer = from_vectors.fitted_layer(problem, vectors)
    logits = vectors @ layer[:-1] + layer[-1]
    expected = LogisticRegression(C=10, tol=1e-9, class_weight={1: 4}).fit(vectors, present[:, 1].astype(int))
    assert logits[:, 1] == pytest.approx(expected.decision_function(vectors), abs=1e-2)
    assert np.array_equal(logits[:, 0] > 0, present[:, 0]) and (logits[:, 2] < -3).all()


@pytest.mark.parametrize(
    ("rows", "more", "steps"), [(64, {}, 100), (16, {}, 30), (640, {}, 120), (64, {"num_train_epochs": 3}, 12)]
)
def test_a_new_head_on_a_small_set_takes_enough_steps(tmp_path, monkeypatch, rows, more, steps):
    monkeypatch.setattr(
        "mtf_bert.finetuning.training.FineTuning.execute",
        lambda self, claim: self._run.result({"steps": self._run.steps}),
    )
    assert (
        finetune(**from_nothing(tmp_path), train_file=write_table("train.jsonl", rows), **more).metrics["steps"]
        == steps
    )
