"""Writers of one file, side by side or killed."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mtf_bert.storage import checkpoints, files
from mtf_bert.storage.run_folder import RunFolder

KILLED = """
import os, signal
from mtf_bert.storage import files
with files.writing("run/a") as a, files.writing("run/a"), files.writing("run/b"), files.new_folder("run/out") as x:
    a.write(b"torn" * 10_000)
    files.write(x + "/old", "old")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_writers_that_overlap_each_publish_a_whole_file():
    with files.writing("a") as slow:
        slow.write(b"slow" * 10_000)
        files.write("a", "quick")
        assert Path("a").read_text() == "quick"
        with pytest.raises(KeyError), files.writing("a"):
            raise KeyError
        slow.write(b"end")
    assert Path("a").read_text() == "slow" * 10_000 + "end" and os.listdir() == ["a"]


def test_no_change_to_a_runs_description_is_lost():
    names = [f"head_{n}" for n in range(4)]
    RunFolder("run").describe(task="finetuning", heads={name: {} for name in names})

    def store(name):
        for step in range(1, 11):
            RunFolder("run").keep_threshold(name, step / 100, step)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(store, names))
    stored = json.loads(Path("run/run.json").read_text())["thresholds"]
    assert stored == {str(step): dict.fromkeys(names, step / 100) for step in range(1, 11)}
    assert os.listdir("run") == ["run.json"]


def test_what_killed_writers_leave_does_not_grow_and_is_removed():
    os.mkdir("run")
    left = []
    for _ in range(2):
        assert subprocess.run([sys.executable, "-c", KILLED], check=False).returncode == -signal.SIGKILL
        left.append(sorted(os.listdir("run")))
    assert left[0] == left[1]
    files.write("run/a", "whole")
    with files.new_folder(os.path.abspath("run/out")) as filling:
        checkpoints.remove_unfinished(RunFolder("run"))
        files.write(f"{filling}/new", "new")
    assert sorted(os.listdir("run")) == ["a", "out"] and os.listdir("run/out") == ["new"]
    assert Path("run/a").read_text() == "whole"


def test_a_name_may_be_as_long_as_the_system_allows():
    files.write("é" * 127, "text")
    assert os.listdir() == ["é" * 127]
