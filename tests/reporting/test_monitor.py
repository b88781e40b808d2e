import contextlib
import json
from pathlib import Path

import pytest

from mtf_bert.reporting import monitor
from mtf_bert.storage.run_folder import RunFolder


def run_steps(monkeypatch, count, peak_seconds_per_step=None):
    """Step n has a loss of n, and takes n seconds for 100 tokens."""
    monkeypatch.setattr(monitor, "draw_curves", lambda folder: None)
    with contextlib.closing(monitor.Monitor(RunFolder("."), 100, 4, 0.0)) as watching:
        watching.peak_seconds_per_step = peak_seconds_per_step
        watching.start(0)
        for step in range(1, count + 1):
            watching.record_steps([{"loss": step, "tokens": 100, "examples": 2, "is_taken": 1, "update_norm": 1}], step)
    return [json.loads(line) for line in Path("metrics.jsonl").read_text().splitlines()]


def test_the_progress_line_shows_the_loss_of_its_own_step(monkeypatch, capsys):
    lines = run_steps(monkeypatch, 7)
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("step 7/100") and last.endswith("loss 7.000, 17 tokens/s")
    assert "mfu" not in lines[0]


def test_speed_is_over_the_steps_since_the_last_line(monkeypatch, capsys):
    lines = run_steps(monkeypatch, 4, peak_seconds_per_step=0.75)
    assert [each["tokens_per_second"] for each in lines] == pytest.approx([100, 33.3])
    assert [each["mfu"] for each in lines] == [0.75, 0.25]
    assert capsys.readouterr().err.splitlines()[-1].endswith("33 tokens/s, 25.0% of peak")
