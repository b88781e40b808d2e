"""Memory grows with a job's input and output, not with the number of labels or tokens that a row could have."""

import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mtf_bert.commands.shipping import export
from mtf_bert.config.heads import Head
from tests.support.models import write_model
from tests.support.samples import make_vocabulary

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")]
LABELS = tuple(f"label{number}" for number in range(5000))
PEAK = 'import re; print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])'


def growth_a_row(write, job, rows):
    """Returns the bytes of peak memory that each further row costs, from `rows` to ten times as many."""
    peaks = []
    for count in (rows, 10 * rows):
        write(count)
        code = f"from mtf_bert import *; N = {count}; {job}; {PEAK}"
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
        peaks.append(1024 * int(done.stdout.split()[-1]))
    print(f"peaks of {peaks[0] / 1e6:.0f} and {peaks[1] / 1e6:.0f} MB")
    return (peaks[1] - peaks[0]) / (9 * rows)


def table(label):
    def write(count):
        rows = (json.dumps({"text": "the cat sat on the mat", "label": label(n)}) + "\n" for n in range(count))
        Path("rows.jsonl").write_text("".join(rows))

    return write


def test_training_with_5000_labels():
    write_model("model")
    write = table(lambda n: [LABELS[n % 5000], *random.Random(n).sample(LABELS, 2)])
    job = "finetune(init_checkpoint='model', train_file='rows.jsonl', num_train_steps=2)"
    assert growth_a_row(write, job, 5000) < 2500


@pytest.mark.parametrize("kind", ["classification", "multilabel"])
def test_evaluating_5000_labels(kind):
    write_model("model", {kind: Head(kind, LABELS)})
    write = table(lambda n: LABELS[n % 5000] if kind == "classification" else [LABELS[n % 5000]])
    assert growth_a_row(write, "finetune(init_checkpoint='model', eval_file='rows.jsonl')", 3000) < 2500


def test_filling_masks():
    vocabulary = make_vocabulary()
    write_model("model", vocabulary=vocabulary.of([*vocabulary.tokens, *map(str, range(29_000))]))
    assert growth_a_row(lambda _: None, "load('model').fill_mask(['w1 [MASK] w2'] * N)", 2000) < 4000


def test_one_very_long_line():
    write_model("model", {"classification": Head("classification", ("a", "b"))})
    job = "from mtf_bert.commands.inference import predict;"
    job += "predict('model', predict_file='line.txt', output=f'{N}.jsonl')"
    assert growth_a_row(lambda count: Path("line.txt").write_text("the cat " * (count // 8)), job, 1_600_000) < 5


@pytest.mark.parametrize("source", ["model", "onnx"])
@pytest.mark.parametrize(("command", "ending"), [("predict", "jsonl"), ("embed", "npy")])
def test_ten_times_the_rows_stream_in_the_same_memory(source, command, ending):
    write_model("model", {"classification": Head("classification", ("a", "b"))})
    export("model", "onnx", to="onnx")
    words, peaks = ["the", "cat", "sat", "on", "mat"], []
    for count in (20_000, 200_000):
        draw = random.Random(0)
        texts = (" ".join(draw.choices(words, k=draw.randint(8, 20))) for _ in range(count))
        Path("rows.csv").write_text("id,text\n" + "".join(f"{n},{text}\n" for n, text in enumerate(texts)))
        arguments = [command, source, "--input=rows.csv", f"--output={count}.{ending}"]
        code = f"from mtf_bert.cli.main import mtf_bert; assert mtf_bert({arguments}) == 0; {PEAK}"
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
        peaks.append(1024 * int(done.stdout.split()[-1]))
    print(f"{command} {source}: peaks of {peaks[0] / 1e6:.0f} and {peaks[1] / 1e6:.0f} MB")
    written = np.load("200000.npy") if ending == "npy" else Path("200000.jsonl").read_text().splitlines()
    assert len(written) == 200_000 and peaks[1] < 1.15 * peaks[0]
