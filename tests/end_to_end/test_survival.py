"""A run outlives kills, signals, damage, a full disk and divergence."""

import os
import random
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from numpy.testing import assert_equal

from mtf_bert import UserError, pretrain
from mtf_bert.reporting.monitor import Monitor
from mtf_bert.storage.lock import holding
from tests.support.finetuning import from_nothing, write_table
from tests.support.processes import start, steps_logged, wait_for
from tests.support.recipes import DROPOUT
from tests.support.samples import copy_as_of_step_3, logged, saved, write_config


def test_a_signal_saves_and_a_damaged_checkpoint_is_passed_over(inputs, one_device, monkeypatch, capsys):
    record = Monitor.record_steps

    def record_and_signal(monitor, *arguments):
        record(monitor, *arguments)
        if steps_logged() == 5:
            signal.raise_signal(signal.SIGTERM)

    folder = copy_as_of_step_3(one_device, "run")
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(Monitor, "record_steps", record_and_signal)
        pretrain(output_dir=folder, mode="train")
    assert saved(folder)["global_step"] == 5 and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

    (data,) = Path(folder).glob("model.ckpt-5.data*")
    data.write_bytes(data.read_bytes()[:-9] + b"\xff" * 9)
    Path("run/model.ckpt-6_temp").mkdir()
    Path("run/model.ckpt-6_temp/part").touch()
    run = pretrain(output_dir=folder, mode="train")
    assert "model.ckpt-5 is damaged" in capsys.readouterr().err
    assert logged(run) == logged(one_device) and logged(run, "tokens_seen") == logged(one_device, "tokens_seen")
    assert_equal(saved(run), saved(one_device))
    assert len([*Path("run").glob("set_aside/*/model.ckpt-5.*")]) == 2 and not [*Path("run").glob("*_temp")]


def test_going_back_skips_batches_once(one_device, capsys):
    shutil.copytree(one_device.output_dir, "run")
    with pytest.raises(UserError, match=r"no checkpoint of step 4\. It has those of steps 3, 6"):
        pretrain(output_dir="run", resume_from_step=4)
    back = {"output_dir": "run", "resume_from_step": 3, "skip_batches": 1, "best_metric": "masked_lm_loss"}
    os.makedirs("run/exports/6")
    run = pretrain(**back)
    assert run.best["step"] == 6 and not os.listdir("run/exports") and [*Path("run").glob("set_aside/*/exports-6")]
    shares, theirs = logged(run, "real_token_share"), logged(one_device, "real_token_share")
    assert shares[:5] == theirs[:3] + theirs[4:] != theirs[:5]
    assert pretrain(**back).step == 6 and "Nothing to do" in capsys.readouterr().out


def test_a_second_trainer_is_refused(one_device):
    shutil.copytree(one_device.output_dir, "run")
    with holding("run"), pytest.raises(UserError, match="another run is training in"):
        pretrain(output_dir="run", num_train_steps=9)
    assert pretrain(output_dir="run").step == 6


@pytest.mark.slow
@pytest.mark.parametrize("backend", [{}, {"simulate_tpu": True, "mesh_shape": "all:2", "iterations_per_loop": 2}])
def test_ctrl_c_saves_and_exits_quietly(inputs, backend):
    settings = inputs | backend | {"output_dir": "run", "num_train_steps": 10**6}
    process = start(
        "run_pretraining", settings, stderr=subprocess.PIPE, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL)
    )
    wait_for(process, lambda: steps_logged() > 3)
    process.send_signal(signal.SIGINT)
    errors = process.communicate()[1]
    assert process.returncode == 130 and "error" not in errors.lower()
    assert saved("run")["global_step"] == steps_logged()


@pytest.mark.slow
def test_a_write_that_fails_leaves_the_last_checkpoint_whole(one_device):
    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    folder = copy_as_of_step_3(one_device, "run")
    process = start("run_pretraining", {"output_dir": folder}, stderr=subprocess.PIPE, preexec_fn=no_room)
    errors = process.communicate()[1]
    assert process.returncode == 1 and "Free some disk space" in errors and "Traceback" not in errors
    assert saved(folder)["global_step"] == 3 and not [*Path(folder).glob("model.ckpt-6*")]
    assert logged(pretrain(output_dir=folder)) == logged(one_device)


def is_saving():
    return any(name.startswith(".model.ckpt-") and name.endswith(".partial") for name in os.listdir("run"))


@pytest.mark.slow
@pytest.mark.parametrize(("command", "kills"), [("run_pretraining", 20), ("run_classifier", 5)])
def test_killed_at_random_it_ends_as_an_unbroken_run(inputs, command, kills):
    data = inputs if command == "run_pretraining" else from_nothing(".") | {"train_file": write_table("t.jsonl", 333)}
    settings = data | {"num_train_steps": 300, "save_checkpoints_steps": 7, "keep_checkpoint_max": 2}
    settings |= {"bert_config_file": write_config("dropout.json", **DROPOUT)}
    assert start(command, settings | {"output_dir": "unbroken"}).wait() == 0

    draw, inside_a_save = random.Random(0), 0
    for number, step in enumerate(sorted(draw.sample(range(1, 260), kills))):
        process, before = start(command, settings | {"output_dir": "run"}), steps_logged()
        wait_for(process, lambda step=step, before=before: step <= steps_logged() != before)
        if number % 2:
            wait_for(process, is_saving)
        process.kill()
        assert process.wait() == -signal.SIGKILL
        inside_a_save += is_saving()
    assert start(command, settings | {"output_dir": "run"}).wait() == 0
    print(f"{inside_a_save} of {kills} kills fell inside a save")
    assert inside_a_save
    for key in ("step", "loss", "tokens_seen"):
        assert logged("run", key) == logged("unbroken", key)
    assert_equal(saved("run"), saved("unbroken"))


@pytest.mark.slow
def test_memory_is_level_over_5000_steps(inputs):
    """From when a run has loaded all that it will: Matplotlib comes with the first picture."""
    process = start(
        "run_pretraining",
        inputs | {"output_dir": "run", "num_train_steps": 10**6, "steps_per_eval": 250, "log_every_steps": 50},
    )
    try:
        wait_for(process, lambda: time.sleep(0.05) or Path("run/curves.png").exists())
        first, sizes = steps_logged(), []
        for steps in range(0, 5001, 1000):
            wait_for(process, lambda steps=steps: time.sleep(0.05) or steps_logged() > first + steps // 50)
            sizes.append(psutil.Process(process.pid).memory_info().rss / 1e6)
    finally:
        process.kill()
    print(f"megabytes at each 1,000 steps: {sizes}")
    assert process.wait() == -signal.SIGKILL and sizes[-1] < 1.03 * sizes[0]
