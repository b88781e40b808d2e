"""Peak memory of one process, and of each of four with --split_weights, on the PJRT backend. Linux only.

Each run trains two steps, with the same rows on every process, and saves a checkpoint. Idle is the peak of the same
command with a model of almost no size.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.saving import WIDE

ROWS = 2
RUN = "--platform cpu --num_train_steps 2 --mode train --max_seq_length 32"
MODELS = {
    "idle": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16},
    "wide": WIDE,
    "deep": {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096},
}


def peak(process):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024 / 1e9


def run_and_watch(command, count):
    """Returns the peak of each of a command's processes, in GB."""
    uncached = os.environ | {"MTF_BERT_CACHE": ""}
    parent, peaks = psutil.Popen(command, stdout=subprocess.DEVNULL, env=uncached), {}
    while parent.poll() is None:
        with contextlib.suppress(psutil.Error, OSError, TypeError):  # one has just ended
            children = [each for each in parent.children() if "mtf_bert.cluster.child" in each.cmdline()]
            peaks |= {each.pid: peak(each) for each in (children if count > 1 else [parent])}
        time.sleep(0.1)
    if parent.returncode:
        sys.exit("error: the run failed")
    return list(peaks.values())


def train(model, count):
    """Returns the number of parameters, and each process's peak in GB."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODELS[model]))
        flags = [*RUN.split(), f"--output_dir={folder}/run", f"--bert_config_file={folder}/config.json"]
        flags += [f"--train_batch_size={ROWS * count}", *[f"--process_count={count}", "--split_weights"] * (count > 1)]
        peaks = run_and_watch([Path(sys.executable).with_name("run_pretraining"), *flags], count)
        return json.loads(Path(folder, "run/placement.json").read_text())["parameters"], peaks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["wide"], help="wide or deep")
    models = parser.parse_args().models
    (_, (idle_alone,)), (_, idle) = train("idle", 1), train("idle", 4)
    for model in models:
        parameters, (alone,) = train(model, 1)
        print(f"{model}, {parameters:,} parameters. One process: {alone:.2f} GB, idle {idle_alone:.2f}.", flush=True)
        for index, (busy, rest) in enumerate(zip(train(model, 4)[1], idle, strict=True)):
            print(f"Process {index}: {busy:.2f} GB, idle {rest:.2f}: {(busy - rest) / (alone - idle_alone):.0%}.")


if __name__ == "__main__":
    main()
