"""MLflow's own server, on loopback."""

import os
import signal
import subprocess
import sys
import time
import urllib.request
from importlib.util import find_spec

import pytest

from mtf_bert import pretrain
from tests.support.processes import free_addresses, start
from tests.support.samples import logged

pytestmark = pytest.mark.skipif(not find_spec("mlflow"), reason="needs the extra `mlflow`")


def wait_until(condition, process):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.2)


@pytest.fixture
def client(tmp_path, monkeypatch):
    (address,) = free_addresses(1)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://{address}")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "trials")
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    flags = ["--host=127.0.0.1", f"--port={address.partition(':')[2]}", "--workers=1"]
    command = [sys.executable, "-m", "mlflow", "server", *flags, f"--backend-store-uri=sqlite:///{tmp_path}/mlflow.db"]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True)

    def answers():
        try:
            return urllib.request.urlopen(f"http://{address}/health", timeout=5).status == 200
        except OSError:
            return False

    try:
        from mlflow import MlflowClient

        wait_until(answers, server)
        yield MlflowClient()
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_a_run_that_was_killed_and_resumed_is_one_run_with_no_step_twice(inputs, client):
    def runs():
        experiment = client.get_experiment_by_name("trials")
        return client.search_runs([experiment.experiment_id]) if experiment else []

    def history(name):
        return sorted((x.step, x.value) for run in runs() for x in client.get_metric_history(run.info.run_id, name))

    settings = inputs | {"num_train_steps": 10**6, "log_every_steps": 5, "save_checkpoints_steps": 10**6}
    pretrain(**settings, report_to="mlflow", output_dir="run", callbacks=[lambda line: line["step"] == 10])
    killed = start("run_pretraining", {"output_dir": "run"})
    try:
        wait_until(lambda: len(history("train/loss")) > 4, killed)
    finally:
        killed.kill()
        killed.wait()
    sent = history("train/loss")[-1][0]  # of steps that no checkpoint has
    resumed = pretrain(output_dir="run", keep_checkpoint_max=3, callbacks=[lambda line: line["step"] >= sent + 20])

    (run,) = runs()
    assert history("train/loss") == [*zip(logged("run", "step"), logged("run"), strict=True)]
    assert history("eval/masked_lm_loss") == [(x["step"], x["masked_lm_loss"]) for x in resumed.evaluations]
    assert len(resumed.evaluations) == 2 and (run.info.status, run.info.run_name) == ("FINISHED", "run")
    shown = {"learning_rate": "0.01", "keep_checkpoint_max": "10", "keep_checkpoint_max_after_step_10": "3"}
    assert shown.items() | {("model.d_model", "32")} <= run.data.params.items()
