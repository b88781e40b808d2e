"""Coreference from the user's side: training, predicting and shipping, on data that a tiny model learns."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mtf_bert import UserError, finetune, load
from mtf_bert.cli.main import mtf_bert
from mtf_bert.compat import tf2
from mtf_bert.tasks.coreference.document import Document
from mtf_bert.tasks.coreference.predictions import clusters_of
from mtf_bert.tasks.coreference.reader import read_coref
from mtf_bert.tasks.coreference.settings import OBJECTIVES
from mtf_bert.tasks.registry import kind_of_file, score
from mtf_bert.weights.finding import open_source
from tests.support.coreference import stories, write_documents
from tests.support.finetuning import from_nothing, write_table
from tests.support.processes import needs_jax
from tests.support.samples import logged, write_config

slow = pytest.mark.slow
DEV = list(stories(9, 1))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stories")
    write_documents(folder / "train" / "stories.conll", stories(80, 0))
    files = {"train_file": str(folder / "train"), "eval_file": write_documents(folder / "dev.conll", DEV)}
    return from_nothing(folder) | files | {"train_batch_size": 4, "max_seq_length": 16, "learning_rate": 1e-3}


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("coreference")
    return finetune(**data, num_train_epochs=6, cluster_epochs=1, predict_file=data["eval_file"], output_dir=folder)


@pytest.fixture(scope="module")
def model(trained):
    with load(f"{trained.output_dir}/best") as encoder:
        yield encoder


@slow
def test_it_learns_and_its_predictions_score_as_it_says(data, trained):
    folder = Path(trained.output_dir)
    history = [json.loads(line) for line in (folder / "evaluations.jsonl").read_text().splitlines()]
    assert [each["step"] for each in history] == [20, 40, 60, 80, 100, 120]
    assert trained.best["eval_conll_f1"] == max(each["eval_conll_f1"] for each in history) > 0.95
    by_epoch = [each["eval_conll_f1"] for each in json.loads((folder / "cluster_ranker.json").read_text())["history"]]
    assert by_epoch[0] == trained.best["eval_conll_f1"] and len(by_epoch) == 2
    scored = score("coref", data["eval_file"], str(folder / "predictions.conll"))
    assert scored["conll_f1"] == pytest.approx(100 * max(by_epoch))


@slow
def test_plain_text(model):
    text = "w12 w3  w11 w7. w8 w9 w2 . w7 w15 w3."
    found, empty = model.predict([text, ""])
    assert [[each["text"] for each in cluster] for cluster in found["clusters"]] == [
        ["w3", "w7", "w3"],
        ["w8 w9"],
        ["w2", "w7"],
    ]
    assert all(text[each["start"] : each["end"]] == each["text"] for own in found["clusters"] for each in own)
    assert empty == {"clusters": []}
    with pytest.raises(UserError, match="marks no mentions"):
        model.predict(text, mentions="given")


@slow
def test_serving_agrees_with_the_run_and_never_reads_the_true_clusters(trained, model):
    apart = [replace(each, clusters=tuple((mention,) for mention in each.mentions)) for each in DEV]
    assert model.predict(apart) == trained.predictions
    assert model.predict(apart[0], cluster_ranking=True) == trained.predictions[:1]


@slow
def test_proposed_mentions_through_the_commands(data, trained):
    best, unmarked = f"{trained.output_dir}/best", write_documents("new.conll", [replace(d, clusters=()) for d in DEV])
    assert mtf_bert(f"predict {best} --predict_file {unmarked} --output found.conll".split()) == 0
    assert [each.words for each in read_coref("found.conll")] == [each.words for each in DEV]
    results = finetune(init_checkpoint=best, eval_file=data["eval_file"], mentions="proposed").metrics
    assert score("coref", data["eval_file"], "found.conll")["conll_f1"] == pytest.approx(100 * results["eval_conll_f1"])
    assert results["eval_mention_f1"] > 0.95


@slow
def test_the_cluster_ranker_decides_and_goes_only_with_its_weights(trained, capsys):
    path = Path(shutil.copytree(trained.output_dir, "run"), "cluster_ranker.json")
    stored = json.loads(path.read_text())
    # Passing has no features, so this adds a constant to every merge.
    wary = {"hidden": np.ones_like(stored["hidden"]).tolist(), "output": [-9] * len(stored["output"])}
    path.write_text(json.dumps(stored | wary))
    # With every word as a mention, the ranker is unsure, and leaves the agent choices.
    odd = [replace(each, clusters=tuple(((n, n + 1),) for n in range(len(each.words)))) for each in DEV]
    with load("run/best") as model:
        with_agent, without = (model.predict(odd, cluster_ranking=each) for each in (None, False))
        assert sum(len(clusters_of(each)) for each in with_agent) > sum(len(clusters_of(each)) for each in without)
        path.write_text(json.dumps(stored | wary | {"fingerprint": "other"}))
        assert model.predict(odd) == without and "only mentions are ranked" in capsys.readouterr().err
        for change, message in (({"format_version": 2}, "Upgrade"), ({"output": [1]}, "damaged")):
            path.write_text(json.dumps(stored | change))
            with pytest.raises(UserError, match=message):
                model.predict(odd)


@slow
@pytest.mark.parametrize(
    "backend",
    [
        {"mesh_shape": "b:2,m:2"},
        {"mesh_shape": "b:2,m:2", "simulate_tpu": True},
        {"mesh_shape": "s:2,h:2", "layout": "seq:s,hidden:h", "num_accumulation_steps": 2},
        pytest.param({"mesh_shape": "b:2,m:2", "platform": "cpu", "num_accumulation_steps": 2}, marks=needs_jax),
    ],
)
def test_every_objective_is_the_same_on_any_layout_and_on_a_tpu(data, backend, five_stages):
    settings, expected = five_stages
    found = finetune(**settings, **backend)
    assert_allclose(logged(found), logged(expected), atol=1e-4, rtol=0)
    assert_allclose(logged(found, "grad_norm"), logged(expected, "grad_norm"), rtol=1e-3)
    assert found.metrics == pytest.approx(expected.metrics, abs=1e-4)


@pytest.fixture(scope="module")
def five_stages(data, tmp_path_factory):
    settings = data | {"coref_stages": OBJECTIVES, "num_train_steps": 5, "learning_rate": 2e-4}
    return settings, finetune(**settings, output_dir=tmp_path_factory.mktemp("five_stages"))


@slow
def test_a_stage_starts_at_its_share_of_the_steps(five_stages):
    settings, run = five_stages
    other = finetune(**settings | {"coref_stages": "all_pairs:1,top_pairs:4", "do_train": True, "do_eval": False})
    assert np.isclose(logged(other), logged(run), atol=1e-5).tolist() == [True, True, False, False, False]


@slow
def test_micro_batches_draw_the_same_dropout(five_stages):
    config = write_config("config.json", hidden_dropout_prob=0.1, initializer_range=0.05)
    settings = five_stages[0] | {"bert_config_file": config, "num_train_steps": 2, "do_train": True, "do_eval": False}
    whole, parts = (logged(finetune(**settings, num_accumulation_steps=count)) for count in (1, 2))
    assert_allclose(parts, whole, atol=1e-4, rtol=0)
    assert abs(whole[0] - logged(five_stages[1])[0]) > 1e-3


@slow
def test_a_batch_is_as_few_documents_as_the_layout_allows_and_singletons_follow_the_data(trained):
    path = write_documents("pairs.conll", stories(6, 2, singletons=False))
    settings = {"train_file": path, "predict_file": write_documents("dev.conll", DEV)}
    run = finetune(init_checkpoint=trained.output_dir, **settings, mesh_shape="all:2", num_train_epochs=1)
    assert run.step == 3
    assert min(len(cluster) for each in run.predictions for cluster in each["clusters"]) == 2


@slow
def test_without_a_mesh_a_batch_has_a_document_for_each_device(trained, monkeypatch):
    monkeypatch.setattr(tf2.config, "get_logical_device_configuration", lambda device: [None] * 2)
    path = write_documents("few.conll", stories(6, 2))
    run = finetune(init_checkpoint=trained.output_dir, train_file=path, num_train_epochs=1, output_dir="run")
    assert run.step == 3
    finetune(output_dir="run", cluster_epochs=1)
    assert finetune(output_dir="run", cluster_ranking=True, predict_file=path).predictions


def test_a_folder_is_scored_as_its_files_are(data):
    whole = str(Path(data["train_file"], "stories.conll"))
    assert score("coref", data["train_file"], whole) == score("coref", whole, whole)


@slow
def test_documents_may_lack_mentions_or_words_and_be_shorter_than_those_trained_on(data):
    few = [
        Document("short", 0, (("w1", "."),), (((0, 1),),)),
        Document("none", 0, (("w11",),)),
        Document("empty", 0, ()),
    ]
    files = {"train_file": write_documents("a.conll", [DEV[0], *few]), "eval_file": write_documents("b.conll", few)}
    run = finetune(**data | files, num_train_steps=2, cluster_epochs=1, precision="bfloat16")
    assert np.isfinite(logged(run)).all() and run.metrics["eval_bcub_f1"] == 1


@slow
def test_other_formats_get_the_encoder_alone(trained, capsys):
    for command in ("export {} saved", "convert {} google --to google", "convert {} face --to huggingface"):
        assert mtf_bert(command.format(trained.output_dir).split()) == 0
        assert "heads/coreference" in capsys.readouterr().out.partition("without")[2]
    assert json.loads(Path("saved/export.json").read_text())["heads"] == {}
    assert not open_source("google").heads and not open_source("face").heads


def test_entity_tags_between_document_lines_are_still_tagging():
    Path("a.conll").write_text("#begin document (a)\n" + "w1 O\nw7 B-seven\n" * 9 + "#end document\n")
    assert kind_of_file("a.conll", None).name == "tagging"


def test_bad_input_is_refused_before_training(data):
    unmarked = write_documents("unmarked.conll", [replace(DEV[0], clusters=())])
    Path("a.yaml").write_text(f"train_file: {data['train_file']}\n")
    Path("b.yaml").write_text(f"train_file: {write_table('b.jsonl', 9)}\n")
    for change, message in (
        ({"train_file": unmarked}, "unmarked.conll marks no mentions"),
        ({"eval_file": unmarked}, "unmarked.conll marks no mentions"),
        ({"predict_file": unmarked, "mentions": "given"}, "unmarked.conll marks no mentions"),
        ({"cluster_ranking": True}, "Train one too"),
        ({"coref_stages": "ranking"}, "no objective"),
        ({"tasks": ["a.yaml", "b.yaml"], "train_file": None, "eval_file": None}, "Train it alone"),
        ({"mesh_shape": "b:2", "train_batch_size": 3, "init_checkpoint": "./absent"}, "train_batch_size"),
        ({"train_file": None}, "no trained coreference head"),
    ):
        with pytest.raises(UserError, match=message):
            finetune(**data | change, output_dir="run")
    assert not Path("run").exists()
