"""Random teachers and students, and a small run for each kind of lesson."""

from pathlib import Path

from mtf_bert.config.heads import Head
from mtf_bert.tokenization.vocabulary import SPECIAL_TOKENS, Vocabulary
from tests.support.finetuning import sentences, write_conll, write_squad, write_table
from tests.support.models import add_modules, write_model
from tests.support.retrieval import triplets, write_rows
from tests.support.samples import make_vocabulary

HEADS = {
    "classifier": Head("classification", ("no", "yes", "maybe")),
    "multilabel": Head("multilabel", ("has", "lacks", "w7")),
    "regression": Head("regression", ("score",)),
    "tagger": Head("tagging", ("O", "B-seven", "I-seven")),
    "reader": Head("squad", ("start", "end")),
    "reranker": Head("regression", ("score",)),
    "embedder": None,
}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
TEXTS = [" ".join(words) for words in sentences(8, 0)]


def by_characters():
    """Another tokenizer for the same texts."""
    return Vocabulary.of([*SPECIAL_TOKENS, "w", "!", *(f"##{each}" for each in "0123456789x")])


def write_source(folder, kind, seed=0, vocabulary=None, **changes):
    heads = {"own": HEADS[kind]} if HEADS[kind] else {}
    write_model(folder, heads, seed, vocabulary or make_vocabulary(), **changes)
    return add_modules(folder, "Pooling", "Normalize") if kind == "embedder" else folder


def write_teacher(kind, folder="teacher", **changes):
    """It has dropout, which must stay off."""
    return write_source(folder, kind, **{"num_blocks": 2} | changes)


def write_student(kind, **changes):
    return write_source("student", kind, seed=1, **NO_DROPOUT | changes)


def write_lines(path, texts):
    Path(path).write_text("".join(f"{text}\n" for text in texts))
    return path


def partly_labelled(path, count):
    rows = [{"text": " ".join(w), "label": "yes" if "w7" in w else "no"} for w in sentences(count, 0)]
    return write_rows(path, [row | {"label": None} if n % 3 else row for n, row in enumerate(rows)])


def lesson_settings(name):
    """Writes a teacher and its data, and returns the settings of six steps with dropout."""
    kind = {"projection": "embedder", "reranker_to_embedder": "reranker"}.get(name, name)
    settings = {"teacher": write_teacher(kind), "num_train_steps": 6, "save_checkpoints_steps": 3}
    settings |= {"train_batch_size": 8, "learning_rate": 0.01, "log_every_steps": 1}
    if name == "classifier":
        return settings | {"train_file": partly_labelled("a.jsonl", 30), "eval_file": write_table("b.jsonl", 9, seed=1)}
    if name == "tagger":
        return settings | {"train_file": write_conll("a.conll", 30), "eval_file": write_conll("b.conll", 9, 1)}
    if name == "reader":
        settings |= {"max_seq_length": 16}
        return settings | {"train_file": write_squad("a.json", 30), "eval_file": write_squad("b.json", 9, 1)}
    settings |= {"train_file": write_rows("a.jsonl", triplets(30)), "eval_file": write_rows("b.jsonl", triplets(9, 1))}
    if name == "projection":
        student = write_model("student", seed=1, vocabulary=make_vocabulary(), d_model=4)
        return settings | {
            "init_checkpoint": student,
            "train_file": write_lines("a.txt", map(" ".join, sentences(30, 0))),
        }
    return settings | ({"task_name": "embedding"} if name == "reranker_to_embedder" else {})
