"""The planner's figures beside those of compiled steps: `python -m benchmarks.planner_pjrt`.

Bytes are counted in the StableHLO that every processor runs. Memory is what XLA assigns to a device when it compiles
that for CPUs. Nothing is run. It fails if a figure is too far off.
"""

import argparse
import sys
from dataclasses import replace

from benchmarks.planner import BYTES_TOLERANCE, MEMORY_TOLERANCE, PRE_NORM, described, job
from mtf_bert.hardware.machines import shared_by, this_cpu
from mtf_bert.planner.estimate import estimate
from mtf_bert.trainer.dry_run import portable_step
from mtf_bert.xla.ahead_of_time import compile_ahead, target_devices
from tests.support.lowered import bytes_sent_by

FEW_WORDS = {"vocab_size": 4096}
CONTEXT, SEQUENCE = "context_parallel", "sequence_parallel"

# The constants in planner/memory.py were chosen with these in view...
FITTED = {
    "one device": job("mini", 128, 32, config=FEW_WORDS),
    "context parallel": job("mini", 512, 8, "d:2,t:2", CONTEXT, FEW_WORDS),
    "sequence parallel": job("mini", 256, 16, "d:2,m:2", SEQUENCE, FEW_WORDS),
    "split weights": job("small", 32, 8, "all:4", split_weights=True),
    "whole weights": job("small", 32, 8, "all:4"),
    "long": job("tiny", 4096, 2, config=FEW_WORDS | {"max_position_embeddings": 4096}),
    "local, context parallel": job(
        "modern_mini", 2048, 2, "d:1,t:4", CONTEXT, FEW_WORDS | {"max_position_embeddings": 2048}, next_sentence=False
    ),
    "recomputed": job("mini", 256, 32, "all:2", None, FEW_WORDS | {"num_blocks": 6}, recompute=True),
    "bfloat16": job("mini", 128, 32, "all:2", "megatron", FEW_WORDS, precision="bfloat16"),
    "split weights, accumulated": job(
        "small",
        64,
        32,
        "all:4",
        None,
        FEW_WORDS,
        split_weights=True,
        num_accumulation_steps=2,
        recompute=True,
        precision="bfloat16",
    ),
    "many words": job("tiny", 128, 64, "all:2"),
    "local, split weights, muon": job(
        "modern_mini", 1024, 4, "all:2", None, FEW_WORDS, objective="tagging", split_weights=True, optimizer="muon"
    ),
    "sequence parallel, recomputed": job(
        "mini", 512, 8, "d:1,m:4", SEQUENCE, FEW_WORDS | PRE_NORM, objective="classification", recompute=True
    ),
    "split state, accumulated": job(
        "small", 64, 32, "all:2", None, FEW_WORDS, num_accumulation_steps=4, split_optimizer_state=True
    ),
}
# ...and without these.
HELD_OUT = {
    "medium, 3 blocks, split weights over 8, LAMB": job(
        "medium", 128, 32, "all:8", None, {"num_blocks": 3, "vocab_size": 16000}, split_weights=True, optimizer="lamb"
    ),
    "modern_small, 4 blocks, 4,096 tokens, context parallel, split weights": job(
        "modern_small",
        4096,
        2,
        "d:2,t:4",
        CONTEXT,
        {"num_blocks": 4, "vocab_size": 8192},
        split_weights=True,
        next_sentence=False,
    ),
    "small, 3 blocks, sequence parallel, bfloat16, tagging": job(
        "small", 384, 12, "d:2,m:4", SEQUENCE, {"num_blocks": 3}, precision="bfloat16", objective="tagging"
    ),
    "modern_mini, 3,000 tokens, two axes, recomputed, classification": job(
        "modern_mini", 3000, 4, "b:2,m:2", None, {"vocab_size": 12000}, recompute=True, objective="classification"
    ),
    "mini, 3 blocks, 1,536 tokens, sequence parallel, split weights, accumulated": job(
        "mini",
        1536,
        12,
        "d:3,m:2",
        SEQUENCE,
        {"num_blocks": 3, "vocab_size": 10000, "max_position_embeddings": 1536},
        split_weights=True,
        num_accumulation_steps=2,
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fitted", action="store_true", help="compile the jobs that the constants were fitted to")
    jobs, missed = FITTED if parser.parse_args().fitted else HELD_OUT, []
    print("Each cell is planned / found.\n")
    print("| Job | Sent (MB) | Error | Memory (MB) | Error |\n" + "| --- " * 5 + "|")
    for name, each in jobs.items():
        workload, plan = described(*each)
        workload, machine = replace(workload, platform="cpu"), shared_by(this_cpu(), plan.size)
        planned, text = estimate(workload, plan, machine), portable_step(workload, plan).written.program.text
        sent = bytes_sent_by(text, workload.num_accumulation_steps)
        held = sum(compile_ahead(text, target_devices(machine, plan.size), "cpu")[:2])
        errors = (planned.bytes_sent - sent) / max(sent, 1), planned.bytes_held / held - 1
        print(
            f"| {name} | {planned.bytes_sent / 1e6:.2f} / {sent / 1e6:.2f} | {errors[0]:+.1%} "
            f"| {planned.bytes_held / 1e6:.0f} / {held / 1e6:.0f} | {errors[1]:+.0%} |",
            flush=True,
        )
        if abs(errors[0]) > BYTES_TOLERANCE or abs(errors[1]) > MEMORY_TOLERANCE:
            missed.append(name)
    if missed:
        sys.exit(f"error: too far off for: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
