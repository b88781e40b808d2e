"""The planner's counts, against the lowered graph and against published sizes."""

from dataclasses import replace

import pytest

from mtf_bert import BertConfig
from mtf_bert.config.lora import Lora
from mtf_bert.hardware.machines import find_machine
from mtf_bert.layout.plan import make_plan
from mtf_bert.objectives.adversarial import Adversarial, TeacherSettings
from mtf_bert.objectives.masked_lm import MaskedLM
from mtf_bert.planner.estimate import estimate
from mtf_bert.trainer.workloads import make_workload
from tests.support.models import DEBERTA, MODERN, QWEN

SMALL = BertConfig(1013, d_model=32, num_blocks=2, attention_num_heads=4, intermediate_size=72, type_vocab_size=2)
PRE_NORM = {"residual_structure": "direct", "normalize_embeddings": False}
EXPERTS = {"block_layers": "attention,moe", "moe_num_experts": 4, "moe_intermediate_size": 48}
T5_LIKE = {"use_bias": False, "position_signal": "relative_attention_bias"}
LOCAL = {"attention_pattern": "local,global", "attention_window": 2, "num_blocks": 3}
LONG = {"max_seq_length": 1088, "train_batch_size": 2, "objective": "tagging"}
TAUGHT = Adversarial(TeacherSettings(0.5, 1e-3), MaskedLM.of({}))
SPLIT = {"split_weights": True}
LORA = {"objective": "classification", "lora": Lora(4, 8, ("query", "output"))}
BASE = make_workload(config=BertConfig.preset("base"))
GPU = find_machine("a100")[0]


def small_job(model, settings):
    sizes = {"max_seq_length": 32, "train_batch_size": 16, "max_predictions_per_seq": 5}
    return make_workload(config=SMALL.replace(**model), **sizes | settings)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("mesh", "layout", "model", "settings"),
    [
        ("b:2,m:2", None, {}, {"next_sentence": False, "precision": "bfloat16"}),
        slow("all:2", "data_parallel", {}, {}),
        slow("all:3", "megatron", {}, {"recompute": True}),
        slow("all:2", "megatron", PRE_NORM, {"recompute": True}),
        slow("b:2,m:2", None, {}, {"num_accumulation_steps": 2, "split_optimizer_state": True, "optimizer": "lamb"}),
        slow("b:2,m:2", None, {"embedding_size": 16}, {"objective": "electra", "optimizer": "adafactor"}),
        slow("all:2", "megatron", {}, {"objective": "classification", "num_labels": 3}),
        slow("all:2", "megatron", PRE_NORM, {"objective": "tagging", "recompute": True}),
        slow("all:2", "megatron", EXPERTS, {}),
        slow("b:2,m:2", None, MODERN, {"optimizer": "muon", "next_sentence": False}),
        slow("all:2", "megatron", MODERN, {"objective": "classification"}),
        slow("b:2,m:2", None, DEBERTA, {"objective": "classification"}),
        slow("b:2,m:2", None, QWEN, {"objective": "classification"}),
        slow("all:4", "megatron", QWEN, {"objective": "tagging"}),
        slow("all:2", "data_parallel", MODERN, {"optimizer": "muon", "split_optimizer_state": True}),
        slow("all:2", "batch:all,experts:all", EXPERTS, {"recompute": True}),
        slow("all:2", "megatron", T5_LIKE, {"task": TAUGHT, "max_predictions_per_seq": 20}),
        slow("b:2,m:2", None, {"num_blocks": 3}, {"freeze": ("embeddings", "block_0")}),
        slow("all:2", None, {}, SPLIT | {"precision": "bfloat16"}),
        slow("b:2,m:2", None, {"num_blocks": 3}, LORA),
        slow("all:2", None, {"num_blocks": 3}, LORA | SPLIT | {"precision": "bfloat16"}),
        slow("b:1,m:2", "sequence_parallel", {}, {}),
        slow("all:2", "seq:all", LOCAL, {"objective": "tagging"}),
        *(slow("all:2", f"{name}:all", {}, {}) for name in ("hidden", "seq", "memory_seq", "attention_head")),
    ],
)
def test_parameters_and_bytes_are_those_of_the_lowered_graph(mesh, layout, model, settings):
    from tests.support.lowered import count_lowered

    workload, plan = small_job(model, settings), make_plan(mesh, layout)
    planned, counted = estimate(workload, plan, GPU), count_lowered(workload, plan)
    assert planned.parameters == counted.parameters
    assert planned.bytes_sent == pytest.approx(counted.bytes_sent, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "layout", "model", "settings"),
    [
        ("all:4", None, MODERN, SPLIT | {"num_accumulation_steps": 2, "precision": "bfloat16"}),
        ("all:3", None, {}, SPLIT | {"train_batch_size": 12}),
        ("b:2,m:2", "sequence_parallel", PRE_NORM, SPLIT | {"recompute": True, "objective": "tagging"}),
        ("b:2,m:2", "context_parallel", LOCAL, {"split_optimizer_state": True, "next_sentence": False}),
        ("b:2,m:2", "context_parallel", {"embedding_size": 16}, SPLIT | {"objective": "electra"}),
        ("all:2", "seq:all", {"max_position_embeddings": 1088}, LONG),
        ("all:16", "heads", {}, {"precision": "bfloat16", "objective": "classification"}),
    ],
)
def test_bytes_are_those_of_the_pjrt_program(mesh, layout, model, settings):
    from mtf_bert.trainer.dry_run import portable_step
    from tests.support.lowered import bytes_sent_by

    workload, plan = small_job(model, settings | {"platform": "gpu"}), make_plan(mesh, layout)
    counted = bytes_sent_by(portable_step(workload, plan).written.program.text, workload.num_accumulation_steps)
    assert estimate(workload, plan, GPU).bytes_sent == pytest.approx(counted, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("cores", "layout"), [(2, "data_parallel"), (16, "heads")])
def test_bytes_are_those_of_the_tpu_program(cores, layout):
    from tests.support.lowered import bytes_summed_on_a_tpu

    settings = {"max_seq_length": 16, "max_predictions_per_seq": 5, "precision": "bfloat16"}
    workload = make_workload(config=SMALL.replace(num_blocks=1), split_optimizer_state=True, **settings)
    plan = make_plan(f"all:{cores}", layout)
    planned = estimate(workload, plan, find_machine(f"v3-{cores}")[0])
    assert planned.bytes_sent == pytest.approx(bytes_summed_on_a_tpu(workload, plan), rel=0.02)


@pytest.mark.parametrize("mesh", ["all:1", "all:7"])
def test_bert_base_has_its_published_size_however_it_is_padded(mesh):
    result = estimate(BASE, make_plan(mesh, "megatron"), GPU)
    assert (result.encoder_parameters, result.parameters) == (109_482_240, 110_106_428)


def test_data_parallel_sends_each_gradient_round_a_ring_once_however_it_accumulates():
    result = estimate(replace(BASE, num_accumulation_steps=2), make_plan("all:8", None), GPU)
    assert result.bytes_sent == pytest.approx(2 * 7 / 8 * 4 * result.parameters, rel=1e-6)


def test_processors_on_one_device_hold_each_slice_once():
    def weights(mesh, layout, devices):
        return estimate(BASE, make_plan(mesh, layout), replace(GPU, devices=devices)).memory.weights

    whole = 4 * 110_106_428
    assert weights("all:4", "data_parallel", 1) == weights("all:4", "data_parallel", 4) == whole
    assert weights("b:2,m:2", None, 1) == weights("b:2,m:2", None, 2) == whole
    assert weights("b:2,m:2", None, 4) == pytest.approx(whole / 2, rel=0.03)


def test_split_state_is_a_share_of_the_whole():
    plan, gpus = make_plan("all:8", None), replace(GPU, devices=8)
    result = estimate(replace(BASE, split_optimizer_state=True), plan, gpus)
    assert result.memory.optimizer == pytest.approx(2 * 4 * result.parameters / 8, rel=0.02)


def on_gpus(mesh, layout=None, **changes):
    plan = make_plan(mesh, layout)
    return estimate(
        make_workload(**{"config": BASE.config} | changes, platform="gpu"), plan, replace(GPU, devices=plan.size)
    )


def test_split_weights_hold_a_share_and_send_half_as_much_again():
    large = BertConfig.preset("1b")
    whole, split = (on_gpus("all:8", config=large, split_weights=each) for each in (False, True))
    assert sum(split.memory[:2]) == pytest.approx(sum(whole.memory[:2]) / 8, rel=0.02)
    assert split.bytes_held < whole.bytes_held / 3
    assert split.bytes_sent == pytest.approx(1.5 * whole.bytes_sent, rel=0.05)


def long_rows(length, mesh="all:1", layout=None, pattern="global"):
    config = BertConfig.preset("modern_base", attention_pattern=pattern, max_position_embeddings=length)
    return on_gpus(mesh, layout, config=config, max_seq_length=length, train_batch_size=1, objective="tagging")


def test_long_rows_take_memory_in_step_with_their_length_and_local_ones_time_too():
    short, long = long_rows(4096), long_rows(32768)
    assert long.memory.activations == pytest.approx(8 * short.memory.activations)
    assert long.seconds > 20 * short.seconds
    assert long_rows(32768, pattern="local").seconds < 8 * long_rows(4096, pattern="local").seconds


def test_sequence_parallelism_repeats_no_activation():
    shared, repeated = (long_rows(4096, "b:1,m:4", each) for each in ("sequence_parallel", "two_dimensional"))
    assert shared.memory.activations == pytest.approx(long_rows(4096).memory.activations / 4, rel=0.01)
    assert repeated.memory.activations > 1.3 * shared.memory.activations


@pytest.mark.parametrize(
    ("precision", "workers", "is_quicker"), [("bfloat16", 1, True), ("float16", 1, False), ("bfloat16", 2, False)]
)
def test_bfloat16_instructions_count_only_where_they_are_used(precision, workers, is_quicker, monkeypatch):
    def seconds(*features):
        monkeypatch.setattr("mtf_bert.hardware.this_machine.cpu_features", lambda: {"avx512f", *features})
        machine = replace(find_machine("cpu")[0], devices=workers)
        return estimate(replace(BASE, precision=precision), make_plan(f"all:{workers}", None), machine).seconds

    assert (seconds("avx512_bf16") < seconds()) == is_quicker
