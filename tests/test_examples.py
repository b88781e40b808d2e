import itertools
import json
import runpy
from pathlib import Path

import pytest

import mtf_bert
from mtf_bert.tokenization.vocabulary import SPECIAL_TOKENS, Vocabulary
from tests.support.samples import ROOT, write_config

KNOWN = "a quietly very moving dull film . who wrote it ? dracula emma is novel by bram stoker jane austen"


def write_reviews(path, count):
    reviews = itertools.cycle(itertools.product(["quietly", "very"], [("moving", "good"), ("dull", "bad")]))
    rows = [f"A {adverb} {word} film.,{label}\n" for adverb, (word, label) in itertools.islice(reviews, count)]
    Path(path).write_text("text,label\n" + "".join(rows))
    return str(path)


def write_novels(path, count):
    """The example's own sentence is not among them."""
    novels = [("Emma is a novel by", "Jane Austen"), ("It is by", "Bram Stoker"), ("A dull novel by", "Bram Stoker")]
    paragraphs = []
    for number, (start, author) in enumerate(itertools.islice(itertools.cycle(novels), count)):
        answers = [{"text": author, "answer_start": len(start) + 1}]
        question = {"id": str(number), "question": "Who wrote it?", "answers": answers}
        paragraphs.append({"context": f"{start} {author}.", "qas": [question]})
    Path(path).write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    return str(path)


def example(name):
    return runpy.run_path(str(ROOT / "examples" / name))["main"]


def test_custom_head_learns():
    losses = example("custom_head.py")()
    assert losses[0] > 0.6 and losses[-1] < 0.1


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A barely trained model that knows the words of the examples' own texts."""
    folder = tmp_path_factory.mktemp("source")
    vocabulary = Vocabulary.of([*SPECIAL_TOKENS, *KNOWN.split()])
    (folder / "vocab.txt").write_text(vocabulary.to_text())
    return mtf_bert.finetune(
        train_file=write_reviews(folder / "train.csv", 32),
        vocab_file=folder / "vocab.txt",
        bert_config_file=write_config(folder / "config.json", vocab_size=len(vocabulary), initializer_range=0.05),
        output_dir=folder / "run",
        num_train_steps=1,
    ).output_dir


def test_classification(source, capsys):
    found = example("classification.py")(write_reviews("train.csv", 4000), write_reviews("dev.csv", 12), source)
    assert "Accuracy: 1.000" in capsys.readouterr().out
    assert found["label"] == "good" and found["score"] == found["probabilities"]["good"] > 0.6


def test_squad(source, capsys):
    found = example("squad.py")(write_novels("train.json", 2000), write_novels("dev.json", 12), source)
    assert "Exact match: 1.000" in capsys.readouterr().out
    assert (found["answer"], found["start"], found["end"]) == ("Bram Stoker", 22, 33)


def test_own_task_learns(one_device):
    run = example("own_task.py")(one_device.output_dir)
    assert run.metrics["eval_error"] < 0.5 and run.predictions[0]["estimate"] == pytest.approx(3, abs=0.7)
