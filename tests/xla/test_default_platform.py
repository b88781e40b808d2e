"""With a GPU in sight, a command takes --platform gpu unasked. A script stands in for the driver."""

import os
from pathlib import Path

import pytest

from mtf_bert import UserError, load, pretrain
from mtf_bert.config.mesh import LayoutSettings, MeshSettings
from mtf_bert.hardware import this_machine
from mtf_bert.layout.backend_choice import backend_name
from mtf_bert.xla import processors
from mtf_bert.xla.default_platform import default_platform
from tests.support.processes import needs_jax

pytestmark = needs_jax
DRIVER = """#!/bin/sh
case "$1" in
  *name) printf 'GPU-aa, NVIDIA H100 80GB HBM3\\nGPU-bb, NVIDIA H100 80GB HBM3\\n';;
  *) printf 'GPU-aa\\nGPU-bb\\n';;
esac
"""


@pytest.fixture(autouse=True)
def _two_gpus(tmp_path, monkeypatch):
    (driver := tmp_path / "nvidia-smi").write_text(DRIVER)
    driver.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    this_machine.visible_gpus.cache_clear()
    yield
    this_machine.visible_gpus.cache_clear()


@pytest.fixture(params=["jax_cuda12_plugin"])
def plugin(request, monkeypatch):
    Path("site", request.param).mkdir(parents=True)
    monkeypatch.syspath_prepend(Path("site").resolve())


@pytest.mark.parametrize("plugin", ["jax_cuda12_plugin", "jax_cuda13_plugin"], indirect=True)
def test_it_is_taken_and_said_apart_from_any_results(plugin, capsys):
    assert default_platform(MeshSettings()) == default_platform(LayoutSettings(mesh_shape="all:2")) == "gpu"
    screen = capsys.readouterr()
    assert "using 2 x NVIDIA H100 80GB HBM3" in screen.err and not screen.out


@pytest.mark.parametrize(("visible", "count"), [("", 0), ("-1", 0), ("1", 1), ("GPU-b", 1), ("0,-1,1", 1), ("1,0", 2)])
def test_only_visible_gpus_count(plugin, monkeypatch, visible, count):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert len(this_machine.gpu_names()) == count
    assert default_platform(MeshSettings()) == ("gpu" if count else None)


@pytest.mark.parametrize("flags", [{"platform": "cpu"}, {"simulate_tpu": True}])
def test_a_named_backend_wins(plugin, flags, capsys):
    assert default_platform(MeshSettings(**flags)) is None
    assert not capsys.readouterr().err


def test_jax_platforms_can_rule_it_out_and_one_process_needs_no_platform(plugin, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert default_platform(MeshSettings()) is None and backend_name(MeshSettings(process_count=1)) == "local"


@pytest.mark.parametrize(("name", "value"), [("_PLUGINS", ["no_such_plugin"]), ("_OLDEST", {"tensorflow": (9, 0)})])
def test_a_gpu_that_cannot_be_used_is_named_with_the_fix(plugin, monkeypatch, capsys, name, value):
    monkeypatch.setattr(f"mtf_bert.xla.default_platform.{name}", value)
    assert default_platform(MeshSettings()) is None
    assert "pip install '.[gpu]'" in capsys.readouterr().err


def test_a_mesh_may_outnumber_the_gpus_only_across_machines(plugin, capsys):
    assert default_platform(MeshSettings(mesh_shape="all:4")) is None
    assert "Leave out --mesh_shape" in capsys.readouterr().err
    joined = {"process_count": 2, "process_index": 1, "coordinator": "localhost:1"}
    assert default_platform(MeshSettings(mesh_shape="all:4", **joined)) == "gpu"


def test_training_and_loading_both_open_it(one_device, inputs, plugin, monkeypatch):
    def refuse(self, platform, cpu_devices):
        raise UserError(f"opened {platform}")

    monkeypatch.setattr(processors.Processors, "__init__", refuse)
    with pytest.raises(UserError, match="opened gpu"):
        pretrain(**inputs)
    with pytest.raises(UserError, match="opened gpu"):
        load(one_device.output_dir)
