"""Odd names, pipes and vanishing folders work, or end in an error that names the cause."""

import io
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from numpy.testing import assert_array_equal

from mtf_bert import UserError, load, pretrain
from mtf_bert.cli.main import mtf_bert
from mtf_bert.reporting.monitor import Monitor
from mtf_bert.storage import decoding
from tests.support.finetuning import from_nothing, write_table
from tests.support.samples import make_corpus

_LATIN_1 = os.fsdecode(b"caf\xe9")


def test_a_name_that_is_not_utf_8_is_refused_where_tensorflow_needs_it(inputs):
    shutil.copytree(inputs["input_train_files"], _LATIN_1)
    shutil.copy(min(Path(_LATIN_1).glob("train*.tfrecord")), f"{_LATIN_1}.tfrecord")
    for flag, path in [("output_dir", "/run"), ("input_train_files", ""), ("input_eval_files", ".tfrecord")]:
        with pytest.raises(UserError, match=r"caf\\xe9\S* is not UTF-8"):
            pretrain(**inputs | {"output_dir": "run", flag: _LATIN_1 + path})
    assert not os.path.exists("run") and not os.path.exists(f"{_LATIN_1}/run")


def test_a_name_that_is_not_utf_8_works_elsewhere(one_device):
    shutil.copytree(one_device.output_dir, _LATIN_1)
    Path(text := f"{_LATIN_1}/{_LATIN_1}.txt").write_text(make_corpus(9))
    vocabulary, records = f"--vocab_file={_LATIN_1}/vocab.txt", f"--output_dir={_LATIN_1}/built"
    assert mtf_bert(["vocab", f"--corpus={text}", f"--output={text}.vocab"]) == 0
    assert mtf_bert(["build_pretraining_dataset", f"--corpus={text}", vocabulary, records, "--num_processes=1"]) == 0
    assert mtf_bert(["convert", _LATIN_1, f"{_LATIN_1}/google", "--to=google"]) == 0
    assert mtf_bert(["convert", f"{_LATIN_1}/google", f"{_LATIN_1}/hub", "--to=huggingface"]) == 0
    assert mtf_bert(["export", _LATIN_1, f"{_LATIN_1}/saved"]) == 0
    assert {"saved_model.pb", "variables", "export.json"} <= set(os.listdir(f"{_LATIN_1}/saved"))
    with load(f"{_LATIN_1}/hub") as found, load(one_device.output_dir) as expected:
        assert_array_equal(found.encode("w1").pooled_output, expected.encode("w1").pooled_output)


class Endless(io.RawIOBase):
    given = 0

    def readable(self):
        return True

    def readinto(self, buffer):
        self.given += len(buffer)
        assert self.given < 8 << 20, "it reads on"
        buffer[:] = (b"y\n" * len(buffer))[: len(buffer)]
        return len(buffer)


@pytest.mark.parametrize("path", [decoding.STANDARD_INPUT, "/dev/fd/63"])
def test_an_endless_pipe_meets_a_stated_limit(monkeypatch, path):
    pipe = io.BufferedReader(Endless())
    monkeypatch.setattr(decoding, "MAX_PIPED", 3_000_000)
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=pipe))
    monkeypatch.setattr(decoding.files, "open_read", lambda _: pipe)
    with pytest.raises(UserError, match=f"{path} is over the limit of 3,000,000 .* for a pipe"):
        decoding.read_text(path, 2 << 30)


@pytest.mark.parametrize("flag", ["corpus", "input_train_files"])
def test_a_pipe_is_refused_for_what_is_read_twice(flag):
    reader, writer = os.pipe()
    with open(reader), open(writer, "w") as file:
        file.write("Some text.\n")
        file.close()
        with pytest.raises(UserError, match=r"is a pipe.* read more than once\. Save it as a file"):
            pretrain(output_dir="run", **{flag: f"/dev/fd/{reader}"})


@pytest.mark.parametrize(("task", "log_every"), [("pretraining", 1), ("pretraining", 100), ("classification", 100)])
def test_a_run_folder_that_is_removed_is_named_and_not_made_again(inputs, monkeypatch, capsys, task, log_every):
    record = Monitor.record_steps

    def record_then_remove(self, *arguments):
        record(self, *arguments)
        shutil.rmtree("run", ignore_errors=self.furthest_step > 1)

    monkeypatch.setattr(Monitor, "record_steps", record_then_remove)
    command, settings = "run_pretraining", inputs
    if task == "classification":
        command, settings = "run_classifier", from_nothing(".") | {"train_file": write_table("a.jsonl", 99)}
    settings = settings | {"output_dir": "run", "log_every_steps": log_every, "save_checkpoints_steps": 3}
    assert mtf_bert([command, *(f"--{name}={value}" for name, value in settings.items())]) == 1
    assert f"error: the run folder {os.path.abspath('run')} was removed" in capsys.readouterr().err
    assert not os.path.exists("run")
