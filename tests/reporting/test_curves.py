import json
from pathlib import Path

import numpy as np

from mtf_bert.reporting.curves import EVALUATION, TRAINING, draw_curves, panels_of, smoothed
from mtf_bert.storage.run_folder import RunFolder

FALLING, SCORE = ((1, 3.0), (2, 2.0), (3, 1.0)), ((3, 0.5),)


def test_smoothing_removes_noise_and_does_not_lag():
    line = np.linspace(5, 1, 500)
    found = np.array(smoothed(tuple(enumerate(line + np.random.default_rng(0).normal(0, 0.5, 500)))))
    errors = found[:, 1] - line
    assert found[:, 0].tolist() == list(range(500)) and errors.std() < 0.15 and abs(errors.mean()) < 0.05


def test_each_curve_is_drawn_once_with_its_evaluation():
    training = {"loss": FALLING, "task_loss": FALLING, "learning_rate": SCORE, "tokens_seen": FALLING}
    evaluation = {"eval_loss": ((3, 2.0),), "eval_f1": SCORE, "eval_macro_f1": SCORE, "eval_auc": ((3, 0.9),)}
    assert {title: list(curves) for title, curves in panels_of(training, evaluation).items()} == {
        "loss": [TRAINING, EVALUATION],
        "evaluation scores": ["f1, macro_f1", "auc"],
        "learning_rate": [TRAINING],
    }


def test_each_of_several_tasks_has_its_own_loss():
    training = {"loss": FALLING, "a_loss": FALLING[1:], "b_loss": FALLING[2:]}
    panels = panels_of(training, {"a_eval_loss": SCORE, "b_eval_loss": ((3, 0.7),)})
    assert [each.get(EVALUATION) for each in panels.values()] == [None, SCORE, ((3, 0.7),)]


def test_a_scorers_names_are_not_mathematics():
    Path("metrics.jsonl").write_text(json.dumps({"step": 1, "loss": 2}) + "\n")
    Path("evaluations.jsonl").write_text(json.dumps({"step": 1, "$\\frac{$": 0.5, "$\\sqrt{$": 7}) + "\n")
    draw_curves(RunFolder("."))
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")
