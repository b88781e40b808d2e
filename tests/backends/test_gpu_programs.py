"""Programs that are written for a GPU, run on CPU devices with plain attention in cuDNN's place."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

pytest.importorskip("jax")

from mtf_bert import finetune, load, pretrain
from mtf_bert.backends import pjrt
from mtf_bert.compat import mtf
from mtf_bert.config.target import Target
from mtf_bert.ops.fused_attention import fused_attention, key_order
from mtf_bert.ops.random import RandomStream
from mtf_bert.xla import jax_internals
from tests.support.cudnn import calls_in, without_cudnn
from tests.support.meshes import on_pjrt, tensor
from tests.support.models import MODERN
from tests.support.recipes import RELATIVE, assert_same
from tests.support.samples import logged, saved, write_config

slow = pytest.mark.slow
WIDE_HEADS = {"num_attention_heads": 4, "num_hidden_layers": 2, "hidden_dropout_prob": 0.1}


class StandIn:
    """In float32, which cuDNN itself does not take, so that losses can be held to one device's."""

    def __init__(self):
        self.fault, self.calls, self.fuses_float32 = None, [], True

    def of(self, platform, precision, deterministic):
        return Target.of("gpu", "bfloat16" if self.fuses_float32 else precision, deterministic)


@pytest.fixture
def gpu(monkeypatch):
    stand_in, working = StandIn(), jax_internals.Compiler.compile

    def compile_plainly(self, text):
        stand_in.calls.append({each.target.removeprefix("__cudnn$fmha") for each in calls_in(text)})
        return working(self, without_cudnn(text, stand_in.fault))

    monkeypatch.setenv("MTF_BERT_CACHE", "")
    monkeypatch.setattr(pjrt, "Target", stand_in)
    monkeypatch.setattr(jax_internals.Compiler, "compile", compile_plainly)
    return stand_in


def settings_of(inputs, **config):
    return inputs | {"bert_config_file": write_config("config.json", **WIDE_HEADS | config), "num_train_steps": 4}


def assert_same_weights(run, expected):
    found = saved(run)
    for name, values in saved(expected).items():
        if "key/bias" not in name:  # its gradient is rounding noise, which Adam scales up
            assert_allclose(found[name], values, atol=2e-4, strict=True, err_msg=name)


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({}, {"mesh_shape": "b:2,m:2"}),
        pytest.param(RELATIVE, {"mesh_shape": "b:2,m:3", "num_accumulation_steps": 2}, marks=slow),
        pytest.param({}, {"mesh_shape": "all:2", "split_weights": True, "recompute": True}, marks=slow),
        pytest.param({"use_bias": False}, {"mesh_shape": "s:2", "layout": "seq:s,num_heads:s"}, marks=slow),
        pytest.param(
            MODERN | {"attention_pattern": "local,global", "attention_window": 8}, {"mesh_shape": "all:2"}, marks=slow
        ),
    ],
)
def test_packed_rows_give_one_devices_losses(inputs, gpu, config, options):
    settings = settings_of(inputs, **config)
    run, expected = pretrain(**settings, **options, platform="cpu"), pretrain(**settings)
    assert {"ScaleBiasSoftmax", "ScaleBiasSoftmaxBackward"} in gpu.calls
    assert_same(run, expected)
    assert_same_weights(run, expected)


@slow
@pytest.mark.parametrize("pack", [True, False])
def test_every_head_gives_one_devices_results(all_tasks, gpu, pack):
    settings = all_tasks | {"bert_config_file": write_config("config.json", **WIDE_HEADS), "pack": pack}
    settings = {name: value for name, value in settings.items() if name != "num_train_epochs"} | {"num_train_steps": 6}
    run, expected = finetune(**settings, platform="cpu", mesh_shape="b:2,m:2"), finetune(**settings)
    assert pack or {"Softmax", "SoftmaxBackward"} in gpu.calls
    assert_allclose(logged(run), logged(expected), atol=1e-4, rtol=0)
    assert run.metrics == pytest.approx(expected.metrics, abs=1e-3)
    texts = ["w1 w2x " * 9, "w5"]
    with load(expected.output_dir) as plain, load(expected.output_dir, platform="cpu") as fused:
        assert_allclose(fused.encode(texts).pooled_output, plain.encode(texts).pooled_output, atol=1e-4)


@slow
def test_long_rows_attend_in_blocks_and_across_a_split_sequence(inputs, gpu):
    config = MODERN | {"attention_pattern": "local,global", "attention_window": 16, "max_position_embeddings": 256}
    settings = {name: x for name, x in settings_of(inputs, **config).items() if name != "input_train_files"}
    records = Path(inputs["input_train_files"])
    settings |= {"corpus": records.with_name("corpus.txt"), "vocab_file": records.with_name("vocab.txt")}
    settings |= {"max_seq_length": 256, "train_batch_size": 2, "mode": "train"}
    assert_same(pretrain(**settings, platform="cpu", mesh_shape="s:2", layout="seq:s"), pretrain(**settings))
    assert {"ScaleBiasSoftmax", "ScaleBiasSoftmaxBackward"} in gpu.calls


@slow
def test_a_kernel_that_disagrees_is_never_trained_on(inputs, gpu, capsys):
    gpu.fault, settings = "scale", settings_of(inputs)
    run = pretrain(**settings, platform="cpu")
    assert capsys.readouterr().err.count("failed its check") == 1
    assert_same(run, pretrain(**settings))


@slow
def test_deterministic_keeps_our_own_masks_and_bfloat16_learns_with_the_kernels(inputs, gpu):
    settings = settings_of(inputs, attention_probs_dropout_prob=0.1) | {"mode": "train"}
    expected = pretrain(**settings)
    assert_same(pretrain(**settings, platform="cpu", deterministic=True), expected)
    assert not any(gpu.calls)
    gpu.fuses_float32 = False
    run = pretrain(**settings, platform="cpu", precision="bfloat16")
    assert {"ScaleBiasSoftmaxDropout", "ScaleBiasSoftmaxDropoutBackward"} in gpu.calls
    assert_allclose(logged(run), logged(expected), atol=0.15)


def test_masks_differ_between_devices_and_steps_and_the_gradient_uses_them(gpu):
    """With equal scores and one-hot values, the output shows the mask. The stand-in's own never changes."""
    lengths, size = np.array([16, 16, 11, 11]), 16
    mask = np.arange(size) < lengths[:, None]

    def build(mesh):
        def states(values, length):
            return tensor(mesh, np.broadcast_to(values, (4, 2, size, size)), f"batch num_heads {length} width")

        queries, keys, values = states(0.0, "seq"), states(0.0, "memory_seq"), states(np.eye(size), "memory_seq")
        numbers = tensor(mesh, np.arange(4 * size).reshape(4, size), "batch memory_seq")
        seeds = RandomStream.of_global_step(mesh, 0).key("order")
        order = key_order(tensor(mesh, mask * 1.0, "batch memory_seq"), numbers, queries.shape.dims[1:3], *seeds)
        output = fused_attention(queries, keys, values, order, None, 0.5, 3)
        (gradient,) = mtf.gradients([output], [values], [states(np.eye(size), "seq")])
        return {"output": output, "gradient": gradient}

    first, second, again = on_pjrt(build, "b:4,h:2", "batch:b,num_heads:h", Target("gpu", True), steps=[0, 1, 0])
    kept = [each["output"] > 0 for each in (first, second)]
    assert len({each.tobytes() for each in np.reshape(kept, (-1, size, size))}) == 2 * 4 * 2
    assert not kept[0][2:, ..., 11:].any() and kept[0][:2].mean() == pytest.approx(0.5, abs=0.1)
    assert_allclose(first["output"], kept[0] * 2 / lengths[:, None, None, None], rtol=1e-5)
    assert_allclose(first["gradient"], first["output"].swapaxes(-1, -2), rtol=1e-5)
    assert_array_equal(again["output"], first["output"])
