"""Scores by class, against scikit-learn's."""

import csv
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight

from mtf_bert.config.declare import make_settings
from mtf_bert.config.heads import Head
from mtf_bert.messages import UserError
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.tasks.breakdown import MOST_DRAWN, MOST_MISTAKES
from mtf_bert.tasks.class_report import draw_confusion, report
from mtf_bert.tasks.class_weights import balanced, given_weights
from mtf_bert.tasks.classification import ranking
from mtf_bert.tasks.classification.labels import MultiHot
from mtf_bert.tasks.classification.task import Classification
from mtf_bert.tasks.tagging.breakdown import EntityBreakdown
from mtf_bert.tasks.tagging.reader import Sentence
from mtf_bert.text.labelled import LabelledText
from tests.support.reading import problem_of
from tests.support.settings import TaskSettings


def evaluated(kind, truth, logits, names=None, text="row {}"):
    count = logits.shape[1]
    task = Classification("task", Head(kind, names or tuple(f"c{n}" for n in range(count))))
    labels = [MultiHot(np.flatnonzero(x), count) if kind == "multilabel" else int(x) for x in truth]
    examples = [LabelledText(text.format(n), None, x, f"dev.csv, line {n + 2},") for n, x in enumerate(labels)]
    breakdown = task.breakdown(examples)
    for n in reversed(range(len(examples))):
        breakdown.add(n, task.decode(examples[n], [], {"logits": logits[n][None]}))
    return breakdown


def drawn(kind, count, rows=600):
    """Rounding the logits makes ties."""
    draw = np.random.default_rng(count)
    truth = draw.random((rows, count)) < 0.2 if kind == "multilabel" else draw.integers(0, count**2, rows) ** 0.5 // 1
    marks = truth if kind == "multilabel" else np.eye(count)[truth := truth.astype(int)]
    logits = (draw.normal(size=(rows, count)) + marks).round(1)
    chances = 1 / (1 + np.exp(-logits)) if kind == "multilabel" else np.exp(logits) / np.exp(logits).sum(1)[:, None]
    return truth, marks, logits, chances


@pytest.mark.parametrize(("kind", "count"), [("classification", 2), ("classification", 5), ("multilabel", 4)])
def test_scores_are_scikit_learns(kind, count):
    truth, marks, logits, chances = drawn(kind, count)
    breakdown, found = evaluated(kind, truth, logits), logits > 0 if kind == "multilabel" else logits.argmax(1)
    ours = [breakdown.by_class()[name] for name in ("precision", "recall", "f1", "support")]
    np.testing.assert_allclose(ours, metrics.precision_recall_fscore_support(truth, found))
    assert breakdown.scores()["eval_macro_f1"] == pytest.approx(metrics.f1_score(truth, found, average="macro"))
    auc = metrics.roc_auc_score(marks, chances)  # a softmax's rounding breaks some ties
    assert breakdown.scores()["eval_auc"] == pytest.approx(auc, abs=1e-12 if kind == "multilabel" else 1e-3)
    if kind == "multilabel":
        matrix = metrics.multilabel_confusion_matrix(truth, found).reshape(-1, 4)[:, ::-1]
        confidences = np.where(truth != found, np.abs(chances - truth), 0).max(1)
    else:
        matrix, confidences = metrics.confusion_matrix(truth, found), chances.max(1) * (truth != found)
    np.testing.assert_array_equal(breakdown.confusion().counts, matrix)
    expected = np.sort(confidences[confidences > 0])[::-1][:MOST_MISTAKES]
    assert [each[0] for each in breakdown.mistakes()] == pytest.approx(expected)
    assert all(confidences[int(each[3][4:])] == pytest.approx(each[0]) for each in breakdown.mistakes())


def test_many_classes_get_a_sampled_auc_and_a_small_picture(monkeypatch):
    monkeypatch.setattr(ranking, "MOST_KEPT", 30 * 150)
    truth, marks, logits, chances = drawn("classification", 30)
    breakdown, occurs = evaluated("classification", truth, logits), marks.any(0)
    auc = metrics.roc_auc_score(marks[:, occurs], chances[:, occurs])
    assert 0 < abs(breakdown.scores()["eval_auc"] - auc) < 0.01
    counts = breakdown.confusion().counts
    assert counts.shape == (MOST_DRAWN + 1,) * 2 and counts.sum() == len(truth)


@pytest.mark.parametrize(
    ("kind", "name", "score"),
    [
        ("classification", "f1", metrics.f1_score),
        ("classification", "mcc", metrics.matthews_corrcoef),
        ("classification", "accuracy", metrics.accuracy_score),
        ("classification", "macro_f1", lambda *both: metrics.f1_score(*both, average="macro")),
        ("multilabel", "f1", lambda *both: metrics.f1_score(*both, average="micro")),
    ],
)
def test_no_threshold_beats_the_chosen_one(kind, name, score):
    truth, _, logits, chances = drawn(kind, 2, rows=60)
    chances = (chances if kind == "multilabel" else chances[:, 1]).round(9)
    chosen = evaluated(kind, truth, logits).best_threshold(name)
    assert score(truth, chances > chosen) == pytest.approx(max(score(truth, chances > x) for x in {0, *chances.flat}))


def test_entity_types():
    sentence = Sentence(tuple("abcde"), ("B-PER", "I-PER", "O", "B-LOC", "B-PER"), "dev.conll", 7)
    breakdown = EntityBreakdown(("O", "B-PER", "I-PER", "B-LOC"), [sentence])
    breakdown.add(0, {"tags": ["B-PER", "O", "O", "B-PER", "B-PER"], "scores": [1, 0.6, 1, 0.8, 1]})
    scores = {name: each.tolist() for name, each in breakdown.by_class().items()}
    assert breakdown.names == ["LOC", "PER"] and (scores["support"], scores["predicted"]) == ([1, 2], [0, 3])
    assert (scores["precision"], scores["recall"]) == ([0, 1 / 3], [0, 1 / 2])
    assert breakdown.confusion().counts.tolist() == [[0, 1, 0], [0, 2, 1], [0, 0, 1]]
    assert breakdown.mistakes() == [(0.8, "B-LOC", "B-PER", "d", "a b c d e", "dev.conll, line 10")]


def test_names_and_texts_stay_text_and_others_files_stay(capsys):
    problem = problem_of([{"text": "a", "label": 0}, {"text": "b", "label": 1}])
    names = ("$\\frac{$ \x1b[2J", "=SUM(A1)", "紧急")
    breakdown = evaluated("classification", [0, 1, 1, 2], np.eye(3)[[0, 0, 0, 0]], names, '=HYPERLINK("x{}")\r\n\ud800')
    report(breakdown, problem, RunFolder("."), "", 3)
    screen = capsys.readouterr()
    assert "\x1b" not in screen.out + screen.err and "never predicts '=SUM(A1)', '紧急'" in screen.err
    assert Path("eval_confusion.png").read_bytes().startswith(b"\x89PNG")
    first = next(csv.DictReader(Path("eval_mistakes.csv").read_text().splitlines()))
    assert (first["label"], first["text"]) == ("'=SUM(A1)", '\'=HYPERLINK("x1") \\ud800')
    panel = draw_confusion(breakdown.confusion(), names, "").axes[0]
    assert [each.get_text() for each in panel.get_yticklabels()] == ["$\\frac{$ \\x1b[2J", "=SUM(A1)", "label 3"]

    theirs = [Path(name) for name in ("eval_classes.csv", "eval_mistakes.csv", "eval_confusion.png")]
    for path in theirs:
        path.write_text("mine")
        with pytest.raises(UserError, match="did not write"):
            RunFolder(".").check_is_ours([each.name for each in theirs if each != path])
    report(breakdown, problem, RunFolder("."), "", 3)
    assert [path.read_text() for path in theirs] == ["mine"] * 3 and capsys.readouterr().err.count("stays as") == 3


def test_balanced_weights_are_scikit_learns():
    labels = np.array([0] * 9 + [1] * 2 + [2])
    assert balanced(np.bincount(labels)) == pytest.approx(
        compute_class_weight("balanced", classes=np.arange(3), y=labels)
    )


def weights(asked):
    return given_weights(make_settings(TaskSettings, {"class_weights": asked}).class_weights, ("ok", "Late, or lost"))


@pytest.mark.parametrize(
    "asked", ["1,2.5", [1, 2.5], np.array([1, 2.5]), "late, or lost=2.5", {"Late, or lost": 2.5, "ok": 1}]
)
def test_ways_to_give_weights(asked):
    assert weights(asked) == [1, 2.5]


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ("balance", "takes `balanced`"),
        ("3", "gives 1 for 2 labels"),
        ("1,-2", "must be from"),
        ("1,nan", "must be from"),
        ("okk=2", "Did you mean 'ok'"),
        ("ok=2,OK=3", "twice"),
        ("ok=2,3", "takes `balanced`"),
    ],
)
def test_wrong_weights(asked, message):
    with pytest.raises(UserError, match=message):
        weights(asked)
