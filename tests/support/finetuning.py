"""Small fine-tuning data that a tiny model learns in a few dozen steps. The word w7 is what matters."""

import json
import random
from pathlib import Path

from tests.support.samples import make_vocabulary, write_config


def sentences(count, seed):
    draw = random.Random(seed)
    for _ in range(count):
        words = [f"w{draw.randrange(10, 20)}{draw.choice(['', '', 'x'])}" for _ in range(draw.randint(2, 6))]
        if draw.random() < 0.5:
            words[draw.randrange(len(words))] = "w7"
        yield words


def write_table(path, count, label=lambda words: "yes" if "w7" in words else "no", seed=0):
    Path(path).write_text(
        "".join(json.dumps({"text": " ".join(w), "label": label(w)}) + "\n" for w in sentences(count, seed))
    )
    return str(path)


def write_conll(path, count, seed=0):
    tagged = ("".join(f"{w}\t{'B-seven' if w == 'w7' else 'O'}\n" for w in words) for words in sentences(count, seed))
    Path(path).write_text("\n".join(tagged))
    return str(path)


def write_squad(path, count, seed=0):
    paragraphs = []
    for number, words in enumerate(sentences(count, seed)):
        context = " ".join(words)
        answers = [{"text": "w7", "answer_start": context.index("w7")}] if "w7" in words else []
        question = {"id": f"q{number}", "question": "w1 !", "answers": answers, "is_impossible": not answers}
        paragraphs.append({"context": context, "qas": [question]})
    Path(path).write_text(json.dumps({"version": "v2.0", "data": [{"paragraphs": paragraphs}]}))
    return str(path)


def from_nothing(folder):
    Path(folder, "vocab.txt").write_text(make_vocabulary().to_text())
    return {
        "vocab_file": str(Path(folder, "vocab.txt")),
        "bert_config_file": write_config(Path(folder, "config.json"), initializer_range=0.05),
        "train_batch_size": 16,
        "eval_batch_size": 8,
        "learning_rate": 0.01,
        "log_every_steps": 1,
    }


def write_all_tasks(folder):
    """One YAML file for each kind of head."""
    kinds = {
        "topic": ("jsonl", write_table),
        "amount": ("jsonl", lambda path, count, seed: write_table(path, count, lambda w: 0.5 + ("w7" in w), seed)),
        "words": (
            "jsonl",
            lambda path, count, seed: write_table(
                path, count, lambda w: ["has", "w7"] if "w7" in w else ["lacks"], seed
            ),
        ),
        "entities": ("conll", write_conll),
        "answers": ("json", write_squad),
    }
    for name, (ending, write) in kinds.items():
        write(Path(folder, f"{name}-train.{ending}"), 300, seed=0)
        write(Path(folder, f"{name}-dev.{ending}"), 37, seed=1)
        Path(folder, f"{name}.yaml").write_text(
            f"train_file: {name}-train.{ending}\neval_file: {name}-dev.{ending}\npredict_file: {name}-dev.{ending}\n"
        )
    return [str(Path(folder, f"{name}.yaml")) for name in kinds]
