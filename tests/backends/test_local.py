import pytest
from numpy.testing import assert_allclose

from mtf_bert import pretrain
from mtf_bert.backends import local
from mtf_bert.compat import tf2
from mtf_bert.config.mesh import MeshSettings
from tests.support.samples import logged, placement


@pytest.mark.parametrize(
    ("mesh_shape", "expected"), [(None, [0, 1, 2, 3]), ("b:4,m:2", [0, 0, 1, 1, 2, 2, 3, 3]), ("all:2", [0, 1])]
)
def test_processors_spread_over_the_visible_gpus(mesh_shape, expected, monkeypatch):
    gpus = [tf2.config.PhysicalDevice(f"/physical_device:GPU:{n}", "GPU") for n in range(4)]
    monkeypatch.setattr(tf2.config, "get_visible_devices", lambda kind: gpus)
    monkeypatch.setattr(tf2.config, "get_logical_device_configuration", lambda device: None)
    backend = local.open_local(MeshSettings(mesh_shape=mesh_shape))
    assert backend.processor_devices() == [f"/device:GPU:{n}" for n in expected]
    assert backend.session_config().gpu_options.allow_growth


@pytest.mark.slow
def test_virtual_devices_match_one_device(inputs, one_device, monkeypatch):
    monkeypatch.setattr(tf2.config, "get_logical_device_configuration", lambda device: [None] * 4)
    run = pretrain(**inputs, mesh_shape="b:2,m:4", mode="train")
    assert len(set(placement(run)["devices"])) == 4
    assert_allclose(logged(run), logged(one_device), atol=1e-4, rtol=0)


def test_a_missing_accelerator_is_pointed_out(monkeypatch, capsys):
    monkeypatch.setattr(local, "local_devices", lambda: ["/device:CPU:0"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    local.open_local(MeshSettings())
    assert "a GPU was expected" in capsys.readouterr().err
