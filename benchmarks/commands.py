"""Times whole commands: how soon they answer a mistake, and how their time grows with ten times the input.

DATA holds glue/SST-2 and wnut17.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

MODEL = "google/bert_uncased_L-2_H-128_A-2"
ANSWERS = {
    "`--help`": [
        f"{name} --help"
        for name in ("mtf-bert", "run_pretraining", "run_classifier", "run_squad", "build_pretraining_dataset")
    ],
    "A wrong flag": ["run_pretraining --learning_rat 1", "run_squad --seed x", "mtf-bert predict model --top 3"],
    "A wrong path": [
        "run_pretraining --corpus nothing/",
        "run_classifier --train_file nothing.csv",
        "run_squad --train_file nothing.json",
        "run_classifier --train_file table.csv --init_checkpoint ./no/model",
        "build_pretraining_dataset --corpus table.csv --vocab_file nothing.txt --output_dir records",
        "mtf-bert predict ./no/model",
        "mtf-bert export ./no/model saved",
    ],
    "A wrong config": [
        "run_pretraining --bert_config_file wrong.json",
        "run_classifier --train_file table.csv --bert_config_file wrong.json",
        "mtf-bert plan --model wrong.json",
    ],
    "A wrong layout": [
        "run_pretraining --mesh_shape all:8 --layout num_head:all",
        "run_pretraining --mesh_shape all:3",
        "run_classifier --train_file table.csv --mesh_shape all:2 --layout batch:all,num_heads:all",
    ],
    "`mtf-bert plan`": ["mtf-bert plan", "mtf-bert plan --model 5b --accelerator v3-512 --train_batch_size 2048"],
}


def seconds(command, fails=False):
    name, *arguments = command.split()
    started = time.perf_counter()
    done = subprocess.run([Path(sys.executable).with_name(name), *arguments], capture_output=True, text=True)
    if done.returncode != fails or "Traceback" in done.stderr:
        sys.exit(f"{done.stderr}error: `{command}` ended with {done.returncode}")
    return time.perf_counter() - started


def answers():
    Path("table.csv").write_text("text,label\ngood,1\nbad,0\n")
    Path("wrong.json").write_text(json.dumps({"hiden_size": 64}))
    print("| Asked | Commands | The slowest, as a median of three (s) |\n| --- | --- | --- |")
    for kind, commands in ANSWERS.items():
        medians = [statistics.median(seconds(each, "wrong" in kind) for _ in range(3)) for each in commands]
        print(f"| {kind} | {len(commands)} | {max(medians):.2f} |", flush=True)


def seconds_of_steps(folder):
    first, *_, last = Path(folder, "metrics.jsonl").read_text().splitlines()
    return json.loads(last)["elapsed_seconds"] - json.loads(first)["elapsed_seconds"]


def growth(data):
    """The larger input is ten copies of the usual one. The smallest shows what a command costs whatever its input."""
    rows = (data / "glue/SST-2/train.tsv").read_text().splitlines()[1:6701]
    sentences = re.split(r"\n\s*\n", (data / "wnut17/wnut17train.conll").read_text().strip())
    print("\n| Command | Usual input | 32 examples (s) | Usual (s) | Ten times (s) |")
    print("| --- " * 5 + "|")
    for kind, suffix, header, between, examples in (
        ("classification", "tsv", "text\tlabel\n", "\n", rows),
        ("tagging", "conll", "", "\n\n", sentences),
    ):
        inputs = [f"{size}.{suffix}" for size in ("few", "usual", "tenfold")]
        for name, own in zip(inputs, (examples[:32], examples, examples * 10), strict=True):
            Path(name).write_text(header + between.join(own) + "\n")
        for job, command in (
            ("finetune", f"--init_checkpoint {MODEL} --num_train_epochs 1 --train_file {{0}} --output_dir {{0}}.run"),
            ("predict", f"{inputs[1]}.run --predict_file {{0}}"),
        ):
            times = " | ".join(f"{seconds(f'mtf-bert {job} {command.format(name)}'):.1f}" for name in inputs)
            print(f"| `{job}`, {kind} | {len(examples):,} | {times} |", flush=True)
            if job == "finetune":
                times = " | ".join(f"{seconds_of_steps(f'{name}.run'):.1f}" for name in inputs[1:])
                print(f"| Its steps alone | | | {times} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", metavar="DATA", help="without it, only answers are timed")
    data = parser.parse_args().data
    data = data and data.resolve()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        answers()
        if data:
            growth(data)


if __name__ == "__main__":
    main()
