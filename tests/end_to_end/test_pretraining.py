import json
import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from mtf_bert import UserError, load, pretrain
from mtf_bert.compat import tf
from mtf_bert.data.tfrecord import encode_record
from tests.support.samples import (
    copy_as_of_step_3,
    logged,
    make_corpus,
    make_vocabulary,
    placement,
    saved,
    write_config,
)


def google_record(token=5, weight=1.0):
    return encode_record(
        {
            "input_ids": [1, token, 2, 0, 0, 0],
            "input_mask": [1, 1, 1, 0, 0, 0],
            "segment_ids": [0] * 6,
            "masked_lm_positions": [1, 0],
            "masked_lm_ids": [7, 0],
            "masked_lm_weights": [weight, 0.0],
            "next_sentence_labels": [1],
        }
    )


def test_the_run_folder(one_device):
    folder = Path(one_device.output_dir)
    first = json.loads((folder / "metrics.jsonl").read_text().splitlines()[0])
    assert first.keys() >= {"step", "loss", "learning_rate", "grad_norm", "tokens_per_second", "elapsed_seconds"}
    assert first["loss"] == pytest.approx(first["masked_lm_loss"] + first["next_sentence_loss"])
    results = dict(line.split(" = ") for line in (folder / "eval_results.txt").read_text().splitlines())
    assert {name: float(value) for name, value in results.items()} == {**one_device.metrics, "global_step": 6}
    assert len(one_device.metrics) == 4
    assert {path.name for path in folder.glob("*.index")} == {"model.ckpt-3.index", "model.ckpt-6.index"}
    assert not [*folder.glob("*.meta"), *folder.glob("*.pbtxt")]
    events = [event for path in folder.glob("events.*") for event in tf.train.summary_iterator(str(path))]
    assert [v.simple_value for e in events for v in e.summary.value if v.tag == "train/loss"] == logged(folder)
    weights = [v for k, v in saved(folder).items() if k.startswith(("bert", "cls")) and "adam" not in k]
    assert placement(one_device)["parameters"] == sum(each.size for each in weights)


def test_from_text_with_dropout_a_resume_is_bit_for_bit():
    Path("c.txt").write_text(make_corpus(50))
    config = write_config("c.json", vocab_size=200, hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1)
    settings = {"corpus": "c.txt", "bert_config_file": config, "max_seq_length": 16, "log_every_steps": 1}
    settings |= {"num_train_steps": 6, "steps_per_eval": 3, "mesh_shape": "all:2", "strip_accents": False}
    unbroken = pretrain(**settings)
    resumed = pretrain(**settings, output_dir=copy_as_of_step_3(unbroken, "again"), keep_checkpoint_max=1)
    assert logged(resumed) == logged(unbroken) and resumed.metrics == unbroken.metrics
    assert_equal(saved(resumed), saved(unbroken))
    assert [path.name for path in Path("again").glob("*.index")] == ["model.ckpt-6.index"]
    assert logged(resumed, "elapsed_seconds") == sorted(logged(resumed, "elapsed_seconds"))
    assert json.loads(Path("again/run.json").read_text())["casing"] == {"lower_case": True, "strip_accents": False}


def test_the_run_folder_is_all_that_must_be_kept():
    Path("c.txt").write_text(make_corpus(50))
    os.mkdir("run")
    mine = Path(write_config("run/bert_config.json", vocab_size=200))
    settings = {"max_seq_length": 16, "num_train_steps": 1, "mode": "train", "next_sentence": False}
    pretrain(corpus="c.txt", bert_config_file=str(mine), output_dir="run", **settings)
    shutil.move("c.txt", "other.txt")
    with pytest.raises(UserError, match="--next_sentence can't change"):
        pretrain(output_dir="run", next_sentence=True, num_train_steps=3)

    description = json.loads(Path("run/run.json").read_text())
    Path("run/run.json").write_text(json.dumps(description | {"created": description["created"] - 3 * 3600}))
    pretrain(output_dir="run", num_train_steps=3, save_checkpoints_steps=1, keep_checkpoint_max=1, mode="train")
    assert sorted(path.stem for path in Path("run").glob("*.index")) == [
        "model.ckpt-1",
        "model.ckpt-3",
    ]  # one for 2 hours
    assert "hidden_size" in mine.read_text()

    records = set(os.listdir("run/records"))
    assert pretrain(output_dir="run", mode="eval", corpus="other.txt").metrics
    assert set(os.listdir("run/records")) == records | {"evaluation"}
    shutil.copy("other.txt", "c.txt")
    assert pretrain(output_dir="run", mode="eval", max_seq_length=12, precision="float16").metrics
    assert set(os.listdir("run/records")) == records | {"evaluation", "for-evaluation"}


def test_records_and_the_vocabulary_change_only_with_a_resume_that_is_accepted(inputs, capsys):
    def record_files():
        return {path.name for path in Path("run/records").rglob("train-*.tfrecord")}

    def go_on(steps, **changes):
        pretrain(**settings | {"num_train_steps": steps} | changes)

    Path("a.txt").write_text(make_corpus(50))
    Path("b.txt").write_text(make_corpus(30, seed=1))
    os.mkdir("run")
    Path("run/vocab.txt").write_text(make_vocabulary().to_text() + "unused\n")
    Path("v.txt").write_text(make_vocabulary().to_text())
    settings = {"output_dir": "run", "corpus": "a.txt", "vocab_file": "v.txt", "max_seq_length": 24, "mode": "train"}
    settings |= {"bert_config_file": inputs["bert_config_file"], "next_sentence": False}
    go_on(0, vocab_file="run/vocab.txt", bert_config_file=write_config("c.json", vocab_size=1014))
    with pytest.raises(UserError, match="is not this run's vocabulary"):
        go_on(1)
    os.remove("run/vocab.txt")
    go_on(1)
    first = record_files()
    capsys.readouterr()

    go_on(1, input_eval_files=inputs["input_train_files"])
    assert "up to date" in capsys.readouterr().out
    with pytest.raises(UserError, match="--next_sentence can't change"):
        go_on(2, corpus="b.txt", next_sentence=True)
    with pytest.raises(UserError, match="layer_norm_eps is 1e-05 here"):
        go_on(2, bert_config_file=write_config("c.json", layer_norm_eps=1e-5))
    os.remove("a.txt")
    go_on(2)
    assert record_files() == first
    go_on(3, corpus="b.txt")
    assert record_files() and record_files().isdisjoint(first)
    os.remove("b.txt")
    assert pretrain(output_dir="run", mode="train").step == 3

    Path("run/vocab.txt").write_text(make_vocabulary().to_text().replace("w1\nw2\n", "w2\nw1\n"))
    with pytest.raises(UserError, match=r"can't resume with another vocab\.txt"):
        pretrain(output_dir="run", num_train_steps=4)
    capsys.readouterr()
    load("run").close()
    assert "vocab.txt has changed" in capsys.readouterr().err


@pytest.mark.slow
def test_records_that_the_user_built_in_the_run_folder_stay(inputs):
    shutil.copytree(inputs["input_train_files"], "run/records")
    theirs = set(os.listdir("run/records"))
    pretrain(**inputs | {"input_train_files": "run/records", "num_train_steps": 1}, output_dir="run", mode="train")
    for steps in (2, 3):
        Path("c.txt").write_text(make_corpus(20, seed=steps))
        pretrain(output_dir="run", corpus="c.txt", num_train_steps=steps, mode="train")
        assert set(os.listdir("run/records")) == theirs | {str(steps)}


def test_nothing_to_do(inputs, one_device, capsys):
    shutil.copytree(one_device.output_dir, "run")
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    assert pretrain(**inputs, output_dir="run").metrics == one_device.metrics
    assert "Nothing to do" in capsys.readouterr().out
    with pytest.raises(UserError, match="num_blocks is 2 here and 1 there"):
        pretrain(output_dir="run", bert_config_file=write_config("c.json", num_hidden_layers=2), num_train_steps=9)
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before


def test_init_checkpoint_gives_weights_and_nothing_else(inputs, one_device, capsys):
    changes = {"num_train_steps": 1, "learning_rate": 0, "mode": "train", "next_sentence": False}
    run = pretrain(
        **inputs | changes, init_checkpoint=f"{one_device.output_dir}/latest", mesh_shape="all:2", layout="megatron"
    )
    weights, name = saved(run), "bert/embeddings/word_embeddings"
    assert_array_equal(weights[name], saved(one_device)[name])
    assert (weights["global_step"], weights["optimizer/updates"]) == (1, 1)
    assert "2 unused: cls/seq_relationship" in capsys.readouterr().out
    assert not run.metrics and not Path(run.output_dir, "eval_results.txt").exists()  # as --mode train asks


def test_a_config_does_not_overrule_what_the_weights_were_trained_with(inputs, one_device, capsys):
    config = write_config("c.json", layer_norm_eps=1e-5, hidden_act="gelu_new")
    settings = {"bert_config_file": config, "init_checkpoint": one_device.output_dir, "num_train_steps": 1}
    run = pretrain(**inputs | settings, mode="train")
    assert load(run.output_dir).config == load(one_device.output_dir).config
    warnings = capsys.readouterr().err
    assert "layer_norm_eps of 1e-05 is not used" in warnings and "hidden_act of gelu_tanh is not used" in warnings


def test_googles_records_train_as_they_are(shared):
    config = write_config("c.json", vocab_size=30522, max_position_embeddings=128, initializer_range=0.02)
    path = shared / "tfrecord" / "tf_examples.tfrecord"
    run = pretrain(
        input_train_files=path, input_eval_files=path, bert_config_file=config, num_train_steps=20, learning_rate=0.02
    )
    assert logged(run, "masked_lm_loss")[0] == pytest.approx(math.log(30522), abs=0.1)
    assert run.metrics["masked_lm_loss"] < 8


def test_nothing_to_mask_is_finite_and_a_single_pass_ends(inputs):
    Path("r.tfrecord").write_bytes(google_record(weight=0.0) * 20)
    run = pretrain(**inputs | {"input_train_files": "r.tfrecord"}, single_pass=True)
    assert_allclose(logged(run, "masked_lm_loss"), [0, 0, 0])
    assert all(np.isfinite(value).all() for value in saved(run).values())


def test_a_bad_id_deep_in_a_file_stops_the_run(inputs):
    Path("r.tfrecord").write_bytes(google_record() * 2001 + google_record(token=4000))
    with pytest.raises(UserError, match="a token id is 4000, but vocab_size is 1013"):
        pretrain(**inputs | {"input_train_files": "r.tfrecord", "train_batch_size": 512})


def test_divergence_stops_the_run_and_saves_nothing_bad(inputs):
    with pytest.raises(UserError, match="diverged"):
        pretrain(**inputs | {"learning_rate": 1e12, "num_train_steps": 20}, save_checkpoints_steps=2, output_dir="run")
    assert all(np.isfinite(value).all() for value in saved("run").values())


def test_one_sentence_documents_say_why_there_are_no_pairs(inputs, capsys):
    Path("c.txt").write_text(make_corpus(9).replace("\n", "\n\n"))
    pretrain(corpus="c.txt", bert_config_file=inputs["bert_config_file"], max_seq_length=64, num_train_steps=0)
    assert "--noblanks_separate_docs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_seq_length": 512}, "length 24, but max_seq_length is 512"),
        ({"mesh_shape": "all:4", "train_batch_size": 30}, "Use 28 or 32"),
        ({"input_train_files": "nothing*"}, "nothing matches"),
        ({"input_train_files": "big_id.tfrecord"}, "token id 4000, but vocab_size is 1013"),
        ({"input_train_files": "short.json"}, "not an uncompressed TFRecord"),
        ({"bert_config_file": "short.json"}, "length is 24, but the model's max_position_embeddings is 16"),
        ({"bert_config_file": "few.json"}, "1013 tokens, but the model's vocab_size is 1000"),
        ({"bert_config_file": "bas"}, "Did you mean 'base'"),
        ({"do_lower_case": False}, "was made with True"),
        ({"init_checkpoint": "./missing"}, "missing"),
        ({"mode": "eval"}, "needs weights"),
        ({"corpus": "short.json"}, "not both"),
        ({"output_dir": "."}, "already holds metrics.jsonl"),
        ({"output_dir": "mine"}, "already holds records/train.tfrecord"),
    ],
)
def test_mistakes_are_named_and_leave_nothing(inputs, changes, message):
    Path("big_id.tfrecord").write_bytes(google_record(token=4000))
    write_config("short.json", max_position_embeddings=16)
    write_config("few.json", vocab_size=1000)
    Path("metrics.jsonl").write_text("mine")
    os.makedirs("mine/records")
    Path("mine/records/train.tfrecord").touch()
    before = os.listdir()
    with pytest.raises(UserError, match=message):
        pretrain(**inputs | changes)
    assert os.listdir() == before
