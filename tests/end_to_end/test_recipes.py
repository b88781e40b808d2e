"""Each part of the training recipe gives one device's losses on a split mesh, and on the simulated TPU."""

import re
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from mtf_bert import UserError, pretrain
from mtf_bert.backends import products
from tests.support.recipes import ALONE, DROPOUT, TOGETHER, assert_same, settings_for
from tests.support.samples import logged, write_config

SPLIT = {"mesh_shape": "b:2,m:2", "num_accumulation_steps": 2}


def offered_metrics(settings):
    """The job lists them before TensorFlow loads, so apart from the tasks that compute them."""
    with pytest.raises(UserError) as refusal:
        pretrain(**settings, best_metric="none")
    return set(re.search("Choose from (.*), or", str(refusal.value))[1].split(", "))


def test_on_a_split_mesh_with_accumulation(inputs):
    settings = settings_for(inputs, "electra_lamb_span")
    expected = pretrain(**settings)
    assert_same(pretrain(**settings, **SPLIT), expected)
    assert offered_metrics(settings) == set(expected.metrics)


@pytest.mark.slow
@pytest.mark.parametrize("name", TOGETHER | ALONE)
def test_on_a_split_mesh_and_the_simulated_tpu(inputs, name):
    settings = settings_for(inputs, name)
    expected = pretrain(**settings)
    assert_same(pretrain(**settings, **SPLIT), expected)
    assert_same(pretrain(**settings, **SPLIT, simulate_tpu=True), expected)
    assert offered_metrics(settings) == set(expected.metrics)


@pytest.mark.slow
@pytest.mark.parametrize("backend", [{}, {"simulate_tpu": True}])
def test_experts_on_the_batchs_axis(inputs, backend):
    settings = settings_for(inputs, "experts")
    assert_same(
        pretrain(**settings, mesh_shape="all:2", layout="batch:all,experts:all", **backend), pretrain(**settings)
    )


@pytest.mark.slow
def test_saving_memory_repeats_the_same_dropout(inputs, monkeypatch):
    config = write_config("config.json", num_hidden_layers=2, num_attention_heads=5, hidden_size=30, **DROPOUT)
    settings = inputs | {"bert_config_file": config, "num_train_steps": 3, "mode": "train"}
    thrifty = {"recompute": True, "split_optimizer_state": True, "num_accumulation_steps": 2}
    with monkeypatch.context() as patch:
        patch.setattr(products, "_FEWEST_MULTIPLICATIONS", 0)  # as in a large model
        run = pretrain(**settings, **thrifty, mesh_shape="b:2,m:3", layout="batch:b,num_heads:m")
    assert_same(run, pretrain(**settings))


@pytest.mark.slow
def test_xla_changes_no_loss(inputs, one_device):
    run = pretrain(**inputs, xla=True, profile_step=2)
    assert_same(run, one_device)
    trace = Path(run.output_dir, "trace-2.json").read_text()
    assert "_XlaRun" in trace and "Einsum" not in trace


@pytest.mark.parametrize("precision", ["float16", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_low_precision_follows_float32(inputs, one_device, precision):
    run = pretrain(**inputs, precision=precision, mode="train")
    assert_allclose(logged(run), logged(one_device), rtol=0.02)
    assert logged(run) != logged(one_device)
