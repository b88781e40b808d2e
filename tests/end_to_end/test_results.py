"""A score means what it says: its direction, its data, its size and its step."""

import json
import shutil
from pathlib import Path

import pytest

from mtf_bert import UserError, finetune, pretrain
from mtf_bert.data.tfrecord import read_examples
from tests.support.finetuning import from_nothing, write_table
from tests.support.samples import make_corpus

SCORER = """
def score(records):
    wrong = [each["example"]["label"] != each["prediction"]["label"] for each in records]
    return {"eval_error": sum(wrong) / len(wrong)}
"""


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def origins(folder):
    return json.loads(Path(folder, "results.json").read_text())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A classifier that has learned, evaluated on its way, and kept its best by a scorer's error rate."""
    folder = tmp_path_factory.mktemp("results")
    (folder / "mine.py").write_text(SCORER)
    dev = write_table(folder / "dev.jsonl", 30, seed=1)
    data = {"train_file": write_table(folder / "train.jsonl", 200), "eval_file": dev, "predict_file": dev}
    best = {"scorer": f"{folder}/mine.py:score", "best_metric": "eval_error", "best_is": "lowest"}
    steps = {"num_train_steps": 36, "steps_per_eval": 4, "max_seq_length": 16}
    return finetune(**from_nothing(folder) | data | best | steps, output_dir=folder / "run")


def test_a_scorer_gets_names_on_both_sides(trained):
    history = lines(f"{trained.output_dir}/evaluations.jsonl")
    assert [each["eval_error"] for each in history] == pytest.approx([1 - each["eval_accuracy"] for each in history])


def test_the_best_follows_the_stated_direction(trained):
    errors = [each["eval_error"] for each in lines(f"{trained.output_dir}/evaluations.jsonl")]
    assert trained.best["eval_error"] == min(errors) < max(errors)


def test_a_metric_that_is_not_built_in_needs_its_direction():
    Path("mine.py").write_text(SCORER)
    data = {"train_file": write_table("t.jsonl", 9), "eval_file": write_table("d.jsonl", 9, seed=1)}
    with pytest.raises(UserError, match="--best_is lowest or --best_is highest"):
        finetune(**from_nothing(".") | data, scorer="mine.py:score", best_metric="eval_error", output_dir="run")
    assert not Path("run").exists()


def test_a_tasks_name_does_not_decide_the_direction():
    for name in ("glossary", "other"):
        write_table(f"{name}.jsonl", 100)
        Path(f"{name}.yaml").write_text(f"train_file: {name}.jsonl\neval_file: {write_table('d.jsonl', 30, seed=1)}")
    steps = {"num_train_steps": 36, "steps_per_eval": 3, "max_seq_length": 16}
    tasks = ["glossary.yaml", "other.yaml"]
    run = finetune(**from_nothing(".") | steps, tasks=tasks, best_metric="glossary_eval_accuracy")
    scores = [each["glossary_eval_accuracy"] for each in lines(f"{run.output_dir}/evaluations.jsonl")]
    assert run.best["glossary_eval_accuracy"] == max(scores) > min(scores)


def test_each_result_names_its_data_its_size_and_its_step(trained):
    listed, best = origins(trained.output_dir), trained.best["step"]
    assert {name: each["step"] for name, each in listed.items()} == {
        "eval_results.txt": 36,
        **dict.fromkeys(("predictions.jsonl", "test_results.tsv"), best),
        **dict.fromkeys(("eval_classes.csv", "eval_mistakes.csv", "eval_confusion.png"), best),
    }
    assert {(Path(each["data"]).name, each["size"]) for each in listed.values()} == {("dev.jsonl", "30 examples")}


def test_scores_on_other_data_leave_the_runs_own(trained):
    shutil.copytree(trained.output_dir, "run")
    before = {name: Path("run", name).read_bytes() for name in ("eval_results.txt", "eval_classes.csv", "best.json")}
    other = finetune(output_dir="run", do_eval=True, eval_file=write_table("test.jsonl", 11, seed=2))
    assert before == {name: Path("run", name).read_bytes() for name in before}
    (folder,) = Path("run/other_data").iterdir()
    assert origins(folder)["eval_results.txt"]["size"] == "11 examples"
    assert f"eval_loss = {other.metrics['eval_loss']:.3f}"[:-1] in (folder / "eval_results.txt").read_text()


def test_another_dev_set_scores_the_best_again_and_old_predictions_go(trained, capsys):
    shutil.copytree(trained.output_dir, "run")
    opposite = write_table("opposite.jsonl", 30, lambda words: "no" if "w7" in words else "yes", seed=2)
    more = {"num_train_steps": 44, "best_metric": "eval_loss", "early_stopping_patience": 30}
    run = finetune(output_dir="run", eval_file=opposite, **more)
    assert f"of step {trained.best['step']}, was scored again on" in capsys.readouterr().out
    assert run.best["evaluated_on"]["data"] == str(Path(opposite).resolve()) and run.best["eval_accuracy"] < 0.5
    assert run.best["eval_loss"] <= run.metrics["eval_loss"]
    has_moved = run.best["step"] != trained.best["step"]
    assert Path("run/predictions.jsonl").exists() != has_moved


def test_predictions_of_earlier_weights_are_set_aside():
    data = {"train_file": write_table("t.jsonl", 20), "max_seq_length": 16, "output_dir": "run"}
    finetune(**from_nothing(".") | data, predict_file="t.jsonl", num_train_steps=1)
    old = Path("run/predictions.jsonl").read_text()
    finetune(output_dir="run", num_train_steps=2)
    assert not Path("run/predictions.jsonl").exists()
    assert Path("run/set_aside/results-of-step-1/predictions.jsonl").read_text() == old


def test_another_corpus_is_scored_whole_and_alike_from_a_run_and_from_its_weights(one_device, capsys):
    shutil.copytree(one_device.output_dir, "run")
    own = Path("run/eval_results.txt").read_text()
    Path("other.txt").write_text(make_corpus(500, seed=1))
    in_the_run = pretrain(output_dir="run", mode="eval", corpus="other.txt").metrics
    as_a_source = pretrain(init_checkpoint="run", mode="eval", corpus="other.txt", output_dir="apart").metrics
    assert in_the_run == pytest.approx(as_a_source, rel=1e-5)
    assert Path("run/eval_results.txt").read_text() == own
    rows = sum(len(list(read_examples(str(path)))) for path in Path("apart").rglob("*.tfrecord"))
    assert rows > 100 * 8, "more than an evaluation during training reads"
    assert capsys.readouterr().out.count(f"other.txt ({rows:,} rows, ") == 2
