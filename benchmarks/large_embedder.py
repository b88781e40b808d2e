"""A model of Qwen3-Embedding-0.6B's shape trains with in-batch negatives on four processes, with split weights.

Its weights are random, in bfloat16 shards. Other flags go to `mtf-bert finetune`. Linux only.
"""

import json
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.families import QWEN
from benchmarks.split_memory import run_and_watch

RUN = "--task_name embedding --platform cpu --process_count 4 --split_weights --train_batch_size 8 --num_train_steps 3"
RUN += " --max_seq_length 16 --log_every_steps 1 --num_accumulation_steps 1 --nopack"
RUN += " --mesh_shape b:2,m:2 --optimizer adafactor"  # so that the four fit in 23 GB


def write_model(folder):
    import torch
    import transformers

    from mtf_bert.tokenization.vocabulary import SPECIAL_TOKENS, Vocabulary

    config = transformers.Qwen3Config(vocab_size=151_669, num_hidden_layers=28, head_dim=128, **QWEN)
    transformers.AutoModel.from_config(config, dtype=torch.bfloat16).save_pretrained(folder, max_shard_size="400MB")
    Path(folder, "vocab.txt").write_text(Vocabulary.of([*SPECIAL_TOKENS, *(f"w{n}" for n in range(99))]).to_text())


def main():
    with tempfile.TemporaryDirectory() as folder:
        model, pairs, run = (f"{folder}/{name}" for name in ("model", "pairs.csv", "run"))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(write_model, model).result()
        Path(pairs).write_text("anchor,positive\n" + "".join(f"w{n} w{n + 8},w{n + 8} w{n} w50\n" for n in range(8)))
        flags = [*RUN.split(), "--init_checkpoint", model, "--train_file", pairs, "--output_dir", run, *sys.argv[1:]]
        peaks = run_and_watch([Path(sys.executable).with_name("mtf-bert"), "finetune", *flags], 4)
        losses = [json.loads(line)["loss"] for line in Path(run, "metrics.jsonl").read_text().splitlines()]
        print(f"{json.loads(Path(run, 'placement.json').read_text())['parameters']:,} parameters")
        print("Losses:", ", ".join(f"{each:.3f}" for each in losses))
        print("Peak of each process (GB):", ", ".join(f"{each:.2f}" for each in peaks))


if __name__ == "__main__":
    main()
