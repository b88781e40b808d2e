"""Compares the planner's figures for H100s with the compiler's. It needs JAX's CUDA plugin, and no GPU."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

BASE = "--model base --max_seq_length 512 --max_predictions_per_seq 80 --precision bfloat16"
EIGHT = "--accelerator h100-8 --train_batch_size"
JOBS = {
    "BERT-base, 32 x 512": f"{BASE} --train_batch_size 32",
    "with `--deterministic`": f"{BASE} --train_batch_size 32 --deterministic",
    "in float32": f"{BASE.replace('bfloat16', 'float32')} --train_batch_size 32",
    "with `--recompute`, 128 x 512": f"{BASE} --train_batch_size 128 --recompute",
    "256 x 512 on eight, the batch split": f"{BASE} {EIGHT} 256 --mesh_shape all:8 --layout data_parallel",
    "the weights split too": f"{BASE} {EIGHT} 256 --mesh_shape all:8 --layout data_parallel --split_weights",
    "64 x 512 on `b:2,m:4`": f"{BASE} {EIGHT} 64 --mesh_shape b:2,m:4 --layout two_dimensional",
    "`recipes/bert_base.yaml`": "--config recipes/bert_base.yaml",
    "`recipes/electra_small.yaml`": "--config recipes/electra_small.yaml",
    "`recipes/lamb_large_batch.yaml`, on eight": "--config recipes/lamb_large_batch.yaml --accelerator h100-8 "
    "--mesh_shape all:8 --layout data_parallel",
    "`recipes/modernbert_base.yaml`, on eight": "--config recipes/modernbert_base.yaml --accelerator h100-8 "
    "--mesh_shape all:8 --layout data_parallel",
    "ModernBERT-base, 4 x 8,192": "--model modern_base --vocab_size 50368 --max_seq_length 8192 --mask_prob 0.3 "
    "--precision bfloat16 --train_batch_size 4",
}


def planned(flags):
    command = [Path(sys.executable).with_name("mtf-bert"), "plan", "--json", *flags]
    if "--accelerator" not in flags:
        command += ["--accelerator", "h100"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", type=int, default=range(len(JOBS)), help="places in the list, from 0")
    print("| Step | Memory (GB) | Planned | Moved (GB) | Planned | Fused | Exchanges overlapped |")
    print("| --- " * 7 + "|")
    for name in map([*JOBS].__getitem__, parser.parse_args().jobs):
        found = planned([*JOBS[name].split(), "--compile"])
        cells = []
        for compiled, estimated in (("compiled_memory_bytes", "memory_bytes"), ("compiled_moved_bytes", "bytes_moved")):
            cells += [f"{found[compiled] / 1e9:,.1f}", f"{found[estimated] / found[compiled] - 1:+.0%}"]
        overlapped = "" if found["overlapped_share"] is None else f"{found['overlapped_share']:.0%}"
        print(
            f"| {name} | {' | '.join(cells)} | {'yes' if found['fused_attention'] else 'no'} | {overlapped} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
