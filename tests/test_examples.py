import runpy

import pytest

from tests.support.finetuning import write_squad, write_table
from tests.support.samples import ROOT


def example(name):
    return runpy.run_path(str(ROOT / "examples" / name))["main"]


def test_custom_head_learns():
    losses = example("custom_head.py")()
    assert losses[0] > 0.6 and losses[-1] < 0.1


def test_classification(one_device):
    found = example("classification.py")(
        write_table("train.jsonl", 40), write_table("dev.jsonl", 9), one_device.output_dir
    )
    assert found["probabilities"].keys() == {"no", "yes"} and found["score"] >= 0.5


def test_squad(one_device):
    found = example("squad.py")(write_squad("train.json", 40), write_squad("dev.json", 9), one_device.output_dir)
    assert found["answer"] == "Dracula is a novel by Bram Stoker."[found["start"] : found["end"]]


def test_own_task_learns(one_device):
    run = example("own_task.py")(one_device.output_dir)
    assert run.metrics["eval_error"] < 0.5 and run.predictions[0]["estimate"] == pytest.approx(3, abs=0.7)
