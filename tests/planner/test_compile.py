"""`mtf-bert plan --compile`. JAX's TPU lookup is replaced, so that nothing asks a cloud what it runs on."""

import json
import os

import pytest

from mtf_bert.cli.main import mtf_bert as command
from mtf_bert.hardware.machines import find_machine, this_cpu, tpu_topology
from mtf_bert.xla.default_platform import has_gpu_plugin

ahead_of_time = pytest.importorskip("mtf_bert.xla.ahead_of_time")


def error_of(flags, capsys):
    assert command(["plan", "--compile", *flags.split()]) == 1
    return capsys.readouterr().err


@pytest.mark.slow
def test_the_compilers_figure_is_that_of_the_planned_step(capsys):
    flags = "--model tiny --mesh_shape all:4 --layout data_parallel --split_weights --train_batch_size 16"
    assert command(["plan", "--compile", "--json", *flags.split()]) == 0
    report = json.loads(capsys.readouterr().out)
    state = report["memory"]["weights"] + report["memory"]["optimizer"]
    assert report["compiled_memory"]["arguments"] == pytest.approx(state, rel=0.01)
    assert state < 0.3 * 12 * report["parameters"]
    assert report["memory_bytes"] == pytest.approx(report["compiled_memory_bytes"], rel=0.25)


def test_a_result_counts_unless_it_is_written_over_an_argument():
    def arguments(donation):
        vector = "tensor<1000xf32>"
        body = f"%y = stablehlo.negate %x : {vector}\n return %y : {vector}"
        text = f"module {{ func.func public @main(%x: {vector} {donation}) -> {vector} {{ {body} }} }}"
        return ahead_of_time.compile_ahead(text, ahead_of_time.target_devices(this_cpu(), 2), "cpu").arguments

    assert (arguments(""), arguments("{tf.aliasing_output = 0 : i32}")) == (8000, 4000)


@pytest.mark.parametrize(
    ("name", "topology", "host"),
    [
        ("v6e-1", "v6e:1x1", (1, 1, 1)),
        ("v6e-8", "v6e:2x4", (2, 2, 1)),
        ("v5e-256", "v5e:16x16", (2, 2, 1)),
        ("v5p-8", "v5p:2x2x1", (2, 2, 1)),
        ("v4-256", "v4:4x4x8", (2, 2, 1)),
    ],
)
def test_a_tpu_is_described_by_its_usual_shape(name, topology, host):
    assert tpu_topology(find_machine(name)[0]) == (topology, host)


def test_a_tpu_needs_libtpu_which_is_told_to_ask_no_server(monkeypatch, capsys):
    seen = []

    def without_libtpu(name, platform, **_):
        seen.append((name, platform, os.environ.get("TPU_SKIP_MDS_QUERY")))
        raise RuntimeError("JAX TPU support not installed")

    monkeypatch.delenv("TPU_SKIP_MDS_QUERY", raising=False)
    monkeypatch.setattr(ahead_of_time.topologies, "get_topology_desc", without_libtpu)
    assert "pip install '.[tpu]'" in error_of("--accelerator v6e-16", capsys)
    assert "power of two" in error_of("--accelerator v6e-12", capsys)
    assert seen == [("v6e:4x4", "tpu", "1")]


def test_a_gpu_needs_the_plugin_and_a_description(monkeypatch, capsys):
    seen = []

    def without_plugin(name, platform, target_config, topology):
        seen.append((platform, topology, "major: 9" in target_config))
        raise RuntimeError("no such backend")

    monkeypatch.setattr(ahead_of_time.topologies, "get_topology_desc", without_plugin)
    monkeypatch.setattr(ahead_of_time.jax_internals, "register_plugins", lambda: None)
    assert "pip install '.[gpu]'" in error_of("--accelerator h200-16", capsys)
    assert "no description of the L4" in error_of("--accelerator l4", capsys)
    assert seen == [("cuda", "1x2x8", True)]


@pytest.mark.slow
@pytest.mark.skipif(not has_gpu_plugin(), reason="needs JAX's CUDA plugin")
@pytest.mark.parametrize(("flags", "is_fused"), [("", True), ("--deterministic", False)])
def test_a_step_compiles_for_gpus_that_are_not_here(flags, is_fused, capsys):
    flags += " --model tiny --accelerator h100-2 --precision bfloat16"
    assert command(["plan", "--compile", "--json", *flags.split()]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["fused_attention"] == is_fused
    assert report["compiled_moved"]["exchanges"] > 2 * report["parameters"]
