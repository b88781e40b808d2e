"""The README.md that `convert` and `export` write."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from markdown_it import MarkdownIt

from mtf_bert import finetune
from mtf_bert.commands.shipping import convert, export
from mtf_bert.config.embedder import Embedder
from mtf_bert.config.heads import Head
from mtf_bert.export.model_card import write_model_card
from mtf_bert.weights.hugging_face.write_model import write_hugging_face
from tests.support.finetuning import from_nothing, write_table
from tests.support.models import change_json, random_source, write_model

COMMIT = "0123456789abcdef0123456789abcdef01234567"
HEADS = {
    "classifier": Head("classification", ("a", "b")),
    "reranker": Head("reranking", ("score",), is_pair=True),
    "tagger": Head("tagging", ("O", "B-x")),
    "reader": Head("squad", ("start", "end")),
}


def card(folder):
    _, metadata, text = Path(folder, "README.md").read_text().split("---\n", 2)
    return yaml.safe_load(metadata), text


def run_examples(folder, monkeypatch):
    programs = re.findall(r"```python\n(.*?)```", card(folder)[1], re.S)
    assert programs
    monkeypatch.chdir(folder)
    for program in programs:
        exec(program, {})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    data = {"train_file": write_table(folder / "train.jsonl", 64), "eval_file": write_table(folder / "dev.jsonl", 16)}
    steps = {"num_train_steps": 4, "save_checkpoints_steps": 2, "warmup_proportion": 0.25}
    finetune(**from_nothing(folder), **data, **steps, output_dir=folder / "run")
    change_json(folder / "run/run.json", source={"name": "google-bert/bert-base-uncased", "commit": COMMIT})
    return folder / "run"


def test_a_runs_card_has_its_base_model_settings_and_scores_but_no_path(run):
    convert(str(run), "out", to="huggingface")
    metadata, text = card("out")
    assert metadata["base_model"] == "google-bert/bert-base-uncased" and metadata["base_model_relation"] == "finetune"
    assert (metadata["library_name"], metadata["pipeline_tag"]) == ("transformers", "text-classification")
    assert COMMIT in text and "`learning_rate`: `0.01`" in text and "`warmup_proportion`: `0.25`" in text
    results = dict(line.split(" = ") for line in (run / "eval_results.txt").read_text().splitlines())
    del results["global_step"]
    assert results and all(f"`{name}`: {float(value):.4f}" in text for name, value in results.items())
    assert not re.search("private|jsonl|vocab.txt", Path("out/README.md").read_text())


def test_scores_are_those_of_the_step_that_is_shipped(run):
    shutil.copytree(run, "run")
    Path("run/best.json").unlink(missing_ok=True)
    Path("run/evaluations.jsonl").write_text('{"step": 2, "accuracy": 0.125}\n{"step": 4, "accuracy": 0.875}\n')
    convert("run/model.ckpt-2", "early", to="google")
    assert "`accuracy`: 0.1250" in card("early")[1] and "step 2 " in card("early")[1]
    Path("run/evaluations.jsonl").unlink()
    convert("run/model.ckpt-2", "unscored", to="google")
    assert "## Scores" not in card("unscored")[1]


def test_a_local_model_is_not_named_nor_taken_for_the_run_around_it(run):
    shutil.copytree(run, "run")
    convert(write_model("run/secret"), "out", to="huggingface")
    metadata, text = card("out")
    assert "base_model" not in metadata and "secret" not in text and "## Training" not in text


def test_a_hub_model_is_its_own_base():
    write_model_card(replace(random_source(), name="org/model@main"), ".", "onnx", True)
    assert (card(".")[0]["base_model"], card(".")[0]["base_model_relation"]) == ("org/model", "quantized")


def test_users_text_stays_text():
    labels = ("<img src=x>", "[a](http://b)", "`` `x", "`", "a\n\n# Title\n---\n```python", "*b* | c", "", "\udc80")
    source = random_source({"<b>": Head("classification", labels), "other": HEADS["tagger"]})
    write_model_card(replace(source, embedder=Embedder(prompts={"<i>": "`<script>"})), ".", "onnx", False)
    blocks = MarkdownIt().parse(card(".")[1])
    spans = [span for block in blocks for span in block.children or ()]
    assert {span.type for span in spans} == {"text", "softbreak", "code_inline"}
    assert {*labels[:4], labels[5], "<b>", "`<script>"} <= {x.content for x in spans if x.type == "code_inline"}
    assert [block.tag for block in blocks if block.type in ("heading_open", "fence")].count("h1") == 1


@pytest.mark.parametrize("to", ["google", "saved_model", "onnx"])
def test_the_example_runs(to, run, monkeypatch):
    if to == "onnx":  # a model of no family has only our own example, which needs no other library
        pytest.importorskip("onnxruntime")
        from mtf_bert.export.onnx_model import write_onnx

        source = random_source(HEADS, block_layers="feedforward,attention")
        Path("out").mkdir()
        write_onnx(source, "out", False)
        write_model_card(source, "out", to, False)
    else:
        (convert if to == "google" else export)(str(run), "out", to=to)
    run_examples("out", monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*HEADS, "embedder", "encoder"])
def test_the_examples_of_a_converted_model_run(kind, monkeypatch):
    pytest.importorskip("sentence_transformers")
    source = random_source({kind: HEADS[kind]} if kind in HEADS else {})
    Path("model").mkdir()
    write_hugging_face(replace(source, embedder=Embedder() if kind == "embedder" else None), "model")
    convert("model", "out", to="huggingface")
    run_examples("out", monkeypatch)
