"""Remote files, on a real S3 server and in fsspec's memory."""

import os
import re
import sys
import threading
import uuid
from pathlib import Path
from unittest.mock import Mock

import fsspec  # noqa: F401 - a test replaces its registry
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_equal

from mtf_bert import UserError, finetune, load, pretrain
from mtf_bert.cli.main import mtf_bert
from mtf_bert.commands.shipping import convert
from mtf_bert.compat import tf
from mtf_bert.data import stream
from mtf_bert.data.records import index_files
from mtf_bert.data.tfrecord import encode_record
from mtf_bert.executors.errors import plain_errors
from mtf_bert.reporting.monitor import Monitor
from mtf_bert.storage import files, logs
from mtf_bert.storage.remote import file_system
from tests.support.finetuning import write_table
from tests.support.s3 import download, upload
from tests.support.samples import logged, make_corpus, make_vocabulary, saved


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_a_write_that_fails_keeps_the_old_file(bucket, failure):
    for path in (f"{bucket}/file", "memory://kept/file", "file"):
        files.write(path, "old")
        with pytest.raises(failure), files.writing(path) as file:
            file.write(b"half of the new")
            raise failure
        assert files.read(path) == b"old"
        files.write(path, "")
        assert files.read(path) == b""


def test_a_file_is_read_whole_though_it_is_replaced_meanwhile(bucket, monkeypatch):
    import s3fs

    files.write(path := f"{bucket}/file", "old")
    info = s3fs.S3FileSystem._info

    async def replace_after_a_look(system, *arguments, **options):
        found = await info(system, *arguments, **options)
        await system._pipe_file(path, f"new {uuid.uuid4()}".encode())
        return found

    monkeypatch.setattr(s3fs.S3FileSystem, "_info", replace_after_a_look)
    monkeypatch.setattr(s3fs.S3FileSystem, "cachable", False)
    s3fs.S3FileSystem.clear_instance_cache()
    assert len(files.read(path)) == 40


def test_reading_and_versions_ask_the_store_no_more_than_its_client_does(bucket, monkeypatch):
    import s3fs

    files.write(path := f"{bucket}/folder/file", "text")
    calls, call = [], s3fs.S3FileSystem._call_s3

    async def counted(system, method, *arguments, **options):
        calls.append(method)
        return await call(system, method, *arguments, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", counted)
    assert files.read(path) == b"text" and calls == ["head_object", "get_object"]
    calls.clear()
    version = files.version(path)
    assert calls == ["head_object"]
    with file_system(path) as (system, inner):
        assert version == (4, system.ukey(inner))  # which the stored fingerprints of records were made from
    for name, message in (("folder", "is a folder"), ("absent", "does not exist")):
        with pytest.raises(UserError, match=message):
            files.read(f"{bucket}/{name}")


def test_a_file_url_is_a_local_path():
    assert files.absolute(f"file://{os.getcwd()}/kept/") == os.path.abspath("kept")


_ODD_AND_MATCHED = {"[1]": "1", "*": "xy", "?": "q", "[a-c]": "b", "%20": " ", "+": " ", "#x": "", "é ": "e"}


@settings(max_examples=10)
@given(st.lists(st.sampled_from(list(_ODD_AND_MATCHED)), min_size=1, max_size=3))
def test_no_path_is_taken_for_a_pattern(bucket, parts):
    odd, sibling = (f"{bucket}/exp{''.join(each)}." for each in (parts, map(_ODD_AND_MATCHED.get, parts)))
    files.write(f"{sibling}/a", "theirs")
    assert not files.exists(f"{odd}/a") and files.names_in(odd) == []
    files.write(f"{odd}/a", "ours")
    files.copy(f"{odd}/a", f"{odd}/inner/b.txt")
    files.move(f"{odd}/inner", f"{odd}/moved")
    assert files.match([f"{odd}/*/*.txt"], "corpus") == [f"{odd}/moved/b.txt"]
    assert files.read_ranges([(f"{odd}/a", 1, 3)]) == [b"ur"] and files.read(f"{odd}/moved/b.txt") == b"ours"
    local = Path(files.local_copy(odd))
    assert [(local / name).read_text() for name in ("a", "moved/b.txt")] == ["ours", "ours"]
    assert Path(files.local_copy(f"{odd}/a")).read_text() == "ours"
    with pytest.raises(FileNotFoundError):
        files.local_copy(f"{odd}/absent")
    for name in ("a", "moved/b.txt"):
        files.remove(f"{odd}/{name}")
    assert not files.exists(f"{odd}/a") and files.read(f"{sibling}/a") == b"theirs"


def test_a_store_that_is_down_is_not_taken_for_an_empty_one(bucket, monkeypatch, capsys):
    import s3fs

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", Mock(side_effect=RuntimeError("Could not connect")))
    assert mtf_bert(["run_pretraining", "--output_dir", bucket]) == 1
    assert capsys.readouterr().err == f"error: {bucket}: Could not connect.\n"


def test_text_records_runs_and_sources_are_all_on_s3(inputs, one_device, bucket):
    files.write(f"{bucket}/text[1]/a.txt", make_corpus(60))
    files.write(f"{bucket}/vocab.txt", make_vocabulary().to_text())
    given = {name: value for name, value in inputs.items() if name != "input_train_files"}
    given |= {"corpus": f"{bucket}/text[1]", "vocab_file": f"{bucket}/vocab.txt", "output_dir": f"{bucket}/run*"}
    options = {"save_checkpoints_secs": 1e-6, "keep_checkpoint_max": 4, "best_metric": "masked_lm_loss"}
    run = pretrain(**given, **options, max_seq_length=24, held_out_fraction=0.2)
    assert run.metrics == one_device.metrics and os.listdir() == []
    assert len([name for name in files.names_in(run.output_dir) if name.endswith(".index")]) == 4 + 1

    pretrain(output_dir=f"{bucket}/run*/", resume_from_step=3, mesh_shape="all:2")
    assert_allclose(logged(download(run.output_dir, "copy")), logged(one_device), atol=1e-4, rtol=0)
    events = [each for path in Path("copy").glob("events*") for each in tf.train.summary_iterator(str(path))]
    assert {each.step for each in events if each.HasField("summary")} == set(range(1, 7))

    convert(f"{bucket}/run*/best", f"{bucket}/converted", to="huggingface")
    with load(f"{bucket}/converted") as found, load(one_device.output_dir) as expected:
        assert_allclose(found.encode("w1").pooled_output, expected.encode("w1").pooled_output, atol=1e-4)


def test_fine_tuning_on_s3_is_as_it_is_here(one_device, bucket):
    files.write(f"{bucket}/rows.jsonl", Path(write_table("rows.jsonl", 40)).read_bytes())
    upload(one_device.output_dir, f"{bucket}/source")
    common = {"num_train_steps": 4, "train_batch_size": 8, "max_seq_length": 16}
    there = dict.fromkeys(["train_file", "predict_file"], f"{bucket}/rows.jsonl")
    found = finetune(**common, **there, init_checkpoint=f"{bucket}/source", output_dir=f"{bucket}/run")
    expected = finetune(**common, **dict.fromkeys(there, "rows.jsonl"), init_checkpoint=one_device.output_dir)
    assert found.predictions == expected.predictions
    assert_equal(saved(download(found.output_dir, "copy")), saved(expected))


def _write_records(folder, lengths):
    paths = [f"{folder}/{number}.tfrecord" for number in range(3)]
    for path in paths:
        rows = (encode_record({"ids": [1000 + n] * lengths[n // 50 % len(lengths)]}) for n in range(1000))
        files.write(path, b"".join(rows))
    return index_files(paths, f"{folder}/index")


def _an_epoch(records):
    with tf.Graph().as_default(), tf.Session() as session, plain_errors(records.paths):
        dataset = stream.batches(records, stream.Order(0, 500, single_pass=True), 3000, 0, lambda rows, _: rows)
        batches = tf.data.make_initializable_iterator(dataset)
        session.run(batches.initializer)
        return session.run(batches.get_next())["record"].tolist()


@pytest.mark.parametrize("lengths", [(8,), (4, 4, 4, 4, 600)], ids=str)
def test_remote_records_come_in_the_order_of_local_ones(bucket, lengths):
    assert _an_epoch(_write_records(bucket, lengths)) == _an_epoch(_write_records(".", lengths))


def test_a_damaged_remote_record_is_named(bucket):
    records = _write_records(bucket, (8,))
    content = bytearray(files.read(records.paths[1]))
    content[len(content) // 2 + 20] ^= 1
    files.write(records.paths[1], bytes(content))
    with pytest.raises(UserError, match=rf"^{bucket}/1.tfrecord is damaged at record 501\. Copy or build it again.$"):
        _an_epoch(records)


def bytes_read():
    """Returns all that this process has asked of the system, which is what a store with no cache would send."""
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux's count of the bytes read")
@pytest.mark.parametrize("lengths", [(8,), (128,), (4, 4, 4, 4, 600), (600,)], ids=str)
def test_an_epoch_reads_under_twice_the_size_of_its_records(lengths):
    records, order = _write_records(".", lengths), stream.Order(0, 500, single_pass=True)
    with tf.Graph().as_default(), tf.Session() as session:
        dataset = stream.batches(records, order, 3000, 0, lambda rows, _: rows)
        epoch = tf.data.make_one_shot_iterator(dataset).get_next()
        before = bytes_read()
        found = session.run(epoch)["record"]
        ratio = (bytes_read() - before) / sum(map(files.size, records.paths))
    assert len(found) == 3000 and len(set(found)) == 1000 and 1 <= ratio < 1.2


@pytest.fixture
def uploads(monkeypatch):
    """Lists each write of a log, with its number of lines and whether training waited for it."""
    made, write = [], files.write

    def counted(path, content):
        if path.endswith("metrics.jsonl"):
            made.append((content.count(b"\n"), threading.current_thread() is threading.main_thread()))
        write(path, content)

    monkeypatch.setattr(files, "write", counted)
    return made


def test_a_remote_log_is_written_at_each_checkpoint_and_at_the_exit(inputs, uploads, monkeypatch):
    monkeypatch.setattr(logs, "SECONDS_BETWEEN_UPLOADS", 1e9)
    record = Monitor.record_steps

    def fail_after_step_50(self, *arguments):
        record(self, *arguments)
        if self.furthest_step == 50:
            raise ZeroDivisionError

    monkeypatch.setattr(Monitor, "record_steps", fail_after_step_50)
    with pytest.raises(ZeroDivisionError):
        pretrain(**inputs | {"num_train_steps": 99}, output_dir="memory://counted/run", save_checkpoints_steps=20)
    assert [is_waited_for for _, is_waited_for in uploads] == [False, False, True][: len(uploads)]
    assert uploads[0][0] >= 20 and uploads[1][0] >= 40 and uploads[-1][0] == 50


def test_training_never_waits_for_a_slow_upload_of_its_log(uploads, monkeypatch):
    monkeypatch.setattr(logs, "SECONDS_BETWEEN_UPLOADS", 0)
    begun, may_end, write = threading.Event(), threading.Event(), files.write
    monkeypatch.setattr(files, "write", lambda *given: (begun.set(), may_end.wait(60), write(*given)))
    log = logs.StepLog(path := "memory://slow/metrics.jsonl")
    for step in range(1, 101):
        log.append_lazily({"step": step})
        assert begun.wait(60) and not uploads
    may_end.set()
    log.file.flush()
    assert uploads == [(1, False), (100, True)]
    assert [each["step"] for each in logs.entries(path)] == list(range(1, 101))


def test_a_failed_upload_of_a_log_warns_and_is_made_up_for(monkeypatch, capsys):
    log = logs.StepLog(path := "memory://failing/metrics.jsonl")
    log.append({"step": 1})
    monkeypatch.setattr(logs, "SECONDS_BETWEEN_UPLOADS", 0)
    with monkeypatch.context() as patch:
        patch.setattr(files, "write", Mock(side_effect=OSError(5, "unavailable")))
        log.append_lazily({"step": 2})
        with pytest.raises(OSError):
            log.file.flush()
    assert "upload failed: unavailable" in capsys.readouterr().err and list(logs.entries(path)) == [{"step": 1}]
    log.file.flush()
    assert list(logs.entries(path)) == [{"step": 1}, {"step": 2}]


@pytest.mark.parametrize(
    ("scheme", "fix"), [("gs", "pip install '.[gcs]'"), ("s3", "pip install '.[s3]'"), ("ram", "such as s3://")]
)
@pytest.mark.parametrize(
    "command",
    [
        "run_pretraining --output_dir {}",
        "run_pretraining --corpus {}/*.txt",
        "run_pretraining --init_checkpoint {}",
        "run_pretraining --bert_config_file {}/config.json",
        "run_pretraining --config {}/job.yaml",
        "run_classifier --train_file {}/train.csv",
        "predict {}",
    ],
)
def test_a_scheme_that_cannot_be_opened_is_refused_with_its_fix(monkeypatch, capsys, scheme, fix, command):
    monkeypatch.setattr(sys.modules["fsspec.registry"], "registry", {})
    for package in ("s3fs", "gcsfs"):
        monkeypatch.setitem(sys.modules, package, None)
    assert mtf_bert(command.format(f"{scheme}://bucket").split()) == 1
    assert fix in capsys.readouterr().err and os.listdir() == []
