"""What a tracker is sent, and when, with a stand-in that can be down."""

import threading
from types import SimpleNamespace

import pytest

from mtf_bert import UserError, pretrain
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.trackers import following
from mtf_bert.trackers.tracker import Tracker
from tests.support.samples import copy_as_of_step_3


class StandIn(Tracker):
    def __init__(self, run):
        self.check()
        self.lines = self.runs.setdefault(run.key, [])

    def check(self):
        pass

    def last_steps(self):
        return {line.kind: line.step for line in self.lines}

    def send(self, lines):
        self.lines += lines

    def finish(self, error):
        self.endings.append(error)


@pytest.fixture
def tracker(monkeypatch):
    cls = type("Fresh", (StandIn,), {"runs": {}, "endings": []})
    monkeypatch.setitem(following.CLASSES, "mlflow", lambda: cls)
    monkeypatch.setattr(following, "is_installed", lambda name: True)
    monkeypatch.setattr(following, "SECONDS_BETWEEN_TRIES", 0.01)
    return cls


def steps(lines):
    return [(line.kind, line.step) for line in lines]


WHOLE_RUN = [*(("train", step) for step in range(1, 6)), ("eval", 6), ("train", 6)]


def test_a_tracker_that_was_down_gets_all_when_it_answers(inputs, tracker, capsys):
    has_failed, is_up = threading.Event(), threading.Event()

    def check(self):
        if not is_up.is_set():
            has_failed.set()
            raise ConnectionError("refused")

    def bring_up(line):
        assert has_failed.wait(60)
        if "evaluated_on" in line:
            is_up.set()

    tracker.check = check
    run = pretrain(**inputs, report_to="mlflow", callbacks=[bring_up])
    (lines,) = tracker.runs.values()
    assert sorted(steps(lines)) == sorted(WHOLE_RUN) and tracker.endings == [None]
    assert [x.values["train/loss"] for x in lines if x.kind == "train"] == [x["loss"] for x in run.history]
    assert capsys.readouterr().err.count("mlflow failed (ConnectionError: refused)") == 1


def test_a_tracker_that_hangs_holds_nothing_up(one_device, tracker, monkeypatch, capsys):
    monkeypatch.setattr(following, "SECONDS_AT_THE_END", 0.1)
    tracker.check = lambda self: threading.Event().wait()
    assert pretrain(output_dir=copy_as_of_step_3(one_device, "run"), report_to="mlflow").step == 6
    assert "mlflow lacks some of this run (no answer" in capsys.readouterr().err

    monkeypatch.setattr(following, "SECONDS_AT_THE_END", 60)
    del tracker.check
    pretrain(output_dir="run")
    assert list(map(steps, tracker.runs.values())) == [WHOLE_RUN]

    pretrain(output_dir="run", resume_from_step=3, learning_rate=0.001)
    first, second = tracker.runs.values()
    assert first[:3] == second[:3] and first[4] != second[4] and sorted(steps(second)) == sorted(WHOLE_RUN)


def test_a_missing_library_is_named_first(inputs, monkeypatch):
    monkeypatch.setattr(following, "is_installed", lambda name: False)
    with pytest.raises(UserError, match=r"needs the extra `wandb`: pip install '\.\[wandb\]'"):
        pretrain(**inputs, report_to="wandb")


def test_steps_that_were_never_saved_are_not_sent(one_device, tracker):
    folder = RunFolder(copy_as_of_step_3(one_device, "run"))
    sender = following.Sender("mlflow", SimpleNamespace(folder=folder, first_step=3))
    sender({"step": 3, "loss": 1.0, "evaluated_on": {}})
    sender.close(None)
    assert list(map(steps, tracker.runs.values())) == [[("train", 1), ("train", 2), ("eval", 3), ("train", 3)]]
