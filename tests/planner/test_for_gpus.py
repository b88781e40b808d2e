"""Every family, task and named layout compiles for H100s that are not here. `make test-gpu-compiler` runs these."""

import json
from pathlib import Path

import pytest

from mtf_bert import finetune, pretrain
from mtf_bert.backends import pjrt
from mtf_bert.cli.main import mtf_bert as command
from mtf_bert.config.target import Target
from mtf_bert.families.registry import FAMILIES
from mtf_bert.hardware.machines import find_machine
from mtf_bert.layout.registry import named_layouts
from mtf_bert.xla.default_platform import has_gpu_plugin
from mtf_bert.xla.processors import Processors
from tests.families.test_heads import DEBERTA
from tests.support.coreference import write_documents
from tests.support.finetuning import from_nothing, write_conll, write_squad, write_table
from tests.support.models import write_model
from tests.support.retrieval import triplets, write_rows
from tests.support.samples import make_corpus, make_vocabulary, write_config

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not has_gpu_plugin(), reason="needs JAX's CUDA plugin")]
SIZES = {"hidden_size": 128, "num_attention_heads": 8, "intermediate_size": 256, "num_hidden_layers": 2}
DROPOUT = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}


class Compiled(Exception):
    """Ends a job at its first program, which can't run here."""


@pytest.fixture
def compiled(monkeypatch):
    """Returns what calls a job, and gives the bytes that its first program would move on H100s."""
    from mtf_bert.xla.ahead_of_time import compile_ahead, target_devices

    def compile_for_h100(self, program, inputs):
        devices = target_devices(find_machine("h100")[0], self.devices.count)
        raise Compiled(compile_ahead(program.text, devices, "gpu").traffic.bytes_moved)

    def first_program(job, **settings):
        with pytest.raises(Compiled) as raised:
            job(**settings, platform="cpu", precision="bfloat16")
        return raised.value.args[0]

    written_for = Target.of
    monkeypatch.setenv("MTF_BERT_CACHE", "")
    monkeypatch.setattr(Target, "of", lambda platform, *rest: written_for("gpu", *rest))
    monkeypatch.setattr(pjrt.PjrtBackend, "check_attention", lambda self, calls: True)
    monkeypatch.setattr(Processors, "compile", compile_for_h100)
    return first_program


def config_of(model_type):
    sizes = SIZES | DROPOUT
    if model_type == "distilbert":
        sizes = {"dim": 128, "n_heads": 8, "hidden_dim": 256, "n_layers": 2}
    elif model_type == "modernbert":
        sizes = SIZES | {"num_hidden_layers": 4, "local_attention": 32}
    elif model_type == "deberta-v2":
        sizes |= DEBERTA
    elif model_type in ("eurobert", "llama", "qwen3"):
        sizes = SIZES | {"num_key_value_heads": 2, "attention_dropout": 0.1}
    Path("family.json").write_text(json.dumps({"model_type": model_type, "vocab_size": 1013, **sizes}))
    return "family.json"


@pytest.mark.parametrize("model_type", [each.model_type for each in FAMILIES])
def test_each_family(compiled, model_type):
    Path("corpus.txt").write_text(make_corpus(60))
    settings = from_nothing(".") | {"bert_config_file": config_of(model_type), "eval_batch_size": None}
    assert compiled(pretrain, **settings, corpus="corpus.txt", max_seq_length=256, mode="train")["fused_attention"]


@pytest.mark.parametrize(
    ("changes", "config"),
    [
        ({"objective": "electra"}, {"num_attention_heads": 4}),
        ({"masking_strategy": "adversarial"}, {}),
        ({"optimizer": "muon", "num_accumulation_steps": 2, "recompute": True}, {}),
        ({}, {"block_layers": "attention,moe", "moe_num_experts": 4, "moe_intermediate_size": 64}),
    ],
    ids=["electra", "teacher", "muon", "experts"],
)
def test_each_kind_of_pretraining(compiled, inputs, changes, config):
    model = {"bert_config_file": write_config("config.json", **SIZES | DROPOUT | config)}
    assert compiled(pretrain, **inputs | model | changes)["fused_attention"]


TASKS = {
    "classification": lambda: write_table("a.jsonl", 40),
    "regression": lambda: write_table("a.jsonl", 40, lambda words: len(words) / 3),
    "multilabel": lambda: write_table("a.jsonl", 40, lambda words: words[:2]),
    "tagging": lambda: write_conll("a.conll", 40),
    "squad": lambda: write_squad("a.json", 40),
    "coreference": lambda: write_documents("a.conll", 16),
    "embedding": lambda: write_rows("a.jsonl", triplets(40)),
    "reranking": lambda: write_rows("a.jsonl", triplets(40)),
}


@pytest.mark.parametrize("stage", ["train", "eval"])
@pytest.mark.parametrize("task", TASKS)
def test_each_task(compiled, task, stage):
    settings = from_nothing(".") | {"bert_config_file": write_config("config.json", **SIZES | DROPOUT)}
    settings |= {"train_file": TASKS[task](), "max_seq_length": 32, "pack": False, "eval_batch_size": None}
    settings["task_name"] = "classification" if task in ("regression", "multilabel") else task
    if stage == "eval":
        run = finetune(**settings, num_train_steps=1)  # in a session, which compiles no program
        settings = {"output_dir": run.output_dir, "do_eval": True, "eval_file": settings["train_file"]}
    assert compiled(finetune, **settings)["matmuls"]


def test_lora_with_frozen_matrices_in_16_bits(compiled):
    model = write_model("model", vocabulary=make_vocabulary(), **SIZES)
    settings = {"train_file": TASKS["classification"](), "max_seq_length": 32, "pack": False, "mesh_shape": "all:2"}
    assert compiled(finetune, init_checkpoint=model, lora_rank=8, split_weights=True, **settings)["fused_attention"]


@pytest.mark.parametrize("split_weights", [False, True])
@pytest.mark.parametrize("name", named_layouts())
def test_each_named_layout_on_eight(compiled, name, split_weights):
    axes = named_layouts()[name].axes
    if split_weights and "data" not in axes:
        pytest.skip("weights are split over the batch's axis, and this layout has none")
    mesh = {"mesh_shape": "all:8" if len(axes) == 1 else "b:2,m:4", "layout": name, "split_weights": split_weights}
    Path("corpus.txt").write_text(make_corpus(60))
    text = {"corpus": "corpus.txt", "vocab_file": from_nothing(".")["vocab_file"], "max_seq_length": 64}
    moved = compiled(pretrain, **text, **mesh, bert_config_file=write_config("config.json", **SIZES | DROPOUT))
    assert moved["exchanges"] and moved["fused_attention"]


def test_bert_base_moves_less_than_plain_jax_and_the_planner_agrees(capsys):
    flags = "--model base --max_seq_length 512 --max_predictions_per_seq 80 --precision bfloat16 --accelerator h100"
    assert command(["plan", "--compile", "--json", *flags.split()]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["fused_attention"] and report["compiled_moved_bytes"] < 45e9
    assert report["memory_bytes"] == pytest.approx(report["compiled_memory_bytes"], rel=0.15)
    assert report["bytes_moved"] == pytest.approx(report["compiled_moved_bytes"], rel=0.15)
