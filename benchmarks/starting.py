"""Times whole commands in turns with PyTorch: one step of BERT-base with a save, and a model's first vector."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

ENCODER, EMBEDDER = "google-bert/bert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [f"The {kind} film was {word}." for kind in ("new", "old", "long", "last") for word in ("bad", "good")]

PYTORCH_STEP = f"""
import torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained({ENCODER!r})
model = transformers.AutoModelForSequenceClassification.from_pretrained({ENCODER!r}).train()
optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=True)
model(**tokenizer({SENTENCES!r}, padding=True, return_tensors="pt"), labels=torch.arange(8) % 2).loss.backward()
torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
optimizer.step()
model.save_pretrained("run")
torch.save(optimizer.state_dict(), "run/optimizer.pt")
"""
OUR_STEP = [
    *(sys.executable, "-c", "import sys, mtf_bert.cli.main as main; sys.exit(main.run_classifier())"),
    *f"--init_checkpoint {ENCODER} --train_file train.tsv --output_dir run".split(),
    *["--train_batch_size", "8", "--num_train_steps", "1"],
]
BACKENDS = {
    "One device": [],
    "`all:8`, with the heads split": ["--mesh_shape", "all:8", "--layout", "num_heads:all"],
    "`--platform cpu`": ["--platform", "cpu"],
}
JOBS = {
    "step": {
        "`transformers`": [sys.executable, "-c", PYTORCH_STEP],
        **{name: [*OUR_STEP, *flags] for name, flags in BACKENDS.items()},
        **{f"{name}, first launch": ["env", "MTF_BERT_CACHE=", *OUR_STEP, *flags] for name, flags in BACKENDS.items()},
    },
    "vector": {
        "sentence-transformers": [
            *(sys.executable, "-c"),
            f"import sentence_transformers as s; s.SentenceTransformer({EMBEDDER!r}).encode({SENTENCES[:1]!r})",
        ],
        "`load`": [sys.executable, "-c", f"import mtf_bert; mtf_bert.load({EMBEDDER!r}).embed({SENTENCES[:1]!r})"],
    },
}


def seconds(command):
    shutil.rmtree("run", ignore_errors=True)
    os.sync()  # or the last command's files would still be on their way to the disk
    started = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - started


def compare(commands, turns):
    """The first turn fills the caches, and is not counted."""
    times = {name: [] for name in commands}
    for turn in range(turns + 1):
        for name, command in commands.items():
            times[name].append(seconds(command) if turn or "first launch" not in name else None)
    peer = next(iter(times.values()))[1:]
    print("| Code | Seconds | Times the peer's |\n| --- | --- | --- |")
    for name, (_, *own) in times.items():
        ratio = statistics.median(ours / theirs for ours, theirs in zip(own, peer, strict=True))
        print(f"| {name} | {statistics.median(own):.1f} | {ratio:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--turns", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        os.environ["MTF_BERT_CACHE"] = os.path.abspath("cache")
        rows = (f"{text}\t{number % 2}\n" for number, text in enumerate(SENTENCES))
        Path("train.tsv").write_text("text\tlabel\n" + "".join(rows))
        for job in given.jobs:
            compare(JOBS[job], given.turns)


if __name__ == "__main__":
    main()
