"""How long a save stalls training, and what each process writes: 316 million parameters, split over four processes.

The stall is the time from the step before a save to the step after it, less a usual step. The whole cost adds what the
next steps lose, since the writers share their cores.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

WIDE = {"hidden_size": 2048, "num_hidden_layers": 6, "num_attention_heads": 16, "intermediate_size": 8192}
RUN = "--platform cpu --process_count 4 --split_weights --mode train --max_seq_length 32 --train_batch_size 4"
EVERY, SAVES = 6, 3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default=".", help="another checkout to measure")
    source = parser.parse_args().source
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(WIDE))
        last = EVERY * (SAVES + 1)
        flags = [*RUN.split(), f"--output_dir={folder}/run", f"--bert_config_file={folder}/config.json"]
        flags += [f"--num_train_steps={last}", f"--save_checkpoints_steps={EVERY}", "--keep_checkpoint_max=1"]
        command = [sys.executable, "-m", "mtf_bert.cli.main", "run_pretraining", "--log_every_steps=1", *flags]
        subprocess.run(command, cwd=source, stdout=subprocess.DEVNULL, check=True)
        lines = Path(folder, "run/metrics.jsonl").read_text().splitlines()
        sizes = [path.stat().st_size / 1e9 for path in sorted(Path(folder, "run").glob(f"model.ckpt-{last}.data*"))]
    seconds = np.diff([0, *(json.loads(line)["elapsed_seconds"] for line in lines)]).reshape(-1, EVERY)
    usual = statistics.median([*seconds[0, 2:], *seconds[1:, -2:].flat])
    print(f"A step takes {usual:.2f} s. Files: {', '.join(f'{size:.2f}' for size in sizes)} GB.")
    for after in seconds[1:]:
        print(f"A save stalls for {after[0] - usual:.2f} s, and costs {after.sum() - EVERY * usual:.2f} s in all.")


if __name__ == "__main__":
    main()
