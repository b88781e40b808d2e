"""How long a save stalls training, and what each process writes: 316 million parameters, split over four processes.

The stall is the log's `save_seconds`. The last save is waited for, and so is not counted.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

WIDE = {"hidden_size": 2048, "num_hidden_layers": 6, "num_attention_heads": 16, "intermediate_size": 8192}
RUN = "--platform cpu --process_count 4 --split_weights --mode train --max_seq_length 32 --train_batch_size 4"
EVERY, SAVES = 2, 3


def main():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(WIDE))
        last = EVERY * SAVES + 1
        flags = [*RUN.split(), f"--output_dir={folder}/run", f"--bert_config_file={folder}/config.json"]
        flags += [f"--num_train_steps={last}", f"--save_checkpoints_steps={EVERY}", "--keep_checkpoint_max=1"]
        command = [sys.executable, "-m", "mtf_bert.cli.main", "run_pretraining", "--log_every_steps=1", *flags]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        lines = Path(folder, "run/metrics.jsonl").read_text().splitlines()
        sizes = [path.stat().st_size / 1e9 for path in sorted(Path(folder, "run").glob(f"model.ckpt-{last}.data*"))]
    stalls = [json.loads(line).get("save_seconds") for line in lines]
    print(f"Files: {', '.join(f'{size:.2f}' for size in sizes)} GB.")
    print(f"Saves stalled training for {', '.join(f'{stall:.2f}' for stall in stalls if stall)} s.")


if __name__ == "__main__":
    main()
