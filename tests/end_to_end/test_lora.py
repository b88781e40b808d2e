"""LoRA trains only adapters and heads, alike on every layout, and a run keeps no copy of its base."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mtf_bert import UserError, finetune, load
from mtf_bert.cli.main import mtf_bert as command
from mtf_bert.commands.shipping import convert
from mtf_bert.weights.finding import open_source
from tests.support.coreference import write_documents
from tests.support.finetuning import write_all_tasks, write_table
from tests.support.models import DEBERTA, QWEN, write_model
from tests.support.processes import needs_jax
from tests.support.retrieval import triplets, write_rows
from tests.support.samples import copy_as_of_step_3, logged, make_vocabulary, placement, saved

QUERY = "bert/encoder/block_0/attention/query/"


def recipe(folder, **model):
    return {
        "init_checkpoint": str(write_model(folder / "base", vocabulary=make_vocabulary(), num_blocks=2, **model)),
        "train_file": write_table(folder / "train.jsonl", 48),
        "eval_file": write_table(folder / "dev.jsonl", 12, seed=1),
        "max_seq_length": 16,
        "lora_rank": 2,
        "lora_targets": "query,output",
        "learning_rate": 0.02,
        "train_batch_size": 8,
        "num_train_steps": 6,
        "log_every_steps": 1,
        "save_checkpoints_steps": 3,
    }


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return recipe(tmp_path_factory.mktemp("lora"))


@pytest.fixture(scope="module")
def run(settings, tmp_path_factory):
    return finetune(**settings, output_dir=tmp_path_factory.mktemp("adapted"))


def weights(source):
    return {name: each.read() for name, each in open_source(str(source)).tensors().items()}


def test_a_checkpoint_holds_only_what_trains(run, settings, capsys):
    stored = {name: x for name, x in saved(run).items() if name.startswith(("bert", "heads", "cls"))}
    trained = {name: x for name, x in stored.items() if "/adam_" not in name}
    assert all("/lora_" in name or not name.startswith("bert") for name in stored) and len(stored) == 3 * len(trained)
    count = 2 * 2 * (8 + 8 + 8 + 8 + 12 + 8) + 8 * 2 + 2
    assert placement(run)["trained_parameters"] == sum(x.size for x in trained.values()) == count
    flags = "--objective classification --lora_rank 2 --lora_targets query,output --max_seq_length 16 --json"
    assert command(["plan", "--model", settings["init_checkpoint"], *flags.split()]) == 0
    assert json.loads(capsys.readouterr().out)["trained_parameters"] == count

    base, merged = weights(settings["init_checkpoint"]), weights(run.output_dir)
    change = 2 * np.einsum("ir,rhw->ihw", stored[QUERY + "lora_a"], stored[QUERY + "lora_b"])
    assert abs(change).max() > 0.01
    assert_allclose(merged[QUERY + "kernel"], base[QUERY + "kernel"] + change, atol=1e-6)
    assert_array_equal(merged[QUERY + "bias"], base[QUERY + "bias"])


def test_merged_and_as_an_adapter_it_scores_as_in_training(run, settings):
    convert(run.output_dir, "adapter", to="peft")
    convert(run.output_dir, "merged", to="huggingface")
    for name, values in weights("adapter").items():
        if name.startswith("bert"):
            assert_allclose(values, weights("merged")[name], atol=1e-6)
    rows = [json.loads(line) for line in Path(settings["eval_file"]).read_text().splitlines()]
    with load("adapter") as model:
        found = [
            x["probabilities"][row["label"]]
            for x, row in zip(model.predict([x["text"] for x in rows]), rows, strict=True)
        ]
    assert -np.log(found).mean() == pytest.approx(run.metrics["eval_loss"], abs=1e-5)


def test_a_resume_is_bit_for_bit(run):
    resumed = finetune(output_dir=copy_as_of_step_3(run, "run"))
    assert logged(resumed) == logged(run) and resumed.metrics == run.metrics
    for name, values in saved(run).items():
        assert_array_equal(saved(resumed)[name], values)


def slow(where):
    return pytest.param(where, marks=[pytest.mark.slow, *([needs_jax] if "platform" in where else [])])


@pytest.mark.parametrize(
    "where",
    [
        {"mesh_shape": "b:2,m:2", "split_weights": True, "num_accumulation_steps": 2},
        slow({"mesh_shape": "b:1,m:2", "layout": "sequence_parallel", "recompute": True}),
        slow({"mesh_shape": "x:3,y:2", "layout": "num_heads:x,intermediate:x,hidden:y"}),
        slow({"mesh_shape": "all:2", "platform": "cpu", "process_count": 2, "split_weights": True}),
        slow({"mesh_shape": "b:4,m:2", "simulate_tpu": True, "iterations_per_loop": 1}),
    ],
    ids=lambda where: where["mesh_shape"],
)
def test_it_resumes_on_any_layout_with_one_devices_losses(run, where):
    resumed = finetune(output_dir=copy_as_of_step_3(run, "run"), **where)
    assert_allclose(logged(resumed), logged(run), atol=1e-4, rtol=0)
    assert resumed.metrics == pytest.approx(run.metrics, abs=1e-4)
    assert saved(resumed).keys() == saved(run).keys()


@pytest.mark.slow
@pytest.mark.parametrize("model", [DEBERTA | {"convolution_size": 3}, QWEN], ids=["deberta", "qwen"])
def test_other_families_on_a_mesh(model, tmp_path):
    settings = recipe(tmp_path, **model) | {"lora_targets": "*"}
    split = finetune(**settings, mesh_shape="b:2,m:2", split_weights=True)
    assert_allclose(logged(split), logged(finetune(**settings)), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("where", [{}, {"split_weights": True, "mesh_shape": "all:2"}, slow({"platform": "cpu"})])
def test_frozen_matrices_in_16_bits_give_the_loss_of_those_in_32(settings, where):
    given = settings | where | {"precision": "bfloat16"}
    whole = {name: value for name, value in given.items() if not name.startswith("lora")}
    narrow = finetune(**given)
    assert logged(narrow)[0] == pytest.approx(logged(finetune(**whole))[0], abs=1e-6)  # B starts at zero
    assert logged(finetune(output_dir=copy_as_of_step_3(narrow, "run"), **where)) == logged(narrow)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["several", "embedding", "reranking", "coreference"])
def test_every_task(settings, task):
    given = {name: value for name, value in settings.items() if not name.endswith("_file")}
    if task == "several":
        given["tasks"] = write_all_tasks(".")
    elif task == "coreference":
        given |= {"train_file": write_documents("a.conll", 8), "train_batch_size": 2}
    else:
        given |= {"train_file": write_rows("a.jsonl", triplets(48)), "task_name": task}
    trained = finetune(**given)
    assert abs(saved(trained)[QUERY + "lora_b"]).max() > 0 and QUERY + "kernel" not in saved(trained)
    assert command(["export", str(trained.output_dir), "exported", "--to", "onnx"]) == 0


@pytest.mark.slow
def test_an_adapter_is_trained_on_from_where_it_was(run, settings):
    convert(run.output_dir, "adapter", to="peft")
    again = settings | {"init_checkpoint": "adapter", "learning_rate": 0, "num_train_steps": 1}
    assert finetune(**again, lora_alpha=1).metrics["eval_loss"] == pytest.approx(run.metrics["eval_loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora_targets": "qurey"}, "Did you mean 'query'"),
        ({"init_checkpoint": None}, "Give them with --init_checkpoint"),
        ({"lora_rank": None}, "needs --lora_rank"),
        ({"resize": True}, "without --resize"),
        ({"init_checkpoint": "run", "lora_rank": 3}, "of rank 2"),
        ({"init_checkpoint": "run", "lora_targets": "query"}, "Add that to --lora_targets"),
    ],
)
def test_settings_that_do_not_suit_it(run, settings, changes, message):
    shutil.copytree(run.output_dir, "run")
    with pytest.raises(UserError, match=message):
        finetune(**{name: value for name, value in (settings | changes).items() if value is not None})


def test_a_base_that_has_gone_or_changed_is_named(run):
    description = Path(copy_as_of_step_3(run, "run"), "run.json")
    keys = json.loads(description.read_text())
    description.write_text(json.dumps(keys | {"lora": keys["lora"] | {"base": str(Path("base").absolute())}}))
    with pytest.raises(UserError, match=r"(?s)its base has gone.*Put it back"):
        finetune(output_dir="run")
    write_model("base", seed=1, vocabulary=make_vocabulary(), num_blocks=2)
    for use in (lambda: finetune(output_dir="run"), lambda: convert("run", "merged", to="huggingface")):
        with pytest.raises(UserError, match="base has changed"):
            use()
    assert not Path("merged").exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"init_lora_weights": "pissa"}, "changes the base"),
        ({"base_model_name_or_path": "adapter"}, "is an adapter too"),
        ({"base_model_name_or_path": "/nowhere"}, "base can't be opened"),
        ({"task_type": "QUESTION_ANS"}, "lacks qa_outputs"),
        ({"task_type": None}, "holds classifier"),
    ],
)
def test_adapters_that_cannot_be_followed(run, keys, message):
    convert(run.output_dir, "adapter", to="peft")
    path = Path("adapter/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))
    with pytest.raises(UserError, match=message):
        open_source("adapter")
