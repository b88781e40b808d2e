"""`evaluate` against scikit-learn, pytrec_eval, SciPy's bootstrap and runs' own results."""

import json
import random
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import pytrec_eval
from scipy import stats
from sklearn import metrics

import mtf_bert
from mtf_bert import UserError, load
from mtf_bert.cli.main import mtf_bert as command
from mtf_bert.config.heads import Head
from mtf_bert.serving import evaluating
from mtf_bert.serving.bootstrap import Evaluation, Scored
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.tasks.unit_scores import UnitScores
from mtf_bert.tokenization.vocabulary import SPECIAL_TOKENS
from tests.support.coreference import write_documents
from tests.support.finetuning import from_nothing, write_conll, write_squad
from tests.support.models import exported_model, random_source
from tests.support.retrieval import triplets, write_collection, write_rows
from tests.support.samples import ROOT, make_vocabulary

pytest.importorskip("onnxruntime")
TEXTS = [" ".join(f"w{n}" for n in random.Random(seed).sample(range(10, 500), 3)) for seed in range(120)]
NAMES, TAGS = ("bad", "good", "ugly"), ("O", "B-a", "B-b")


def classifier(folder, labels, order=None, kind="classification"):
    """Exports one model, with its outputs under these names, and in this order."""
    source = random_source({"own": Head(kind, labels)}, vocabulary=make_vocabulary(), d_model=16)
    tensors = dict(source.tensors())
    for name, stored in tensors.items():
        if name.endswith("bias") or "position" in name or "type" in name:  # or one class would always win
            tensors[name] = stored.changed(stored.shape, np.zeros_like)
        elif "word" in name:
            tensors[name] = stored.changed(
                stored.shape, lambda x: x * (np.arange(len(x)) >= len(SPECIAL_TOKENS))[:, None]
            )
        elif order and "own" in name:
            tensors[name] = stored.changed(stored.shape, lambda x: x[..., order])
    return exported_model(folder, replace(source, tensors=lambda: tensors))


def labelled(folder):
    """Returns rows whose labels mostly agree with a model, and its predictions."""
    predictions, draw = load(folder).predict(TEXTS), random.Random(0)
    names = list(predictions[0]["probabilities"])
    truth = [each["label"] if draw.random() < 0.7 else draw.choice(names) for each in predictions]
    assert len({each["label"] for each in predictions}) == len(names)
    return [{"text": text, "label": label} for text, label in zip(TEXTS, truth, strict=True)], predictions


def compared(*arguments):
    Path("scores.json").unlink(missing_ok=True)
    assert command(["evaluate", *arguments, "--output", "scores.json"]) == 0
    return json.loads(Path("scores.json").read_text())


@pytest.mark.parametrize("names", [NAMES[:2], NAMES])
def test_classes_are_scored_as_by_scikit_learn(names, monkeypatch):
    monkeypatch.setattr(evaluating, "_MOST_AT_ONCE", 50)
    rows, predictions = labelled(classifier("model", names))
    scores = load("model").evaluate(rows)
    drawn = np.random.default_rng(0).integers(len(rows), size=len(rows))
    for taken, found in ((range(len(rows)), scores), (drawn, scores.sets[""].of(drawn))):
        truth, guesses = [rows[n]["label"] for n in taken], [predictions[n]["label"] for n in taken]
        chances = {name: [predictions[n]["probabilities"][name] for n in taken] for name in names}
        macro = metrics.f1_score(truth, guesses, average="macro")
        assert found == pytest.approx(
            {
                "eval_accuracy": metrics.accuracy_score(truth, guesses),
                "eval_f1": macro if names[2:] else metrics.f1_score(truth, guesses, pos_label="good"),
                "eval_macro_f1": macro,
                "eval_mcc": metrics.matthews_corrcoef(truth, guesses),
                "eval_auc": np.mean([metrics.roc_auc_score(np.array(truth) == x, chances[x]) for x in names]),
            }
        )
    assert (scores.size, scores.count) == ("120 examples", 120)


def test_a_search_and_its_reranking_are_scored_as_by_trec_eval(capsys):
    queries, documents, judged = write_collection("beir")
    embedder = load(exported_model("embedder", random_source(vocabulary=make_vocabulary())))
    reranker = load(classifier("reranker", ("score",), kind="regression"))
    ids, texts = list(documents), list(documents.values())
    cosines = embedder.embed([*queries.values()], normalize=True) @ embedder.embed(texts, normalize=True).T
    searched = {query: dict(zip(ids, row.tolist(), strict=True)) for query, row in zip(queries, cosines, strict=True)}
    reranked = {}
    for query, scores in searched.items():
        top = sorted(scores, key=scores.get, reverse=True)[:15]
        order = reranker.rerank(queries[query], [documents[name] for name in top])
        reranked[query] = scores | {top[each["index"]]: 1000 + each["score"] for each in order}

    found = compared("embedder", "reranker", "--eval_file", "beir", "--rerank_top", "15")
    assert (found["size"], found["count"], found["unit"]) == ("14 queries over 130 passages", 14, "queries")
    assert "embedder + reranker on its top 15" in capsys.readouterr().out
    for run, ours in zip((searched, reranked), found["sources"], strict=True):
        theirs = pytrec_eval.RelevanceEvaluator(judged, {"ndcg_cut.10", "recall.1,10,100", "recip_rank"}).evaluate(run)
        for each in theirs.values():
            each |= {"ndcg_10": each["ndcg_cut_10"], "mrr_10": each["recip_rank"] * (each["recip_rank"] >= 0.1)}
        for name in ("ndcg_10", "mrr_10", "recall_1", "recall_10", "recall_100"):
            expected = np.mean([each[name] for each in theirs.values()])
            assert ours["metrics"][f"eval_{name.replace('_', '_at_')}"] == pytest.approx(expected)
    assert found["sources"][1]["differences"]["eval_ndcg_at_10"]["value"] != 0
    assert embedder.evaluate("beir", reranker=reranker, rerank_top=15) == found["sources"][1]["metrics"]


def test_every_head_scores_as_in_its_run(finetuned, all_tasks):
    results = RunFolder(finetuned.output_dir).eval_results()
    with load(finetuned.output_dir) as model:
        for task in map(Path, all_tasks["tasks"]):
            (path,) = task.parent.glob(f"{task.stem}-dev.*")
            scores = model.evaluate(path, head=task.stem)
            own = {x.removeprefix(f"{task.stem}_"): y for x, y in results.items() if x.startswith(f"{task.stem}_")}
            assert scores == pytest.approx(own, abs=1e-4) and scores.count == 37
            assert scores.intervals().keys() == {name for name in scores if "best" not in name}
        assert "eval_precision" in model.evaluate(task.parent / "entities-dev.conll")  # only one head suits it
        with pytest.raises(UserError, match="--head: topic, amount, words"):
            model.evaluate(task.parent / "topic-dev.jsonl")


@pytest.mark.slow
@pytest.mark.parametrize("task", ["embedding", "scored", "beir", "reranking", "coreference"])
def test_other_tasks_score_as_in_their_runs(task, tmp_path):
    train, dev = write_rows("train.jsonl", triplets(32)), write_rows("dev.jsonl", triplets(20, 1))
    flags, kind = {}, "embedding" if task in ("scored", "beir") else task
    if task == "embedding":
        flags = {"matryoshka_dimensions": "4", "query_prompt": "w3 "}
    elif task == "scored":
        rows = [
            {"sentence1": x["anchor"], "sentence2": x["positive"], "score": n % 5} for n, x in enumerate(triplets(40))
        ]
        train = dev = write_rows("scored.jsonl", rows)
    elif task == "beir":
        write_collection(dev := "beir")
    elif task == "coreference":
        write_documents(train := "train.conll", 4)
        write_documents(dev := "dev.conll", 12)
    settings = from_nothing(tmp_path) | {"num_train_steps": 2, "train_batch_size": 4, "output_dir": "run"}
    mtf_bert.finetune(**settings, **flags, task_name=kind, train_file=train, eval_file=dev)
    results = RunFolder("run").eval_results()
    results.pop("global_step", None)
    with load("run") as model:
        scores = model.evaluate(dev, matryoshka_dimensions=flags.get("matryoshka_dimensions"))
    assert scores == pytest.approx(results, abs=1e-4) and scores.intervals().keys() == scores.keys()


@pytest.mark.slow
def test_a_task_of_ones_own(tmp_path):
    example = runpy.run_path(path := str(ROOT / "examples" / "own_task.py"))
    task, dev = example["Counting"](), example["examples"](20)
    run = mtf_bert.finetune(task, dev, dev, **from_nothing(tmp_path), num_train_steps=2, output_dir="run")
    with load("run", task=task) as model:
        assert model.evaluate(dev) == pytest.approx(run.metrics, rel=1e-4)
        with pytest.raises(UserError, match="example 1 has no 'count'"):
            model.evaluate(["a text"])
    (found,) = compared("run", "--task", f"{path}:Counting", "--eval_file", write_rows("dev.jsonl", dev))["sources"]
    assert found["metrics"] == pytest.approx(run.metrics, rel=1e-4) and found["intervals"].keys() == run.metrics.keys()


def accuracy(right):
    scores = UnitScores(len(right), "examples", lambda drawn: {"accuracy": right[drawn].mean()})
    return Evaluation({"": scores}, Scored("data"), f"{len(right)} examples")


def test_intervals_are_scipys_and_differences_are_paired():
    first = np.random.default_rng(0).random(1000) < 0.8
    second = first.copy()
    second[np.flatnonzero(~first)[:12]] = True
    low, high = accuracy(first).intervals()["accuracy"]
    theirs = stats.bootstrap([first], np.mean, n_resamples=2000, method="percentile", random_state=1)
    assert (low, high) == pytest.approx(theirs.confidence_interval, abs=0.004)
    gain = accuracy(second).differences(accuracy(first))["accuracy"]
    assert low < second.mean() < high and gain.value == pytest.approx(0.012) and gain.is_beyond_noise
    assert gain == accuracy(second).differences(accuracy(first))["accuracy"]
    assert accuracy(first).differences(accuracy(first))["accuracy"] == (0, (0, 0), False)
    assert accuracy(second[:9]).differences(accuracy(first[:9]))["accuracy"].is_beyond_noise is None
    with pytest.raises(UserError, match="Use the same data"):
        accuracy(second[:500]).differences(accuracy(first))


@pytest.mark.slow
def test_equally_good_models_differ_one_time_in_twenty():
    draw = np.random.default_rng(0)
    pairs = ([accuracy(draw.random(200) < 0.8) for _ in range(2)] for _ in range(400))
    assert 0.02 < np.mean([a.differences(b)["accuracy"].is_beyond_noise for a, b in pairs]) < 0.08


def test_one_model_under_other_names_and_orders_gets_one_score(capsys, monkeypatch):
    monkeypatch.setattr("mtf_bert.serving.bootstrap.SAMPLES", 40)
    rows, _ = labelled(classifier("model", NAMES[:2]))
    expected = load("model").evaluate(rows)
    classifier("turned", ("GOOD", "BAD"), [1, 0])
    classifier("unnamed", ("LABEL_0", "LABEL_1"))
    write_rows("named.jsonl", rows)
    write_rows("numbered.jsonl", [row | {"label": NAMES.index(row["label"])} for row in rows])
    for arguments in (
        "model turned --eval_file named.jsonl",
        "model turned unnamed --eval_file numbered.jsonl",
        "turned unnamed --eval_file named.jsonl --labels bad,good",
        "turned --eval_file numbered.jsonl --labels bad,good",
    ):
        for each in compared(*arguments.split())["sources"]:
            assert each["metrics"] == pytest.approx(expected), arguments
            assert not any(x["is_beyond_noise"] for x in each["differences"].values())
    assert "another order" not in capsys.readouterr().err

    classifier("backwards", ("1", "0"), [1, 0])
    for arguments, message in {
        "turned --eval_file numbered.jsonl": "seem to be in another order",
        "unnamed --eval_file named.jsonl": "The outputs of",
        "model --eval_file named.jsonl --labels a,b,c": "--labels has 3",
        "model --eval_file named.jsonl --labels good,other": "moves some of the source's labels",
        "model backwards --eval_file numbered.jsonl": "F1 would be of different classes",
    }.items():
        assert command(["evaluate", *arguments.split()]) == 1
        printed = capsys.readouterr()
        assert message in printed.err and not printed.out, arguments
    load("unnamed").evaluate(rows, labels=["good", "bad"])
    assert "seem to be in another order" in capsys.readouterr().err


def test_tags_in_another_order(capsys):
    predictions = load(classifier("model", TAGS, kind="tagging")).predict([text.split() for text in TEXTS])
    named = [{"tokens": each["words"], "tags": each["tags"]} for each in predictions]
    numbered = [row | {"tags": list(map(TAGS.index, row["tags"]))} for row in named]
    turned = load(classifier("turned", (*TAGS[1:], "O"), [1, 2, 0], kind="tagging"))
    assert set(turned.evaluate(named).values()) == set(turned.evaluate(numbered, labels=TAGS).values()) == {1}
    with pytest.raises(UserError, match="another order"):
        turned.evaluate(numbered)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model", "give labelled data"),
        ("model --eval_file dev.conll", "data for tagging, and"),
        ("plain --eval_file dev.jsonl", "has no fine-tuned head"),
        ("model --eval_file dev.jsonl --rerank_top 5", "--rerank_top has no effect"),
        ("model --eval_file dev.jsonl --query_prompt a", "needs a model for embedding"),
        ("model --eval_file dev.jsonl --doc_stride 5", "--doc_stride has no effect"),
        ("model --eval_file dev.jsonl --precision bfloat16", "Leave out --precision"),
        ("model --eval_file dev.jsonl --head other", "no head 'other'"),
        ("model --eval_file dev.jsonl --label_type regression", "is for classification"),
        ("model --eval_file dev.jsonl --output dev.conll", "already exists"),
        ("reranker plain --eval_file beir", "Name an embedding model first"),
    ],
)
def test_mistakes_are_found_before_a_model_loads(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr("mtf_bert.commands.comparing.open_encoder", None)
    classifier("model", NAMES)
    classifier("reranker", ("score",), kind="regression")
    exported_model("plain", random_source())
    write_rows("dev.jsonl", [{"text": "w10", "label": "bad"}])
    write_conll("dev.conll", 5)
    write_collection("beir")
    assert command(["evaluate", *arguments.split()]) == 1
    assert message in capsys.readouterr().err


def test_onnx_folders_are_scored_without_tensorflow():
    write_rows("dev.jsonl", labelled(classifier("model", NAMES))[0])
    classifier("reranker", ("score",), kind="regression")
    classifier("tagger", ("O", "B-seven"), kind="tagging")
    classifier("reader", ("start", "end"), kind="squad")
    exported_model("plain", random_source())
    write_collection("beir")
    files = {"model": "dev.jsonl", "tagger": write_conll("dev.conll", 5), "reader": write_squad("dev.json", 5)}
    runs = [["evaluate", *x.split(), "--eval_file", y] for x, y in (files | {"plain reranker": "beir"}).items()]
    code = f"import sys; from mtf_bert.cli.main import mtf_bert; assert not any(map(mtf_bert, {runs}))"
    subprocess.run([sys.executable, "-c", code + "; assert 'tensorflow' not in sys.modules"], check=True)
