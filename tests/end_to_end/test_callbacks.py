"""Following a run from Python: callbacks, the history, a scorer, and columns as data."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from mtf_bert import UserError, finetune, pretrain
from mtf_bert.text.memory import memory_rows
from tests.support.finetuning import from_nothing, sentences
from tests.support.processes import needs_jax
from tests.support.samples import logged


def lines_of(run, name):
    return list(map(json.loads, Path(run.output_dir, name).read_text().splitlines()))


def test_a_callback_gets_every_line_and_can_stop_the_run(inputs, one_device):
    seen = []
    stop_at_4 = [seen.append, lambda line: line["step"], lambda line: np.int64(line["step"]) == 4]
    run = pretrain(**inputs, steps_per_eval=3, callbacks=stop_at_4)
    assert run.step == 4 and run.metrics["masked_lm_loss"] == seen[-1]["masked_lm_loss"]
    assert [(line["step"], "evaluated_on" in line) for line in seen] == [(1, 0), (2, 0), (3, 0), (3, 1), (4, 0), (4, 1)]
    assert [line for line in seen if "evaluated_on" not in line] == run.history == lines_of(run, "metrics.jsonl")
    assert [line for line in seen if "evaluated_on" in line] == run.evaluations == lines_of(run, "evaluations.jsonl")
    resumed = pretrain(output_dir=run.output_dir)
    assert [line["loss"] for line in resumed.history] == logged(one_device)


def test_an_evaluation_can_stop_the_run_at_its_own_step(inputs, capsys):
    assert pretrain(**inputs, steps_per_eval=2, callbacks=lambda line: "evaluated_on" in line).step == 2
    assert "A callback stopped the run at step 2" in capsys.readouterr().out


def test_a_callbacks_error_loses_no_step(inputs):
    with pytest.raises(ZeroDivisionError, match="saved at step 2"):
        pretrain(**inputs, mode="train", output_dir="run", callbacks=[lambda line: 1 / (line["step"] - 2)])
    assert Path("run/model.ckpt-2.index").exists()
    with pytest.raises(UserError, match="callbacks holds 'print'"):
        pretrain(**inputs, callbacks=["print"])


def test_columns_as_data_and_a_function_as_scorer(tmp_path):
    words = [*sentences(32, 0)]
    columns = {"text": [" ".join(each) for each in words], "label": np.array(["w7" in each for each in words], int)}

    def score(records):
        return {"right": np.mean([each["example"]["label"] == each["prediction"]["label"] for each in records])}

    settings = from_nothing(tmp_path) | {"num_train_steps": 2, "best_metric": "right", "best_is": "highest"}
    run = finetune(None, columns, columns, {"text": columns["text"][:3]}, scorer=score, **settings)
    assert run.metrics["right"] == run.metrics["eval_accuracy"] == run.best["right"] and len(run.predictions) == 3


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"text": ["a", "b"], "label": [1]}, "'text' has 2 values and 'label' has 1"),
        ({"train": [{"text": "a"}], "test": [{"text": "b"}]}, "Give one split of it"),
        ({"text": "ab", "label": "cd"}, "a list for each column"),
        ({}, "a list for each column"),
    ],
)
def test_a_mapping_that_is_no_table_is_refused(data, message):
    with pytest.raises(UserError, match=message):
        memory_rows(data, "train_examples", "text")


@needs_jax
@pytest.mark.slow
def test_a_callback_stops_all_processes(inputs):
    mesh = {"platform": "cpu", "process_count": 2, "mesh_shape": "all:2", "layout": "batch:all"}
    assert 2 <= pretrain(**inputs, **mesh, callbacks=[lambda line: line["step"] == 2]).step < 6


def test_a_finished_run_takes_another_function_as_scorer(one_device):
    shutil.copytree(one_device.output_dir, "run")
    assert "one" in pretrain(output_dir="run", scorer=lambda rows: {"one": 1}).metrics
    assert "two" in pretrain(output_dir="run", scorer=lambda rows: {"two": 2}).metrics
