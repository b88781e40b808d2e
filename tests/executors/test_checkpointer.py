"""Checkpoints are written while training goes on, and appear only when whole."""

import errno
import shutil
import signal
import threading
from pathlib import Path

import pytest
from numpy.testing import assert_allclose, assert_equal

from mtf_bert import pretrain
from mtf_bert.compat import tf
from mtf_bert.executors import checkpointer
from mtf_bert.hardware import this_machine
from mtf_bert.reporting.monitor import Monitor
from mtf_bert.storage.run_folder import RunFolder
from tests.support.processes import needs_jax
from tests.support.samples import copy_as_of_step_3, logged, saved, steps_in

BACKENDS = [{}, pytest.param({"platform": "cpu"}, marks=needs_jax)]


@pytest.fixture
def held_save(monkeypatch):
    """Holds the save of step 3 until it is set, and notes the folder's latest step as each step is logged."""
    release, write, record = threading.Event(), checkpointer.write_data, Monitor.record_steps
    release.latest = {}

    def write_late(path, parts):
        assert "ckpt-3" not in path or release.wait(60)
        return write(path, parts)

    def record_and_look(monitor, *arguments):
        record(monitor, *arguments)
        release.latest[monitor.furthest_step] = RunFolder("run").saved_step()
        if monitor.furthest_step == 5:
            release.set()

    monkeypatch.setattr(checkpointer, "write_data", write_late)
    monkeypatch.setattr(Monitor, "record_steps", record_and_look)
    return release


@pytest.mark.parametrize("backend", BACKENDS, ids=str)
def test_training_and_evaluation_go_on_during_a_save_of_earlier_weights(inputs, one_device, held_save, backend):
    pretrain(**inputs, **backend, output_dir="run", steps_per_eval=3)
    assert held_save.latest[4] == held_save.latest[5] == 0 and steps_in("run/evaluations.jsonl") == [3, 6]
    for name, _ in tf.train.list_variables(earlier := f"{one_device.output_dir}/model.ckpt-3"):
        assert_allclose(
            tf.train.load_variable("run/model.ckpt-3", name), tf.train.load_variable(earlier, name), 0, 1e-4
        )


def test_without_room_for_a_copy_training_waits(inputs, one_device, held_save, monkeypatch):
    monkeypatch.setattr(this_machine, "free_memory", lambda: 1000)
    threading.Timer(2, held_save.set).start()
    run = pretrain(**inputs, output_dir="run", save_checkpoints_steps=3, mode="train")
    assert held_save.latest[4] == 3
    assert_equal(saved(run), saved(one_device))


def test_a_signal_during_an_evaluation_lets_the_save_finish(inputs, held_save, monkeypatch, capsys):
    def signal_instead(*_):
        threading.Timer(0.5, held_save.set).start()
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Monitor, "record_evaluation", signal_instead)
    with pytest.raises(SystemExit, match="143"):
        pretrain(**inputs, output_dir="run", steps_per_eval=3)
    assert saved("run")["global_step"] == 3 and "Stopped at step 3, which is saved" in capsys.readouterr().out


def test_a_save_that_fails_ends_the_run_and_leaves_the_one_before(one_device, monkeypatch):
    def write_to_a_full_disk(path, parts):
        Path(path).write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device", path)

    folder = copy_as_of_step_3(one_device, "run")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(checkpointer, "write_data", write_to_a_full_disk)
        pretrain(output_dir=folder, mode="train", save_checkpoints_steps=1)
    assert RunFolder(folder).saved_step() == 3
    run = pretrain(output_dir=folder, mode="train", save_checkpoints_steps=3)
    assert logged(run) == logged(one_device) and not [*Path(folder).glob("model.ckpt-4*")]


def test_the_latest_checkpoint_is_found_though_a_save_removes_it_meanwhile(one_device, monkeypatch):
    folder = RunFolder(shutil.copytree(one_device.output_dir, "run"))
    lists = iter([["model.ckpt-5"], folder.listed_checkpoints()])
    monkeypatch.setattr(folder, "listed_checkpoints", lambda: next(lists))
    assert folder.saved_step() == 6
