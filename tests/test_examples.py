import itertools
import json
import re
import runpy
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import mtf_bert
from mtf_bert.tokenization.vocabulary import SPECIAL_TOKENS, Vocabulary
from tests.support.distillation import write_lines
from tests.support.finetuning import from_nothing, sentences, write_table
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_classification(source, capsys):
    found = example("classification.py")(write_reviews("train.csv", 4000), write_reviews("dev.csv", 12), source)
    assert "Accuracy: 1.000" in capsys.readouterr().out
    assert found["label"] == "good" and found["score"] == found["probabilities"]["good"] > 0.6


def test_squad(source, capsys):
    found = example("squad.py")(write_novels("train.json", 2000), write_novels("dev.json", 12), source)
    assert "Exact match: 1.000" in capsys.readouterr().out
    assert (found["answer"], found["start"], found["end"]) == ("Bram Stoker", 22, 33)


def test_own_task_learns_predicts_and_exports(one_device, capsys):
    run = example("own_task.py")(one_device.output_dir)
    assert run.metrics["eval_error"] < 0.5 and run.predictions[0]["estimate"] == pytest.approx(3, abs=0.7)
    assert float(re.search(r"'estimate': ([\d.]+)", capsys.readouterr().out)[1]) == pytest.approx(5, abs=1)
    assert Path("counting_export/saved_model.pb").exists()


@pytest.mark.slow
def test_small_and_fast(capsys):
    pytest.importorskip("onnxruntime")
    recipe = from_nothing(".") | {
        "bert_config_file": write_config("deep.json", num_hidden_layers=2, initializer_range=0.05)
    }
    mtf_bert.finetune(train_file=write_table("train.jsonl", 400), output_dir="large", **recipe)
    texts, dev = write_lines("texts.txt", map(" ".join, sentences(400, 2))), write_table("dev.jsonl", 40, seed=1)
    scores = example("small_and_fast.py")("large", texts, dev, "small", learning_rate=0.003)
    assert [each["eval_accuracy"] for each in scores.values()] == [1, 1, 1]
    sizes = [sum(file.stat().st_size for file in Path("small", name).glob("model.onnx*")) for name in scores]
    assert sizes[0] > sizes[1] > sizes[2]
    assert "eval_accuracy 1.0000 (+0.0000, within noise)" in capsys.readouterr().out


def test_own_graph_learns(source):
    _, losses = example("own_graph.py")(source)
    assert losses[0] > 0.6 and losses[-1] < losses[0] / 2
    assert len((ROOT / "examples" / "own_graph.py").read_text().splitlines()) < 50


@pytest.mark.slow
def test_own_graph_starts_from_the_hidden_states_of_transformers():
    peer, name = pytest.importorskip("transformers"), "google/bert_uncased_L-2_H-128_A-2"
    program = runpy.run_path(str(ROOT / "examples" / "own_graph.py"))
    states, losses = program["main"](name)
    inputs = peer.AutoTokenizer.from_pretrained(name)(program["TEXTS"], padding=True, return_tensors="pt")
    expected = peer.AutoModel.from_pretrained(name).eval()(**inputs).last_hidden_state.detach().numpy()
    is_token = inputs["attention_mask"].numpy() > 0
    assert_allclose(states[:, : is_token.shape[1]][is_token], expected[is_token], atol=1e-4, rtol=0)
    assert losses[-1] < 0.1
