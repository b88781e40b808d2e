"""`--split_weights` stores slices, exchanges them a block at a time, and changes no answer."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mtf_bert import finetune, pretrain
from mtf_bert.config.weight_record import Place, Role, Weight
from mtf_bert.layout.plan import make_plan
from mtf_bert.xla import tuning
from tests.backends.test_pjrt import compiled  # noqa: F401
from tests.support.meshes import working_bytes
from tests.support.processes import needs_jax
from tests.support.recipes import DROPOUT, assert_same, settings_for
from tests.support.samples import copy_as_of_step_3, logged, placement, saved, write_config

slow = pytest.mark.slow
SPLIT = {"split_weights": True, "mesh_shape": "all:2"}
PJRT = SPLIT | {"platform": "cpu"}
ACCUMULATED = {"num_accumulation_steps": 2}


@pytest.mark.parametrize(
    ("layout", "name", "shape", "axis"),
    [
        ("batch:b", "kernel", {"hidden": 8, "intermediate": 32}, 0),
        ("batch:b", "table", {"vocab": 1013, "hidden": 8}, 1),
        ("batch:b", "kernel", {"hidden": 6, "intermediate": 10}, 1),
        ("batch:b,intermediate:m", "kernel", {"hidden": 6, "intermediate": 32}, 0),
        ("batch:b", "bias", {"num_heads": 4, "attention_head": 8}, None),
        ("batch:b", "scale", {"hidden": 8}, None),
        ("batch:b,experts:b", "kernel", {"experts": 4, "hidden": 8}, None),
        ("intermediate:m", "kernel", {"hidden": 8, "intermediate": 32}, None),
    ],
)
def test_which_axis_is_split(layout, name, shape, axis):
    role = {"kernel": Role.MATRIX, "table": Role.TABLE, "bias": Role.BIAS, "scale": Role.NORM}[name]
    assert make_plan("b:4,m:2", layout).axis_for_weight(Weight(name, role, Place(), tuple(shape.items()))) == axis


def test_checkpoints_move_both_ways_and_placement_gives_the_slices(one_device):
    folder = copy_as_of_step_3(one_device, "run")
    run = pretrain(output_dir=folder, **SPLIT, save_checkpoints_steps=1)
    assert_same(run, one_device)
    for name, expected in saved(one_device).items():
        assert (saved(run)[name].shape, saved(run)[name].dtype) == (expected.shape, expected.dtype)
        assert_allclose(saved(run)[name], expected, atol=1e-4)
    slices = {name: each["slice_shape"] for name, each in placement(run)["variables"].items()}
    assert slices["bert/embeddings/word_embeddings"] == [1013, 16]
    assert slices["bert/encoder/block_0/attention/query/kernel"] == [16, 8, 4]

    Path(folder, "checkpoint").write_text('model_checkpoint_path: "model.ckpt-4"\n')
    assert_allclose(logged(pretrain(output_dir=folder, mode="train")), logged(one_device), atol=1e-4, rtol=0)


@slow
@pytest.mark.parametrize("backend", [{}, pytest.param({"platform": "cpu"}, marks=needs_jax)], ids=["local", "pjrt"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("adam", {"recompute": True, **ACCUMULATED}),
        ("adam", {"mesh_shape": "all:3", "optimizer": "muon"}),  # nothing divides, so slices are padded
        ("electra_lamb_span", {"mesh_shape": "b:2,m:2", "split_optimizer_state": True}),
        ("experts_adafactor_mixed", {"mesh_shape": "all:3", **ACCUMULATED}),
        ("experts", {"layout": "batch:all,experts:all", "recompute": True, "freeze": ("block_0",)}),
        ("adam", {"mesh_shape": "b:2,s:2", "layout": "batch:b,seq:s"}),
    ],
    ids=["thrifty", "muon", "electra", "adafactor", "experts", "seq"],
)
def test_it_gives_one_devices_losses_with_dropout(inputs, name, options, backend):
    settings = settings_for(inputs, name, **DROPOUT, num_hidden_layers=2) | {"train_batch_size": 12}
    settings |= {key: options[key] for key in ("optimizer", "freeze") if key in options}
    assert_same(pretrain(**settings | SPLIT | options | backend), pretrain(**settings))


@slow
@pytest.mark.parametrize("backend", [{"xla": True}, {"simulate_tpu": True, "mesh_shape": "b:4,m:2"}], ids=str)
def test_on_other_backends(inputs, one_device, backend):
    assert_same(pretrain(**inputs | SPLIT | backend), one_device)


@slow
@needs_jax
def test_every_head_from_a_warm_start(all_tasks, finetuned):
    settings = all_tasks | {"init_checkpoint": finetuned.output_dir, "num_train_steps": 10, "learning_rate": 1e-4}
    found, expected = finetune(**settings, **PJRT), finetune(**settings)
    assert_allclose(logged(found), logged(expected), atol=1e-4, rtol=0)
    assert found.metrics == pytest.approx(expected.metrics, abs=1e-3)


@slow
@needs_jax
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_a_block_travels_as_one_buffer_of_16_bits(inputs, precision, compiled):  # noqa: F811
    settings = inputs | {"bert_config_file": write_config("config.json", num_hidden_layers=3), "mode": "train"}
    found, expected = (pretrain(**settings | PJRT, precision=precision), pretrain(**settings))
    assert 1e-4 < np.abs(np.subtract(logged(found), logged(expected))).max() < 0.1
    block, text = 4 * 32 * 32 + 2 * 32 * 40, compiled[0].text
    gathered = re.findall(r"all_gather.*-> tensor<(\w+)>", text)
    assert gathered.count(f"2x{block // 2}x{precision.replace('loat', '')}") == 5  # the last block is kept
    assert len(re.findall(rf"\(tensor<2x{block // 2}xf32>\) -> tensor<1x{block // 2}xf32>", text)) == 3


@slow
@needs_jax
@pytest.mark.parametrize(
    "options", [{}, {"recompute": True}, ACCUMULATED, {"optimizer": "muon"}, {"mode": "eval"}], ids=str
)
def test_the_compiler_holds_few_blocks_at_once(inputs, options, compiled, monkeypatch):  # noqa: F811
    monkeypatch.setattr(tuning, "BUCKET_BYTES", 1 << 21)
    config = write_config("config.json", num_hidden_layers=8, hidden_size=256, intermediate_size=1024)
    settings = inputs | PJRT | {"bert_config_file": config, "num_train_steps": 1, "mesh_shape": "all:8"}
    settings |= {"max_seq_length": 24, "train_batch_size": 8 * options.get("num_accumulation_steps", 1)}
    is_evaluated = options.get("mode") == "eval"
    run = pretrain(**settings | ({"eval_batch_size": 8} if is_evaluated else {"mode": "train", **options}))
    assert working_bytes(compiled[-1]) < 4 * placement(run)["parameters"] * (0.4 if is_evaluated else 0.9)


def test_without_a_split_batch_it_warns(one_device, capsys):
    pretrain(output_dir=copy_as_of_step_3(one_device, "run"), split_weights=True, mode="eval", max_eval_steps=1)
    assert "--split_weights has no effect" in capsys.readouterr().err
