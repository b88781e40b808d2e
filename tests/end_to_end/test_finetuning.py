import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mtf_bert import UserError, finetune
from mtf_bert.cli.main import mtf_bert
from mtf_bert.config.declare import make_settings
from mtf_bert.config.heads import Head
from mtf_bert.finetuning.reading import Stages, read_problem
from mtf_bert.weights.source import Source
from tests.support.finetuning import from_nothing, sentences, write_squad, write_table
from tests.support.samples import logged, make_vocabulary, saved
from tests.support.settings import TaskSettings


def test_every_kind_of_head_learns(finetuned):
    scores = ("topic_eval_accuracy", "amount_eval_pearson", "words_eval_f1", "entities_eval_f1", "answers_eval_f1")
    assert {name: finetuned.metrics[name] > 0.9 for name in scores} == dict.fromkeys(scores, True), finetuned.metrics


def test_predictions_keep_the_inputs_order(finetuned):
    folder, has_seven = Path(finetuned.output_dir), ["w7" in words for words in sentences(37, 1)]
    assert list(np.loadtxt(folder / "topic_test_results.tsv").argmax(1)) == has_seven
    assert [each["label"] == "yes" for each in finetuned.predictions] == has_seven
    answers = json.loads((folder / "answers_predictions.json").read_text())
    assert answers == {f"q{n}": "w7" * has for n, has in enumerate(has_seven)}
    assert [odds < 0 for odds in json.loads((folder / "answers_null_odds.json").read_text()).values()] == has_seven
    assert (folder / "entities_predictions.conll").read_text().count("B-seven") == sum(has_seven)


@pytest.mark.parametrize(
    "backend",
    [
        {"mesh_shape": "b:2,m:2"},
        pytest.param({"mesh_shape": "all:2", "layout": "megatron", "simulate_tpu": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_every_task_is_the_same_on_any_layout_and_on_a_tpu(all_tasks, finetuned, backend):
    steps = {"num_train_steps": 4, "warmup_proportion": 0, "learning_rate": 1e-3, "do_predict": False}
    settings = all_tasks | steps | {"init_checkpoint": finetuned.output_dir}
    expected, found = finetune(**settings), finetune(**settings, **backend)
    assert_allclose(logged(found), logged(expected), atol=1e-4, rtol=0)
    assert found.metrics == pytest.approx(expected.metrics, abs=1e-3)


def test_from_a_pre_trained_run_through_the_command(one_device, capsys):
    write_table("train.jsonl", 40)
    Path("dev.csv").write_text("Text;Label\n" + "".join(f"{'w7 ' * (n % 9)};yes\n" for n in range(277)))
    flags = f"--init_checkpoint {one_device.output_dir} --train_file train.jsonl --eval_file dev.csv --output_dir run"
    command = f"run_classifier {flags} --predict_file dev.csv --eval_batch_size 8 --max_seq_length 8".split()
    assert mtf_bert(command) == 0
    output = capsys.readouterr()
    assert "2 new: heads/classification" in output.out and "unused: cls/predictions" in output.out
    assert "60 of 277 texts to evaluate were cut short" in output.err
    chances = np.loadtxt("run/test_results.tsv")
    results = dict(line.split(" = ") for line in Path("run/eval_results.txt").read_text().splitlines())
    assert float(results["eval_accuracy"]) == pytest.approx((chances.argmax(1) == 1).sum() / 277)
    assert float(results["eval_loss"]) == pytest.approx(-np.log(chances[:, 1]).mean(), abs=1e-5)
    assert_allclose(chances[9:], chances[:-9], atol=1e-5)

    assert mtf_bert(["run_classifier", "--output_dir", "run", "--do_train"]) == 0
    assert "Nothing to do" in capsys.readouterr().out
    trainers = {path: path.read_bytes() for path in Path("run/records").iterdir()}
    assert mtf_bert(["run_classifier", "--output_dir", "run", "--do_eval", "--eval_file", "train.jsonl"]) == 0
    assert {path: path.read_bytes() for path in Path("run/records").iterdir()} == trainers  # it may be reading them
    write_table("train.jsonl", 40, seed=5)
    assert mtf_bert(command) == 1 and "trained on other examples" in capsys.readouterr().err


def test_run_squad_scores_at_once(finetuned):
    flags = f"--init_checkpoint {finetuned.output_dir} --predict_file {write_squad('q.json', 20, 5)} --output_dir run"
    assert mtf_bert(f"run_squad {flags} --do_predict --n_best_size 3 --max_seq_length 12 --doc_stride 99".split()) == 0
    assert "eval_exact_match = 1.0" in Path("run/eval_results.txt").read_text()
    for listed in json.loads(Path("run/nbest_predictions.json").read_text()).values():
        assert len(listed) <= 4 and sum(each["probability"] for each in listed) == pytest.approx(1)


def test_resizing_copies_rows_by_token_and_repeats_positions(one_device):
    old = make_vocabulary()
    Path("new.txt").write_text("\n".join(["w5x", "w9", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]))
    settings = {
        "init_checkpoint": one_device.output_dir,
        "train_file": write_table("t.jsonl", 9),
        "vocab_file": "new.txt",
    }
    with pytest.raises(UserError, match="--resize"):
        finetune(**settings)
    new, before = saved(finetune(**settings, resize=True, max_seq_length=100, learning_rate=0)), saved(one_device)
    words, places = "bert/embeddings/word_embeddings", "bert/embeddings/position_embeddings"
    assert_allclose(new[words][:2], [before[words][[5, old.ids["##x"]]].mean(0), before[words][9]])
    assert_array_equal(new[places], np.concatenate([before[places], before[places][:36]]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eval_file": "other.tsv"}, "other.tsv, line 3, has the label 'maybe', which training never saw"),
        ({"train_file": None, "eval_file": "other.tsv"}, "no trained classification head"),
        ({"task_name": "sst3"}, "Did you mean 'sst2'"),
        ({"task_name": "rte"}, "not a file of rte"),
        ({"do_eval": True}, "--do_eval needs --eval_file"),
        ({"label_column": "labl"}, "Did you mean 'label'"),
        ({"eval_file": "pairs.tsv"}, "line 2, has two texts, but the model learns from single texts"),
        ({"output_dir": "out", "predict_file": "out/predictions.jsonl"}, "did not write"),
        ({"vocab_file": None}, "--init_checkpoint"),
        ({"max_seq_length": 65}, "max_position_embeddings is 64"),
    ],
)
def test_mistakes_are_named_and_leave_nothing(changes, message):
    Path("other.tsv").write_text("text\tlabel\n\tyes\nw1\tmaybe\n")
    Path("pairs.tsv").write_text("text\ttext_pair\tlabel\nw1\tw2\tyes\n")
    os.mkdir("out")
    write_table("out/predictions.jsonl", 3)
    settings = from_nothing(".") | {"train_file": write_table("train.jsonl", 9)} | changes
    before = os.listdir()
    with pytest.raises(UserError, match=message):
        finetune(**settings)
    assert os.listdir() == before


def test_another_task_does_not_resume_a_run(one_device):
    shutil.copytree(one_device.output_dir, "run")
    with pytest.raises(UserError, match="holds a run of pretraining"):
        finetune(output_dir="run", train_file=write_table("train.jsonl", 9))


def test_a_head_that_only_numbers_its_labels():
    Path("dev.tsv").write_text("sentence1\tsentence2\tgold_label\na\tb\tneutral\n")

    def label_read(names, **flags):
        source = Source("s", None, None, None, {"classification": Head("classification", names)})
        settings = make_settings(TaskSettings, {"task_name": "mnli", "eval_file": "dev.tsv", **flags})
        return read_problem(settings, Stages(False, True, False), None, source, False).evaluations[""][0].label

    assert label_read(("0", "1", "2")) == 2  # Google's order
    with pytest.raises(UserError, match="--labels"):
        label_read(("LABEL_0", "LABEL_1", "LABEL_2"))
    assert label_read(("LABEL_0", "LABEL_1", "LABEL_2"), labels="entailment,neutral,contradiction") == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mesh_shape": "all:3"}, "--train_batch_size is 32.*Use 30 or 33"),
        ({"mesh_shape": "all:2", "eval_batch_size": 3}, "--eval_batch_size is 3"),
        ({"mesh_shape": "all:4", "train_batch_size": 30, "num_accumulation_steps": 4}, "Use 16 or 32"),
    ],
)
def test_a_batch_that_does_not_divide_is_refused_before_the_source_is_opened(settings, message):
    Path("train.csv").write_text("text,label\na,0\nb,1\n")
    with pytest.raises(UserError, match=message):
        finetune(train_file="train.csv", init_checkpoint="./no/model", **settings)
