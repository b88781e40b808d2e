"""Class weights in the loss, and a decision threshold that travels with the model."""

import csv
import json
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import special
from sklearn import metrics
from sklearn.utils.class_weight import compute_sample_weight

from mtf_bert import UserError, finetune, load
from mtf_bert.cli.main import mtf_bert
from mtf_bert.commands.inference import find_source
from mtf_bert.config.heads import Head
from mtf_bert.config.using import SourceSettings
from mtf_bert.tasks.class_report import fix_for_ignored
from tests.support.models import change_json, write_model
from tests.support.reading import problem_of
from tests.support.samples import logged, saved

HEADS = {
    "classification": Head("classification", ("ok", "urgent")),
    "multilabel": Head("multilabel", ("a", "b", "c")),
    "tagging": Head("tagging", ("O", "B-x", "B-y")),
}
DRAW = random.Random(0)
TEXTS = [" ".join(DRAW.choices(["the", "cat", "sat", "on", "mat"], k=DRAW.randint(2, 7))) for _ in range(16)]
TAGS = [[{"cat": "B-x", "mat": "B-y"}.get(word, "O") for word in text.split()] for text in TEXTS]
ROWS = {
    "classification": [{"text": x, "label": "ok" if n % 4 else "urgent"} for n, x in enumerate(TEXTS)],
    "multilabel": [{"text": x, "label": ["a"] * (n % 2) + ["b"] * (n < 3) + ["c"]} for n, x in enumerate(TEXTS)],
    "tagging": [{"tokens": text.split(), "tags": tags} for text, tags in zip(TEXTS, TAGS, strict=True)],
}
ROWS["multilabel"][0]["label"] = ["b"]


def model_for(kind):
    write_model("model", {kind: HEADS[kind]}, layer_output_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    return {"init_checkpoint": "model", "train_examples": ROWS[kind], "train_batch_size": 16, "log_every_steps": 1}


def expected_loss(kind, weights):
    """Works out the first step's loss in NumPy, as Keras's `class_weight` and PyTorch's `pos_weight` define it."""
    tensors, labels = find_source("model", SourceSettings()).tensors(), HEADS[kind].labels
    kernel, bias = (tensors[f"heads/{kind}/{name}"].read() for name in ("kernel", "bias"))
    with load("model") as model:
        encoded = model.encode(TEXTS)
    if kind == "multilabel":
        logits, marks = (
            encoded.pooled_output @ kernel + bias,
            np.array([[x in r["label"] for x in labels] for r in ROWS[kind]]),
        )
        weights = (~marks).sum(0) / marks.sum(0) if weights == "balanced" else weights
        return -np.mean(weights * marks * special.log_expit(logits) + ~marks * special.log_expit(-logits))
    states, truth = encoded.pooled_output, [labels.index(row.get("label", labels[0])) for row in ROWS[kind]]
    if kind == "tagging":
        states = np.concatenate([x[1 : len(tags) + 1] for x, tags in zip(encoded.sequence_output, TAGS, strict=True)])
        truth = [labels.index(tag) for tags in TAGS for tag in tags]
    weights = compute_sample_weight(weights if weights == "balanced" else dict(enumerate(weights)), truth)
    losses = -special.log_softmax(states @ kernel + bias, 1)[range(len(truth)), truth]
    return np.mean(losses * weights)


@pytest.mark.parametrize(
    ("kind", "weights"), [("classification", [0.2, 3]), ("multilabel", "balanced"), ("tagging", "balanced")]
)
def test_the_weighted_loss_is_numpys(kind, weights):
    run = finetune(**model_for(kind), class_weights=weights, num_train_steps=1)
    assert logged(run) == pytest.approx([expected_loss(kind, weights)], abs=1e-5)


def first_gradient_norm(**settings):
    """Adam's first moment after one step is a tenth of the gradient."""
    run = finetune(**settings, num_train_steps=1)
    moments = (x for name, x in saved(run).items() if name.endswith("adam_m"))
    return 10 * sum((x**2).sum() for x in moments) ** 0.5, run


def test_clipping_stays_on_and_does_not_undo_the_weights():
    settings = model_for("classification") | {"class_weights": [50, 900]}
    norm, run = first_gradient_norm(**settings)
    limit = np.sqrt(np.mean([900**2 if row["label"] == "urgent" else 50**2 for row in ROWS["classification"]]))
    assert json.loads(Path(run.output_dir, "run.json").read_text())["settings"]["clip_gradients"]
    assert logged(run, "grad_norm")[0] > 1.1 * limit and norm == pytest.approx(limit, rel=1e-3)


@pytest.mark.slow
def test_equal_weights_scale_a_clipped_step_and_clipping_can_be_turned_off():
    settings = model_for("tagging") | {"class_weights": [7] * len(HEADS["tagging"].labels)}
    assert first_gradient_norm(**settings)[0] == pytest.approx(7, rel=1e-3)
    norm, run = first_gradient_norm(**settings, clip_gradients=False)
    assert norm == pytest.approx(logged(run, "grad_norm")[0], rel=1e-3) and norm > 7.5


@pytest.mark.slow
@pytest.mark.parametrize("kind", HEADS)
def test_the_layout_changes_no_weighted_loss(kind):
    settings = model_for(kind) | {"class_weights": "balanced", "num_train_steps": 3, "learning_rate": 0.01}
    expected = logged(finetune(**settings))
    for where in ({}, {"platform": "cpu"}, {"simulate_tpu": True, "iterations_per_loop": 1}):
        found = finetune(**settings, mesh_shape="b:2,m:2", num_accumulation_steps=2, **where)
        assert logged(found) == pytest.approx(expected, abs=1e-4)


def decisions(source, **options):
    with load(source) as model:
        found = model.predict(TEXTS, **options)
    return [each["label"] == "urgent" for each in found], np.array([each["probabilities"]["urgent"] for each in found])


def threshold_of(source):
    return find_source(source, SourceSettings()).head()[1].threshold


def test_a_chosen_threshold_travels(capsys):
    rows, truth = ROWS["classification"], [n % 4 == 0 for n in range(16)]
    settings = model_for("classification") | {"eval_examples": rows, "output_dir": "run", "learning_rate": 0.01}
    worst_is_best = {"best_metric": "eval_loss", "best_is": "highest", "num_train_steps": 2, "steps_per_eval": 1}
    run = finetune(**settings, **worst_is_best, decision_threshold="mcc", predict_examples=TEXTS)
    chosen, best = run.metrics["eval_threshold"], run.best["eval_threshold"]
    assert run.best["step"] == 1 and (threshold_of("run"), threshold_of("run/best")) == (chosen, best) != (best, chosen)
    assert json.loads(Path("run/run.json").read_text())["format_version"] == 4

    found, chances = decisions("run/best")
    assert (
        found == list(chances > best) == [each["label"] == "urgent" for each in run.predictions] != list(chances > 0.5)
    )
    highest = max(metrics.matthews_corrcoef(truth, chances > each) for each in chances)
    assert run.best["eval_mcc"] == pytest.approx(highest) == metrics.matthews_corrcoef(truth, found)
    assert run.best["eval_auc"] == pytest.approx(metrics.roc_auc_score(truth, chances))
    mistakes = csv.DictReader(Path("run/eval_mistakes.csv").read_text().splitlines())
    assert sorted(x["text"] for x in mistakes) == sorted(
        x for x, a, b in zip(TEXTS, truth, found, strict=True) if a != b
    )
    assert "eval_f1 is that of the class 'urgent'. By label at step 1" in capsys.readouterr().out

    for source, form in (("run/best", "huggingface"), ("huggingface", "google")):
        assert mtf_bert(["convert", source, form, "--to", form]) == 0 and threshold_of(form) == best


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["classification", "multilabel"])
def test_exports_decide_by_the_threshold(kind):
    from mtf_bert.compat import internals, tf2

    settings = model_for(kind) | {"eval_examples": ROWS[kind], "output_dir": "run", "num_train_steps": 1}
    threshold = finetune(**settings, decision_threshold="f1").metrics["eval_threshold"]
    assert mtf_bert(["export", "run", "onnx", "--to", "onnx"]) == mtf_bert(["export", "run", "saved"]) == 0
    key = "label" if kind == "classification" else "labels"
    with load("run") as model, load("onnx") as onnx:
        expected, encoded = [each[key] for each in model.predict(TEXTS)], model.encode(TEXTS)
        assert [each[key] for each in onnx.predict(TEXTS)] == expected
        assert [each[key] for each in onnx.predict(TEXTS, decision_threshold=0.5)] != expected
    with internals.eager_mode():
        inputs = {
            "input_ids": encoded.input_ids,
            "input_mask": encoded.input_mask,
            "segment_ids": 0 * encoded.input_ids,
        }
        served = tf2.saved_model.load("saved").signatures["serving_default"](**inputs)
    if kind == "classification":
        assert [each.decode() for each in served["labels"].numpy()] == expected
    else:
        assert [list(np.array(HEADS[kind].labels)[each]) for each in served["present"].numpy()] == expected
    assert json.loads(Path("saved/export.json").read_text())["heads"]["classification"]["threshold"] == threshold


@pytest.mark.slow
def test_a_threshold_changes_only_when_asked(capsys):
    rows = ROWS["classification"]
    first = finetune(**model_for("classification"), eval_examples=rows, output_dir="run", num_train_steps=1)
    assert "eval_threshold" not in first.metrics and json.loads(Path("run/run.json").read_text())["format_version"] == 4
    assert "never predicts" in capsys.readouterr().err
    with pytest.raises(UserError, match="--class_weights from none to balanced has no effect"):
        finetune(output_dir="run", train_examples=rows, class_weights="balanced")
    again = {"output_dir": "run", "do_eval": True}
    chosen = finetune(**again, eval_examples=rows, decision_threshold="mcc").metrics["eval_threshold"]
    assert finetune(**again, eval_examples=rows[:5]).metrics["eval_threshold"] == chosen == threshold_of("run")
    swapped = finetune(init_checkpoint="run", eval_examples=rows, labels="urgent,ok")
    assert swapped.metrics["eval_threshold"] == pytest.approx(1 - chosen)
    finetune(**again, eval_examples=rows, decision_threshold=0.25)
    assert finetune(output_dir="run", train_examples=rows, num_train_steps=2).step == 2 and threshold_of("run") == 0.25
    assert threshold_of("run/model.ckpt-1") == 0.25
    finetune(init_checkpoint="run", train_examples=rows, num_train_steps=1, output_dir="further")
    assert threshold_of("further") is None


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("classification", {"decision_threshold": 1.5}, "below 1"),
        ("classification", {"decision_threshold": "mc"}, "Did you mean 'mcc'"),
        ("classification", {"decision_threshold": "f1"}, "Give --eval_file"),
        ("classification", {"decision_threshold": 0.3, "labels": "ok,urgent,late"}, "is for two classes"),
        ("multilabel", {"decision_threshold": "mcc"}, "give f1 or a number"),
        ("tagging", {"decision_threshold": 0.3}, "on tagging: it needs two classes"),
        (
            "classification",
            {"class_weights": "balanced", "train_examples": [{"text": "a", "label": 0.5}]},
            "is regression",
        ),
    ],
)
def test_flags_that_do_not_suit_the_task(kind, settings, message):
    with pytest.raises(UserError, match=message):
        finetune(**{"init_checkpoint": write_model("model"), "train_examples": ROWS[kind]} | settings)


def test_a_stored_threshold_is_checked():
    change_json(
        Path(write_model("model", {"classification": HEADS["classification"]}), "config.json"), mtf_bert_threshold=7
    )
    with pytest.raises(UserError, match="between 0 and 1"):
        load("model")


@pytest.mark.parametrize(("rare", "advice"), [(10, "training for longer"), (2, "--class_weights balanced")])
def test_class_weights_are_advised_only_for_a_rare_class(rare, advice):
    problem = problem_of([{"text": f"t{n}", "label": "a" if n < rare else "b"} for n in range(20)])
    fix = fix_for_ignored(problem, SimpleNamespace(names=["a", "b"]), [0])
    assert advice in fix and ("class_weights" in fix) == (rare == 2)
