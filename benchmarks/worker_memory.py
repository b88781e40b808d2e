"""Peak memory of one process, and of each of four workers on loopback, for the same short run. Linux only.

The run trains two steps and saves a checkpoint. With --kills, trainers are then killed in the middle of a run.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.processes import free_addresses, steps_logged

WORKERS = 4
RUN = "--num_train_steps 2 --mode train --train_batch_size 4 --max_seq_length 128"
CONFIG = {"hidden_size": 2048, "num_hidden_layers": 6, "num_attention_heads": 16, "intermediate_size": 8192}


def command(name, *arguments):
    return [Path(sys.executable).with_name(name), *arguments]


def train(*flags, is_killed=False):
    """The trainer's own peak, in GB."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        flags = [
            *RUN.split(),
            f"--output_dir={folder}/run",
            f"--bert_config_file={folder}/config.json",
            *flags,
        ]
        process = subprocess.Popen(command("run_pretraining", *flags), stdout=subprocess.DEVNULL)
        if is_killed:
            while not steps_logged(f"{folder}/run") and process.poll() is None:
                time.sleep(0.1)
            process.kill()
        _, status, usage = os.wait4(process.pid, 0)
    if status and not is_killed:
        sys.exit("error: the run failed")
    return usage.ru_maxrss * 1024 / 1e9


def peak(process):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024 / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lean", action="store_true", help="start the workers with it")
    parser.add_argument("--kills", type=int, default=0)
    arguments = parser.parse_args()
    alone, addresses = train(), ",".join(free_addresses(WORKERS))
    start = command("mtf-bert", "worker", "--workers", addresses, *["--lean"] * arguments.lean)
    workers = [subprocess.Popen([*start, f"--index={n}"], stderr=subprocess.DEVNULL) for n in range(WORKERS)]
    flags = ["--workers", addresses, "--layout", "megatron"]
    try:
        print(f"One process: {alone:.2f} GB. Trainer: {train(*flags):.2f} GB.")
        print("Workers: " + ", ".join(f"{each:.2f} GB ({each / alone:.0%})" for each in map(peak, workers)))
        for count in range(1, arguments.kills + 1):
            train(*flags, "--num_train_steps=1000", "--log_every_steps=1", is_killed=True)
            print(f"After {count} killed: " + ", ".join(f"{each:.2f} GB" for each in map(peak, workers)), flush=True)
    finally:
        for worker in workers:
            worker.terminate()
            worker.wait()


if __name__ == "__main__":
    main()
