"""For each command, a check of what it printed and wrote. tests/test_docs.py applies them to the docs' commands."""

import csv
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mtf_bert
from mtf_bert.compat import tf2
from mtf_bert.data.manifest import RecordFolder
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.tokenization.vocabulary import SPECIAL_TOKENS
from tests.support.samples import CONFIG, logged

STANDARD_INPUT = "new.txt"
TEXTS = ["w7 w11", "w12"]
LAST_RESUMED_STEP = 4


@dataclass(frozen=True)
class Call:
    """A command that has run."""

    flags: dict
    words: list[str]
    """The arguments that belong to no flag."""
    printed: str

    def results(self):
        """Returns its lines of JSON, from --output or else from standard output."""
        return json_lines(Path(self.flags["output"]).read_text() if "output" in self.flags else self.printed)


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def table_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def count_inputs(path):
    if path.endswith(".csv"):
        return len(table_rows(path))
    return len(Path(path).read_text().splitlines())


def conll_words(path):
    rows = (line.split() for line in Path(path).read_text().splitlines() if line and not line.startswith("#"))
    return [row[3] for row in rows]


def check_classification(prediction):
    probabilities = prediction["probabilities"]
    assert probabilities.keys() == {"0", "1"} and sum(probabilities.values()) == pytest.approx(1, abs=1e-4)
    assert prediction["score"] == probabilities[prediction["label"]]


def check_vectors(vectors, count):
    assert vectors.shape == (count, CONFIG["hidden_size"]) and vectors.dtype == np.float32
    assert np.isfinite(vectors).all() and len(np.unique(vectors, axis=0)) == count


def check_candidates(candidates):
    """Checks the likeliest tokens for one mask."""
    scores = [each["score"] for each in candidates]
    assert len({each["token"] for each in candidates}) == 5
    assert scores == sorted(scores, reverse=True) and 0 < sum(scores) <= 1


def check_trained(folder, step):
    assert RunFolder(str(folder)).saved_step() == logged(folder, "step")[-1] == step
    assert all(loss is not None and 0 < loss < math.inf for loss in logged(folder))


def _check_run_predictions(folder, predict_file):
    if predict_file.endswith(".conll"):
        assert conll_words(folder / "predictions.conll") == conll_words(predict_file)
    elif predict_file.endswith(".json"):
        paragraphs = json.loads(Path(predict_file).read_text())["data"][0]["paragraphs"]
        passages = {question["id"]: each["context"] for each in paragraphs for question in each["qas"]}
        answers = json.loads((folder / "predictions.json").read_text())
        assert answers.keys() == passages.keys() and all(answers[key] in passages[key] for key in answers)
    else:
        predictions = json_lines((folder / "predictions.jsonl").read_text())
        assert len(predictions) == count_inputs(predict_file)
        for each in predictions:
            check_classification(each)


def _training(call):
    flags = call.flags
    folder = Path(re.search(r"^The run is in ([^\s,]*[^\s,.])", call.printed, re.M)[1])
    run = RunFolder(str(folder))
    assert folder.samefile(flags.get("output_dir", folder))
    if "num_train_steps" in flags:
        check_trained(folder, int(flags["num_train_steps"]))
    if "resume_from_step" in flags:
        check_trained(folder, LAST_RESUMED_STEP)
        assert list(folder.glob(f"set_aside/**/model.ckpt-{LAST_RESUMED_STEP}.index"))

    metrics = run.eval_results()
    assert metrics or "tasks" in flags, "only the tasks' YAML files have no data to evaluate on"
    assert all(map(math.isfinite, metrics.values())), metrics
    if "best_metric" in flags:
        assert run.best()[flags["best_metric"]] == pytest.approx(metrics[flags["best_metric"]])
    if "decision_threshold" in flags:
        assert 0 < metrics["eval_threshold"] < 1
    if "tasks" in flags:
        assert run.heads().keys() == {Path(path).stem for path in flags["tasks"]}
    if "cluster_epochs" in flags:
        assert "format_version" in json.loads((folder / "cluster_ranker.json").read_text())
    if "predict_file" in flags:
        _check_run_predictions(folder, flags["predict_file"])


def _distill(call):
    folder = Path(call.flags["output_dir"])
    check_trained(folder, int(call.flags["num_train_steps"]))
    compared = json.loads((folder / "comparison.json").read_text())
    assert all(f"{compared[who]['parameters']:,}" in call.printed for who in ("teacher", "student"))
    scores = {name: value for name, value in compared["student"].items() if name.startswith("eval_")}
    own = RunFolder(str(folder)).eval_results()
    assert bool(scores) == ("eval_file" in call.flags)
    not_compared = ("eval_loss", "global_step")
    assert scores == pytest.approx({name: x for name, x in own.items() if name not in not_compared}, abs=1e-4)


def _vocab(call):
    tokens = Path(call.flags["output"]).read_text().splitlines()
    assert set(SPECIAL_TOKENS) < set(tokens) and len(set(tokens)) == len(tokens) == int(call.flags["vocab_size"])


def _records(call):
    records = RecordFolder(call.flags["output_dir"])
    assert records.parts["train"]["examples"] > 0 and records.first_damaged() is None
    assert records.vocabulary().to_text() == Path(call.flags["vocab_file"]).read_text()


def _predict(call):
    path = call.flags.get("predict_file", STANDARD_INPUT)
    if path.endswith(".conll"):
        assert conll_words(call.flags["output"]) == conll_words(path)
        return
    predictions = call.results()
    assert len(predictions) == count_inputs(path)
    if call.words[0].startswith("coref"):
        assert all(isinstance(each["clusters"], list) for each in predictions)
        return
    if "candidate_labels" in call.flags:
        assert all([*each["probabilities"]] == call.flags["candidate_labels"][0].split(",") for each in predictions)
        return
    for each in predictions:
        check_classification(each)
        is_second = each["probabilities"]["1"] > float(call.flags.get("decision_threshold", 0.5))
        assert each["label"] == str(int(is_second))
    if "keep_columns" in call.flags:
        kept = [(each["text"], each["gold"]) for each in predictions]
        assert kept == [(row["text"], row["label"]) for row in table_rows(path)]


def _embed(call):
    check_vectors(np.load(call.flags["output"]), count_inputs(call.flags["input"]))


def _fill_mask(call):
    results = call.results()
    assert [each["text"] for each in results] == call.words[1:]
    for each in results:
        (candidates,) = each["masks"]
        check_candidates(candidates)


def _mine_negatives(call):
    mined, pairs = call.results(), table_rows(call.flags["input"])
    assert {(row["anchor"], row["positive"]) for row in mined} == {(row["anchor"], row["positive"]) for row in pairs}
    for row in mined:
        assert len(set(row["negatives"]) - {row["positive"]}) == int(call.flags["negatives"])


def _score(call):
    """The score of a run's predictions, in percent."""
    (scores,) = call.results()
    if call.words[0] == "squad":
        reported = RunFolder(str(Path(call.words[2]).parent)).eval_results()
        assert scores["f1"] == pytest.approx(100 * reported["eval_f1"], abs=0.01)
    else:
        assert 0 < scores["conll_f1"] <= 100


def _evaluate(call):
    """The table has each source's scores, as `evaluate` gives them from Python."""
    flags = {name: value for name, value in call.flags.items() if name not in ("output", "rerank_top")}
    with mtf_bert.load(call.words[0]) as model:
        expected = model.evaluate(**flags)
    assert expected.size in call.printed
    for name, value in expected.items():
        assert re.search(rf"^{name} .* {value:.4f}", call.printed, re.M), name
    assert ("difference" in call.printed) == bool(call.words[1:])
    if "output" in call.flags:
        assert json.loads(Path(call.flags["output"]).read_text())["sources"][0]["metrics"] == pytest.approx(expected)


def _embedded(source):
    with mtf_bert.load(source) as model:
        return model.embed(TEXTS)


def _same_model(call):
    source, destination = call.words
    assert_allclose(_embedded(destination), _embedded(source), atol=0.1 if "int8" in call.flags else 1e-4)


def _export(call):
    source, destination = call.words
    if call.flags.get("to") == "onnx":
        assert Path(destination, "model.onnx").exists()
        _same_model(call)
        return
    with mtf_bert.load(source) as model:
        expected = [each["probabilities"]["1"] for each in model.predict(TEXTS)]
    predict = tf2.saved_model.load(destination).signatures["serving_default"]
    found = predict(**mtf_bert.Pretrained(source).tokenizer.batch(TEXTS))
    assert_allclose(found["probabilities"][:, 1], expected, atol=1e-4)


def _convert(call):
    config = {"huggingface": "config.json", "google": "bert_config.json", "peft": "adapter_config.json"}
    assert Path(call.words[1], config[call.flags["to"]]).exists()
    _same_model(call)


def _plan(call):
    for line in (r"Parameters +[1-9]", r"Plan .*--mesh_shape \S+ --layout", r"Step time +about \d"):
        assert re.search(f"^{line}", call.printed, re.M), line
    if "compile" in call.flags:
        assert re.search(r"^By the compiler.*\nMemory +[1-9]", call.printed, re.M)


EFFECT_CHECKS = {
    "run_pretraining": _training,
    "run_classifier": _training,
    "run_squad": _training,
    "finetune": _training,
    "distill": _distill,
    "vocab": _vocab,
    "build_pretraining_dataset": _records,
    "predict": _predict,
    "embed": _embed,
    "fill-mask": _fill_mask,
    "mine-negatives": _mine_negatives,
    "evaluate": _evaluate,
    "score": _score,
    "export": _export,
    "convert": _convert,
    "plan": _plan,
}
