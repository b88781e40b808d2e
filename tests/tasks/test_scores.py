import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from mtf_bert.cli.main import mtf_bert
from mtf_bert.tasks.classification.scores import label_scores, multilabel_scores
from mtf_bert.tasks.head_task import correlations
from mtf_bert.tasks.squad.reader import Question
from mtf_bert.tasks.squad.scores import best_thresholds
from mtf_bert.tasks.tagging.tags import entity_scores

OUR_NAMES = {
    "HasAns_exact": "has_answer_exact_match",
    "HasAns_f1": "has_answer_f1",
    "NoAns_exact": "no_answer_exact_match",
    "NoAns_f1": "no_answer_f1",
    "HasAns_total": "has_answer_questions",
    "NoAns_total": "no_answer_questions",
}


def test_squad_gives_the_official_figures(shared, capsys):
    folder = shared / "squad"
    for case in json.loads((folder / "expected_scores.json").read_text())["scores"]:
        assert mtf_bert(["score", "squad", str(folder / case["data"]), str(folder / case["predictions"])]) == 0
        expected = {OUR_NAMES.get(key, key): value for key, value in case.items() if not isinstance(value, str)}
        assert json.loads(capsys.readouterr().out) == pytest.approx(expected, abs=1e-9)


def test_the_best_threshold():
    questions = [
        Question(name, "", "", answers, 0, True) for name, answers in (("a", ("x",)), ("b", ()), ("c", ("y",)))
    ]
    found = best_thresholds(questions, {"a": "x", "b": "z", "c": "y"}, {"a": -1.0, "b": 5.0, "c": 2.0})
    assert (found["best_f1"], found["best_f1_threshold"]) == (1.0, 2.0)


def test_worked_examples():
    found = label_scores(np.array([1, 1, 1, 0, 0]), np.array([1, 1, 0, 0, 1]), 2)
    assert found == pytest.approx({"eval_accuracy": 3 / 5, "eval_f1": 2 / 3, "eval_mcc": 1 / 6})
    found = correlations(np.array([1.0, 2, 3]), np.array([1.0, 2, 9]))
    assert found == pytest.approx({"eval_pearson": 8 / np.sqrt(2 * 38), "eval_spearman": 1})
    found = entity_scores([["B-a", "I-a", "O", "B-b"]], [["B-a", "B-a", "O", "B-b"]]).whole()
    assert found == pytest.approx(
        {"eval_precision": 1 / 3, "eval_recall": 1 / 2, "eval_f1": 0.4, "eval_accuracy": 3 / 4}
    )


@given(st.integers(2, 6), st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1))
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_scores_of_classes_are_scikit_learns(classes, pairs):
    truth, found = np.array(pairs).T % classes
    assert label_scores(truth, found, classes) == pytest.approx(
        {
            "eval_accuracy": metrics.accuracy_score(truth, found),
            "eval_f1": metrics.f1_score(truth, found, average="binary" if classes == 2 else "macro", zero_division=0),
            "eval_mcc": metrics.matthews_corrcoef(truth, found),
        }
    )


@given(st.lists(st.lists(st.booleans(), min_size=6, max_size=6), min_size=1))
def test_scores_of_several_labels_are_scikit_learns(marks):
    truth, found = np.hsplit(np.array(marks), 2)
    assert multilabel_scores(truth.sum(1), found.sum(1), (truth & found).sum(1)) == pytest.approx(
        {
            "eval_accuracy": metrics.accuracy_score(truth, found),
            "eval_f1": metrics.f1_score(truth, found, average="micro", zero_division=0),
        }
    )
