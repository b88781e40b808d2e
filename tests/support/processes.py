"""Starts commands as users do, and watches them."""

import importlib.util
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from mtf_bert.cluster.launch import Launch
from mtf_bert.cluster.parent import run_in_children
from mtf_bert.layout.launchers import Rank
from mtf_bert.run_setup.request import RunResult
from tests.support.samples import ROOT

needs_jax = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs the extra `cluster`")


def free_addresses(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]
    for each in sockets:
        each.close()
    return addresses


def start(command, settings, launcher=(), environment=None, **options):
    flags = [f"--{name}={value}" for name, value in settings.items()]
    return subprocess.Popen(
        [*launcher, sys.executable, "-m", "mtf_bert.cli.main", command, *flags],
        env=os.environ | {"PYTHONPATH": str(ROOT)} | (environment or {}),
        text=True,
        **{"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | options,
    )


def on_processes(count, work, patience=300):
    """Calls `work` on each of a job's processes, and returns what it gives on the first."""

    class Plain(Launch):
        def run(self, callbacks):
            return RunResult(self.folder, 0, {}, [work()])

    with tempfile.TemporaryDirectory() as folder:
        launch = Plain(None, {"platform": "cpu", "output_dir": folder}, set(), folder)
        return run_in_children(launch, Rank(0, count), {}, patience).predictions[0]


def wait_for(process, condition):
    while process.poll() is None and not condition():
        time.sleep(0.0002)


def steps_logged(folder="run"):
    path = Path(folder, "metrics.jsonl")
    return path.read_bytes().count(b"\n") if path.exists() else 0
