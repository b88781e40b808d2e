"""Starts commands as users do, and watches them."""

import importlib.util
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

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


def wait_for(process, condition):
    while process.poll() is None and not condition():
        time.sleep(0.0002)


def steps_logged(folder="run"):
    path = Path(folder, "metrics.jsonl")
    return path.read_bytes().count(b"\n") if path.exists() else 0
