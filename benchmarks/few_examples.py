"""MiniLM with no flags and 16 examples a class, beside logistic regression on its vectors.

sentiment  SST-2, scored on its dev set.
topics     Which of 8 SQuAD articles a question is about, scored on the questions of other paragraphs.
authors    Which of 5 novels a sentence is from, scored on their second halves.
"""

import argparse
import csv
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

import mtf_bert
from mtf_bert.storage.run_folder import RunFolder

MODEL, EXAMPLES = "sentence-transformers/all-MiniLM-L6-v2", 16


def sentiment(data):
    def rows(name):
        with (data / f"glue/SST-2/{name}.tsv").open(encoding="utf-8") as file:
            return [(x["sentence"], x["label"]) for x in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)]

    return rows("train"), rows("dev")


def topics(data):
    halves = [], []
    for article in random.Random(1).sample(json.loads((data / "squad/dev-v1.1.json").read_text("utf-8"))["data"], 8):
        for number, paragraph in enumerate(article["paragraphs"]):
            halves[number % 2].extend((each["question"], article["title"]) for each in paragraph["qas"])
    return halves[1], halves[0]


def authors(data):
    train, test = [], []
    for path in sorted((data / "novels").iterdir())[:5]:
        text = " ".join(path.read_text("utf-8-sig").split())[5000:-25000]
        rows = [(each, path.stem) for each in re.split(r"(?<=[.!?]) ", text) if 60 < len(each) < 140]
        train += rows[: len(rows) // 2]
        test += random.Random(0).sample(rows[len(rows) // 2 :], 100)
    return train, test


def finetuned(train, test, flags):
    """Returns the accuracy, and the seconds of the whole command."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "mtf_bert.cli.main", "finetune", f"--init_checkpoint={MODEL}", *flags]
        for name, rows in (("train_file", train), ("eval_file", test)):
            path = Path(folder, f"{name}.jsonl")
            path.write_text("".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in rows))
            command.append(f"--{name}={path}")
        started = time.perf_counter()
        subprocess.run([*command, f"--output_dir={folder}/run"], check=True, stdout=sys.stderr)
        return RunFolder(f"{folder}/run").eval_results()["eval_accuracy"], time.perf_counter() - started


def main():
    sets = {each.__name__: each for each in (sentiment, topics, authors)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--sets", nargs="+", choices=sets, default=[*sets])
    parser.add_argument("--seeds", type=int, default=3)
    given, flags = parser.parse_known_args()
    print("| Data | Seed | Logistic regression | mtf-bert | Seconds |", "| --- " * 5 + "|", sep="\n")
    with mtf_bert.load(MODEL) as model:
        for name in given.sets:
            pool, test = sets[name](given.data)
            vectors, rows = model.embed([text for text, _ in test]), []
            for seed in range(given.seeds):
                draw, labels = random.Random(seed), sorted({label for _, label in pool})
                train = [row for x in labels for row in draw.sample([row for row in pool if row[1] == x], EXAMPLES)]
                texts, truth = zip(*train, strict=True)
                regression = LogisticRegression().fit(model.embed(list(texts)), truth)
                accuracy, seconds = finetuned(train, test, [f"--seed={seed}", *flags])
                rows.append((100 * regression.score(vectors, [label for _, label in test]), 100 * accuracy, seconds))
                print(f"| {name} | {seed} |", " | ".join(f"{x:.1f}" for x in rows[-1]), "|", flush=True)
            print(f"| {name} | mean |", " | ".join(f"{x:.1f}" for x in np.mean(rows, 0)), "|", flush=True)


if __name__ == "__main__":
    main()
