import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtf_bert.storage import logs


def write_log(steps):
    text = "".join(json.dumps({"step": step, "loss": 1 / step}) + "\n" for step in steps)
    Path("log.jsonl").write_text(text)
    return text


@given(st.sets(st.integers(1, 40)), st.integers(0, 45), st.floats(0, 1))
def test_a_log_cut_anywhere_goes_on_from_the_saved_step(steps, saved, share):
    text = write_log(sorted(steps))
    Path("log.jsonl").write_text(left := text[: round(share * len(text))])
    kept = [step for step in sorted(steps)[: left.count("\n")] if step <= saved]
    log = logs.StepLog("log.jsonl", saved)
    assert log.last.get("step") == max(kept, default=None)
    log.append({"step": saved + 1})
    assert [json.loads(line)["step"] for line in Path("log.jsonl").read_text().splitlines()] == [*kept, saved + 1]


def test_going_on_parses_only_the_lines_that_it_drops_and_one_more(monkeypatch):
    write_log(range(1, 10_001))
    parsed, loads = [], json.loads
    monkeypatch.setattr(json, "loads", lambda line: parsed.append(line) or loads(line))
    assert logs.StepLog("log.jsonl", 9_997).last["step"] == 9_997
    assert len(parsed) == 4


@pytest.mark.parametrize(("count", "sample"), [(0, []), (3, [1, 2, 3]), (5, [1, 3, 5]), (12, [3, 6, 9, 12])])
def test_a_sample_is_even_and_ends_with_the_last_line(count, sample):
    write_log(range(1, count + 1))
    assert [each["step"] for each in logs.entries("log.jsonl", most=4)] == sample
