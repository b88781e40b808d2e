"""The planner's figures beside those of real jobs: `python -m benchmarks.planner`.

Parameters and bytes are counted in the lowered graph. Memory is the peak resident size of the whole command over three
steps and a checkpoint, less that of a process which only imports the trainer. A step's time is processor time over the
number of cores, so that other work on the machine matters little. It needs Linux, and fails if a figure is too far off.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mtf_bert import BertConfig
from mtf_bert.commands.plan_settings import ALL_PLAN_SETTINGS
from mtf_bert.hardware import this_machine
from mtf_bert.hardware.machines import this_cpu
from mtf_bert.layout.plan import make_plan
from mtf_bert.planner.estimate import estimate
from mtf_bert.trainer.workloads import workload_of

BYTES_TOLERANCE, MEMORY_TOLERANCE = 0.05, 0.25
EXPERTS = {"block_layers": "attention,moe", "moe_num_experts": 8, "moe_intermediate_size": 1024}
PRE_NORM = {"residual_structure": "direct", "normalize_embeddings": False}


def job(preset, length, batch, mesh="all:1", layout=None, config=None, **flags):
    return preset, config or {}, mesh, layout, {"max_seq_length": length, "train_batch_size": batch, **flags}


# The constants in planner/estimate.py and memory.py were chosen with these in view...
FITTED = {
    "tiny": job("tiny", 128, 8),
    "mini": job("mini", 128, 32),
    "mini, long": job("mini", 512, 8),
    "medium, few rows": job("medium", 64, 4),
    "mini, 8 processors": job("mini", 128, 16, "all:8", "megatron"),
    "small, data parallel": job("small", 64, 16, "all:4"),
    "medium, split": job("medium", 64, 4, "all:2", "megatron"),
    "mini, bfloat16": job("mini", 128, 32, precision="bfloat16"),
    "deep, recomputed": job("mini", 256, 16, config={"num_blocks": 8}, recompute=True),
    "small, accumulated": job("small", 64, 32, "all:2", num_accumulation_steps=4),
    "tiny, electra": job("tiny", 128, 64, objective="electra", optimizer="adafactor"),
}
# ...and without these.
HELD_OUT = {
    "small, two axes": job("small", 128, 24, "b:2,m:2"),
    "base, padded heads": job("base", 128, 4, "all:5", "heads", {"num_blocks": 6}, optimizer="adafactor"),
    "electra_small, bfloat16": job(
        "electra_small", 128, 16, "all:2", "megatron", objective="electra", precision="bfloat16"
    ),
    "pre-norm, recomputed, accumulated": job(
        "small",
        384,
        16,
        "b:2,m:2",
        None,
        PRE_NORM,
        recompute=True,
        num_accumulation_steps=2,
        split_optimizer_state=True,
        optimizer="lamb",
    ),
    "experts, classification": job(
        "mini", 128, 32, "all:4", "batch:all,experts:all", EXPERTS, objective="classification"
    ),
}


def run(*arguments, metrics=None):
    """A Python process's peak resident bytes, and the processor seconds it had used at each line of `metrics`."""
    with tempfile.TemporaryFile("w+") as log:
        process, clocks = subprocess.Popen([sys.executable, *arguments], stdout=log, stderr=log), []
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            if metrics and metrics.exists() and metrics.read_text().count("\n") > len(clocks):
                ticks = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
                clocks.append(sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"))
            time.sleep(0.02)
        if ended[1]:
            log.seek(0)
            sys.exit(f"{log.read()}error: {' '.join(arguments)} failed")
    return ended[2].ru_maxrss * 1024, clocks


def write_inputs(folder):
    """Texts that fill every row, so that packing saves nothing."""
    words, draw = [f"w{number}" for number in range(1000)], random.Random(0)
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", *words]) + "\n")
    texts = [[" ".join(draw.choices(words, k=15)) + " ." for _ in range(64)] for _ in range(100)]
    (folder / "corpus.txt").write_text("\n\n".join(map("\n".join, texts)) + "\n")
    rows = (f"{' '.join(text)}\t{number % 2}\n" for number, text in enumerate(texts))
    (folder / "train.tsv").write_text("text\tlabel\n" + "".join(rows))


def train(folder, config, plan, flags):
    """Peak bytes, and the seconds of the last step."""
    with tempfile.TemporaryDirectory() as scratch:
        (config_file := Path(scratch, "config.json")).write_text(config.to_json_string())
        flags = flags | {"mesh_shape": plan.mesh_shape, "layout": plan.layout, "bert_config_file": config_file}
        flags |= {"vocab_file": folder / "vocab.txt", "output_dir": Path(scratch, "run")}
        flags |= {"num_train_steps": 3, "log_every_steps": 1}
        if flags.get("objective") == "classification":
            command, flags = "run_classifier", flags | {"train_file": folder / "train.tsv"}
            del flags["objective"]
        else:
            command, flags = "run_pretraining", flags | {"corpus": folder / "corpus.txt", "mode": "train"}
        arguments = (f"--{name}={value}" for name, value in flags.items())
        peak, clocks = run("-m", "mtf_bert.cli.main", command, *arguments, metrics=Path(scratch, "run/metrics.jsonl"))
    return peak, (clocks[2] - clocks[1]) / this_machine.cores()


def described(preset, changes, mesh, layout, flags):
    return workload_of(ALL_PLAN_SETTINGS(**flags), BertConfig.preset(preset, **changes)), make_plan(mesh, layout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fitted", action="store_true", help="run the jobs that the constants were fitted to")
    jobs = FITTED if parser.parse_args().fitted else HELD_OUT
    idle, measured = run("-c", "import mtf_bert.trainer.execution")[0], {}
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(Path(folder))
        for name, each in jobs.items():
            workload, plan = described(*each)
            measured[name] = train(Path(folder), workload.config, plan, each[-1])

    from tests.support.lowered import count_lowered  # only now: a child's peak starts at its parent's size

    print(f"Each cell is planned / found. The idle process takes {idle / 1e9:.2f} GB.\n")
    print("| Job | Parameters | Sent (MB) | Memory (GB) | Memory error | Step (s) |\n" + "| --- " * 6 + "|")
    missed = []
    for name, each in jobs.items():
        workload, plan = described(*each)
        planned, counted = estimate(workload, plan, this_cpu()), count_lowered(workload, plan)
        memory, seconds = measured[name][0] - idle, measured[name][1]
        error = planned.bytes_held / memory - 1
        print(
            f"| {name} | {planned.parameters:,} / {counted.parameters:,} "
            f"| {planned.bytes_sent / 1e6:.2f} / {counted.bytes_sent / 1e6:.2f} "
            f"| {planned.bytes_held / 1e9:.2f} / {memory / 1e9:.2f} | {error:+.0%} "
            f"| {planned.seconds:.2f} / {seconds:.2f} |",
            flush=True,
        )
        sends_alike = abs(planned.bytes_sent - counted.bytes_sent) <= BYTES_TOLERANCE * counted.bytes_sent
        if planned.parameters != counted.parameters or not sends_alike or abs(error) > MEMORY_TOLERANCE:
            missed.append(name)
    if missed:
        sys.exit(f"error: too far off for: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
