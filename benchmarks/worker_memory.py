"""Peak memory of one process, and of each of four workers on loopback, for the same short run. Linux only.

The run trains two steps and saves a checkpoint. Arguments are passed on to run_pretraining.
"""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

WORKERS = 4
RUN = "--num_train_steps 2 --mode train --train_batch_size 4 --max_seq_length 128"
CONFIG = {"hidden_size": 2048, "num_hidden_layers": 6, "num_attention_heads": 16, "intermediate_size": 8192}


def command(name, *arguments):
    return [Path(sys.executable).with_name(name), *arguments]


def train(*flags):
    """The trainer's own peak, in GB."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        flags = [
            *RUN.split(),
            f"--output_dir={folder}/run",
            f"--bert_config_file={folder}/config.json",
            *sys.argv[1:],
            *flags,
        ]
        _, status, usage = os.wait4(subprocess.Popen(command("run_pretraining", *flags)).pid, 0)
    if status:
        sys.exit("error: the run failed")
    return usage.ru_maxrss * 1024 / 1e9


def peak(process):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024 / 1e9


def main():
    alone = train()
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(WORKERS)]
    addresses = ",".join(f"127.0.0.1:{each.getsockname()[1]}" for each in sockets)
    for each in sockets:
        each.close()
    workers = [
        subprocess.Popen(command("mtf-bert", "worker", "--workers", addresses, f"--index={n}")) for n in range(WORKERS)
    ]
    try:
        trainer = train("--workers", addresses, "--layout", "megatron")
        peaks = list(map(peak, workers))
    finally:
        for worker in workers:
            worker.terminate()
            worker.wait()
    print(f"One process: {alone:.2f} GB. Trainer: {trainer:.2f} GB.")
    print("Workers: " + ", ".join(f"{each:.2f} GB ({each / alone:.0%})" for each in peaks))


if __name__ == "__main__":
    main()
