"""Training for search: the whole step's batch gives the negatives, on any mesh and with any accumulation."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

from mtf_bert import Loss, Task, TaskOutput, UserError, finetune, load
from mtf_bert.cli.main import mtf_bert
from mtf_bert.compat import mtf
from mtf_bert.tasks.retrieval import graphs
from tests.support import meshes
from tests.support.finetuning import from_nothing
from tests.support.retrieval import triplets, write_rows
from tests.support.samples import logged, write_config


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("retrieval")
    config = write_config(folder / "dropout.json", hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1)
    data = {"train_file": write_rows(folder / "train.jsonl", triplets(75)), "num_train_steps": 5}
    return from_nothing(folder) | data | {"bert_config_file": config, "max_seq_length": 20}


@pytest.fixture(scope="module")
def embedding(settings):
    return settings | {"matryoshka_dimensions": "8", "query_prompt": "w1 "}


@pytest.fixture(scope="module")
def trained(embedding, tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedding")
    eval_file = write_rows(folder / "dev.jsonl", triplets(30, 1))
    return finetune(**embedding, eval_file=eval_file, best_metric="eval_ndcg_at_10", output_dir=folder / "run")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "where",
    [
        {"mesh_shape": "b:2,m:2", "num_accumulation_steps": 4},
        slow({"platform": "cpu", "process_count": 2, "num_accumulation_steps": 2}),
        slow({"mesh_shape": "s:2,h:2", "layout": "seq:s,hidden:h", "recompute": True, "num_accumulation_steps": 2}),
        slow({"mesh_shape": "b:2,m:4", "simulate_tpu": True, "iterations_per_loop": 1, "num_accumulation_steps": 2}),
    ],
)
def test_five_steps_with_dropout_match_one_device(embedding, trained, where):
    run = finetune(**embedding, **where)
    assert_allclose(logged(run), logged(trained), atol=1e-4, rtol=0)
    assert_allclose(logged(run, "grad_norm"), logged(trained, "grad_norm"), rtol=1e-3)


def test_queries_and_passages_are_packed(trained):
    rows = list(triplets(75))
    words = sum(
        min(len(text.split()) + 2, 20) for x in rows for text in ["w1 " + x["anchor"], x["positive"], *x["negatives"]]
    )
    assert np.mean(logged(trained, "real_token_share")) > 1.3 * words / (80 * 4 * 20)


def test_the_run_embeds_as_its_evaluation_did(trained):
    rows = list(triplets(30, 1))
    passages = sorted({text for row in rows for text in (row["positive"], *row["negatives"])})
    answers = {row["anchor"]: passages.index(row["positive"]) for row in rows}
    with load(trained.output_dir) as model:
        queries, documents = model.embed([*answers], prompt_name="query"), model.embed(passages, prompt_name="document")
        assert_allclose(model.embed(["w1 " + each for each in answers]), queries, atol=1e-6)
    assert_allclose(np.linalg.norm(queries, axis=1), 1, atol=1e-6)
    for width, ending in ((32, ""), (8, "_width_8")):
        scores = (
            queries[:, :width] @ (documents[:, :width] / np.linalg.norm(documents[:, :width], axis=1, keepdims=True)).T
        )
        ranks = 1 + (scores > scores[range(len(answers)), list(answers.values())][:, None]).sum(1)
        assert trained.metrics[f"eval_mrr_at_10{ending}"] == pytest.approx(np.mean((ranks <= 10) / ranks))
    assert (
        trained.best["step"] == 5
        and json.loads(Path(trained.output_dir, "run.json").read_text())["format_version"] == 4
    )


def test_mined_negatives_are_the_nearest_passages_that_do_not_answer(trained):
    rows = [row | {"negatives": []} for row in triplets(20, 2)]
    flags = ["--input", write_rows("pairs.jsonl", rows), "--output", "mined.jsonl", "--negatives=2", "--skip_top=1"]
    assert mtf_bert(["mine-negatives", trained.output_dir, *flags]) == 0
    passages = list(dict.fromkeys(row["positive"] for row in rows))
    with load(trained.output_dir) as model:
        scores = model.embed([row["anchor"] for row in rows], prompt_name="query") @ model.embed(passages).T
    for row, own, line in zip(rows, scores, Path("mined.jsonl").read_text().splitlines(), strict=True):
        others = [passages[n] for n in np.argsort(-own) if passages[n] != row["positive"]]
        assert json.loads(line) == row | {"negatives": others[1:3]}


def units(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def test_no_copy_of_a_query_or_of_its_answers_is_a_negative():
    vectors = np.random.default_rng(0).normal(size=(4, 3, 6))
    numbers = [[1, 2, 3], [1, 4, 0], [5, 2, 1], [0, 0, 0]]
    # Each query's candidates as (row, text), its own positive first.
    allowed = [[(0, 1), (0, 2)], [(1, 1), (0, 2)], [(2, 1), (0, 2), (1, 1), (2, 2)]]

    def build(mesh):
        loss = graphs.in_batch_negatives(
            meshes.tensor(mesh, vectors, "batch texts width"), meshes.tensor(mesh, numbers, "batch texts"), 20, [2]
        )
        return {"total": loss.total, "weight": loss.weight}

    found, expected = meshes.run(build, meshes.shared_mesh("b:2", "batch:b")), 0
    for x in (units(vectors), units(vectors[..., :2])):
        logits = [[20 * x[row, 0] @ x[place] for place in own] for row, own in enumerate(allowed)]
        expected += sum(logsumexp(each) - each[0] for each in logits)
    assert (found["total"], found["weight"]) == (pytest.approx(expected, rel=1e-5), 3)


def test_cosent_compares_every_two_real_pairs():
    vectors, scores = np.random.default_rng(0).normal(size=(6, 2, 5)), [1.0, 3, 3, 0, 2, 9]

    def build(mesh):
        values = [(vectors, "batch texts width"), (scores, "batch"), ([1.0] * 5 + [0], "batch")]
        return {"loss": graphs.cosent(*(meshes.tensor(mesh, *each) for each in values), 20, []).total}

    cosines = 20 * (units(vectors[:, 0]) * units(vectors[:, 1])).sum(1)
    gaps = [cosines[a] - cosines[b] for a in range(5) for b in range(5) if scores[a] < scores[b]]
    assert meshes.run(build, meshes.shared_mesh("b:2", "batch:b"))["loss"] == pytest.approx(
        logsumexp([0, *gaps]), rel=1e-5
    )


class Spread(Task):
    """Its loss compares rows, and has a variable of its own."""

    def features(self):
        return {}

    def build(self, inputs, context):
        def compute(pooled):
            gaps = pooled - mtf.reduce_mean(pooled, reduced_dim=pooled.shape.dims[0])
            return Loss(
                mtf.reduce_sum(mtf.square(gaps - context.weights("offset", [], 1.0))), mtf.constant(pooled.mesh, 9.0)
            )

        return TaskOutput({"spread": context.whole_batch_loss(compute, context.encoder(inputs).get_pooled_output())})


@pytest.mark.slow
def test_a_users_task_declares_a_whole_batch_loss(settings):
    examples, own = [{"text": row["positive"]} for row in triplets(80)], settings | {"train_file": None}
    whole, accumulated = (
        finetune(Spread(), examples, **own, **x) for x in ({}, {"mesh_shape": "all:2", "num_accumulation_steps": 4})
    )
    assert_allclose(logged(accumulated), logged(whole), rtol=1e-4)


@pytest.mark.slow
def test_scored_pairs_train_alike_with_accumulation_and_learn(settings):
    rows = [
        {"text": x["anchor"], "text_pair": text, "label": 4.5 * (text == x["positive"])}
        for x in triplets(400)
        for text in (x["positive"], *x["negatives"][:1])
    ]
    own = settings | {"train_file": write_rows("a.jsonl", rows[100:]), "task_name": "embedding", "num_train_steps": 150}
    whole = finetune(**own, eval_file=write_rows("b.jsonl", rows[:100]))
    assert_allclose(
        logged(finetune(**own, mesh_shape="b:2,m:2", num_accumulation_steps=2))[:5],
        logged(whole)[:5],
        atol=1e-4,
        rtol=0,
    )
    assert whole.metrics["eval_spearman"] > 0.7


def test_a_reranker_is_scored_by_the_order_that_rerank_gives(settings, capsys):
    rows = [row for row in {x["anchor"]: x for x in triplets(30, 1)}.values() if row["negatives"]]
    run = finetune(**settings, task_name="reranking", eval_file=write_rows("dev.jsonl", rows), mesh_shape="all:2")
    assert "mine-negatives" in capsys.readouterr().err
    with load(run.output_dir) as model:
        orders = [model.rerank(row["anchor"], [row["positive"], *row["negatives"]]) for row in rows]
        (alone,) = model.predict([(rows[0]["anchor"], rows[0]["positive"])])
    ranks = np.array([[each["index"] for each in order].index(0) + 1 for order in orders])
    assert run.metrics["eval_mrr_at_10"] == pytest.approx(np.mean(1 / ranks))
    assert alone["score"] == pytest.approx(orders[0][ranks[0] - 1]["score"], abs=1e-5)


@pytest.mark.slow
def test_a_reranker_trains_alike_on_a_mesh(settings):
    one, split = (
        finetune(**settings, task_name="reranking", **x)
        for x in ({}, {"mesh_shape": "b:2,m:2", "num_accumulation_steps": 2})
    )
    assert_allclose(logged(split), logged(one), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"matryoshka_dimensions": "64"}, "has 64, but this model's vectors have 32"),
        ({"matryoshka_dimensions": "half"}, "takes whole numbers"),
        ({"task_name": "embedding,sst2", "train_file": None, "data_dir": "."}, "Train it alone"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, more, message):
    with pytest.raises(UserError, match=message):
        finetune(**settings | more)
