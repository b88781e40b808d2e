"""What one launch of a run leaves for the next, and the settings that a launch can't use."""

import json
import shlex
import signal
from pathlib import Path

import pytest

from mtf_bert import UserError, finetune, pretrain
from mtf_bert.cli.main import mtf_bert
from mtf_bert.reporting.monitor import Monitor
from mtf_bert.text.corpus import corpus_files
from tests.support.coreference import write_documents
from tests.support.finetuning import from_nothing, write_squad, write_table
from tests.support.retrieval import triplets, write_rows
from tests.support.samples import copy_as_of_step_3, logged, make_corpus


def stored(folder):
    return json.loads(Path(folder, "run.json").read_text())["settings"]


@pytest.mark.parametrize(
    ("idle", "need"),
    [
        ({"muon_lr_ratio": 2}, "--optimizer muon"),
        ({"lr_decay_power": 2, "lr_decay": "cosine"}, "--lr_decay polynomial"),
        ({"min_lr_ratio": 0.1, "lr_decay_power": 0}, "a learning rate that falls"),
        ({"disc_weight": 2}, "--objective electra"),
        ({"teacher_learning_rate": 0.1}, "--masking_strategy adversarial or mixed"),
        ({"adversarial_share": 0.1, "masking_strategy": "adversarial"}, "--masking_strategy mixed"),
        ({"drop_duplicates": True}, "records that this launch builds"),
        ({"vocab_size": 99}, "a vocabulary that the run learns"),
        ({"resize": True}, "--init_checkpoint"),
        ({"best_is": "highest"}, "--best_metric"),
        ({"profile_step": 7}, "a launch that takes that step"),
        ({"tpu_zone": "europe-west4-a"}, "--use_tpu"),
        ({"retry_seconds": 5}, "--platform"),
    ],
    ids=lambda each: next(iter(each)) if isinstance(each, dict) else "",
)
def test_pretraining_refuses_an_idle_setting(inputs, idle, need):
    with pytest.raises(UserError, match=f"--{next(iter(idle))} has no effect here: it needs {need}"):
        pretrain(**inputs | idle, output_dir="run")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("idle", "need"),
    [
        ({"pooling": "cls"}, "--task_name embedding"),
        ({"n_best_size": 2}, "--task_name squad"),
        ({"false_new_cost": 2}, "--task_name coreference"),
        ({"doc_stride": 2}, "--long_texts windows"),
        ({"loss_weight": 2}, "several tasks"),
        ({"language": "de"}, "--task_name xnli"),
        ({"held_out_seed": 1}, "--held_out_fraction"),
        ({"held_out_fraction": 0.2, "eval_file": "a.jsonl"}, "a task without a dev set"),
        ({"steps_per_eval": 2}, "evaluations"),
        ({"predict_batch_size": 4}, "examples to predict"),
        ({"long_texts": "windows", "train_file": "a.json"}, "classification or regression"),
        ({"text_column": "body", "train_file": "a.json"}, "a task that reads such a column"),
    ],
    ids=lambda each: next(iter(each)) if isinstance(each, dict) else "",
)
def test_finetuning_refuses_an_idle_setting(idle, need):
    write_squad("a.json", 9)
    with pytest.raises(UserError, match=f"--{next(iter(idle))} has no effect here: it needs {need}"):
        finetune(**from_nothing(".") | {"train_file": write_table("a.jsonl", 9)} | idle, output_dir="run")
    assert not Path("run").exists()


def test_a_setting_in_a_tasks_file_is_refused_too():
    write_table("a.jsonl", 9)
    Path("topic.yaml").write_text("train_file: a.jsonl\npooling: cls")
    with pytest.raises(UserError, match="pooling has no effect in the file of the task topic"):
        finetune(**from_nothing("."), tasks="topic.yaml")


def test_a_flag_that_overrules_a_recipe_only_warns_of_what_it_leaves_idle(inputs, capsys):
    pretrain(**inputs | {"num_train_steps": 0}, config={"optimizer": "muon", "muon_lr_ratio": 2}, optimizer="adam")
    assert "--muon_lr_ratio: no effect without --optimizer muon" in capsys.readouterr().err


def test_a_file_that_is_listed_twice_is_named(inputs, capsys):
    for name in ("a.txt", "b.txt"):
        Path(name).write_text(make_corpus(3))
    assert len(corpus_files(["a.txt", "a.txt", "b.txt"])) == 2
    assert "a.txt more than once" in capsys.readouterr().err
    pretrain(**inputs | {"input_train_files": [inputs["input_train_files"]] * 2, "num_train_steps": 0})
    assert "records more than once" in capsys.readouterr().err


def test_automatic_accumulation_is_chosen_again_for_another_mesh():
    settings = from_nothing(".") | {"train_batch_size": 200, "max_seq_length": 8, "eval_batch_size": None}
    pairs = write_rows("pairs.jsonl", [row | {"negatives": []} for row in triplets(200)])
    finetune(**settings, task_name="embedding", train_file=pairs, num_train_steps=1, output_dir="run")
    assert "num_accumulation_steps" not in stored("run")
    assert finetune(output_dir="run", num_train_steps=2, mesh_shape="all:4").step == 2


@pytest.mark.slow
def test_a_batch_of_documents_is_chosen_again_for_another_mesh():
    settings = from_nothing(".") | {"train_batch_size": None, "eval_batch_size": None, "max_seq_length": 32}
    finetune(**settings, train_file=write_documents("a.conll", 8), num_train_epochs=0.5, output_dir="run")
    assert "train_batch_size" not in stored("run")
    run = finetune(output_dir="run", num_train_epochs=1, mesh_shape="all:2")
    assert logged(run, "examples_seen") == [1, 2, 3, 4, 6, 8]


@pytest.mark.slow
def test_another_batch_size_goes_on_with_the_next_examples(one_device):
    tokens = logged(one_device, "tokens_seen")
    halves = pretrain(output_dir=copy_as_of_step_3(one_device, "run"), train_batch_size=4, num_train_steps=5)
    assert logged(halves, "tokens_seen")[-1] == tokens[3]
    assert logged(pretrain(output_dir="run", num_train_steps=7), "tokens_seen")[-1] == tokens[4]
    assert logged(pretrain(output_dir="run", train_batch_size=8, num_train_steps=8), "tokens_seen")[-1] == tokens[5]
    back = pretrain(output_dir="run", resume_from_step=3, num_train_steps=6)
    assert logged(back, "tokens_seen") == tokens


def test_a_stop_without_an_output_dir_prints_the_command_that_resumes(inputs, capsys, monkeypatch):
    record = Monitor.record_steps

    def record_and_interrupt(self, *arguments, **options):
        record(self, *arguments, **options)
        signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(Monitor, "record_steps", record_and_interrupt)
        with pytest.raises(SystemExit, match="143"):
            mtf_bert(["run_pretraining", "--mode=train", *(f"--{k}={v}" for k, v in inputs.items())])
    screen = capsys.readouterr().out
    assert "same command" not in screen
    program, *command = shlex.split(screen.rpartition("To resume, run: ")[2])
    assert program == "mtf-bert" and mtf_bert(command) == 0
    assert "from step 1." in capsys.readouterr().out and len([*Path().glob("*/run.json")]) == 1
