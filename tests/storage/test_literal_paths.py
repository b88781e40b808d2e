"""No path is taken for a pattern. Each odd folder has a sibling that its name would match."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from mtf_bert import UserError, load, pretrain
from mtf_bert.cli.main import mtf_bert
from mtf_bert.storage import files
from mtf_bert.weights.bundle import write_checkpoint
from mtf_bert.weights.checkpoint import checkpoint_weights
from mtf_bert.weights.source import Stored
from tests.support.processes import needs_jax
from tests.support.samples import copy_as_of_step_3, logged

_ODD_AND_MATCHED = {"[1]": "1", "*": "xy", "?": "q", "[a-c]": "b", "\\z": "z", "[": "[", "] é": "] é", "{a}%s": "a"}
_NAMES = st.lists(st.sampled_from(list(_ODD_AND_MATCHED)), min_size=1, max_size=3)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@given(_NAMES, st.booleans())
def test_a_checkpoint_and_a_pattern_under_any_name(parts, is_file_odd):
    root, matched = tempfile.mkdtemp(dir="."), "".join(map(_ODD_AND_MATCHED.get, parts))
    for value, name in enumerate([matched, "".join(parts)]):
        (folder := Path(root, name).absolute()).mkdir(exist_ok=True)
        prefix = str(folder / (name if is_file_odd else "model"))
        write_checkpoint(prefix, {"w": Stored((), np.float32(value).__array__)})
    assert checkpoint_weights(prefix)["w"].read() == 1
    assert files.match([f"{folder}/*.index"], "corpus") == [f"{prefix}.index"]


@pytest.mark.parametrize(
    "backend",
    [
        {},
        pytest.param({"simulate_tpu": True, "mesh_shape": "all:2"}, marks=pytest.mark.slow),
        pytest.param({"platform": "cpu"}, marks=[pytest.mark.slow, needs_jax]),
    ],
    ids=str,
)
def test_a_run_resumes_and_prunes_beside_a_sibling_that_does_not_change(inputs, one_device, backend):
    before = contents(shutil.copytree(one_device.output_dir, "exp1"))
    records = shutil.copytree(inputs["input_train_files"], "[2026] records")
    folder = copy_as_of_step_3(one_device, "exp[1]")
    options = {"keep_checkpoint_max": 1, "save_checkpoints_steps": 2, "best_metric": "masked_lm_loss"}
    run = pretrain(output_dir=folder, input_train_files=records, **options, **backend)
    assert_allclose(logged(run), logged(one_device), atol=1e-4, rtol=0)
    assert run.metrics == pytest.approx(one_device.metrics, abs=1e-4)
    assert sorted(path.name for path in Path(folder).glob("*.index")) == ["best.ckpt-6.index", "model.ckpt-6.index"]
    assert contents("exp1") == before


@pytest.mark.slow
def test_shipping_under_an_odd_folder(one_device):
    shutil.copytree(one_device.output_dir, "[2026] bert/run")
    assert mtf_bert(["export", "[2026] bert/run", "[2026] bert/saved*"]) == 0
    assert mtf_bert(["convert", "[2026] bert/run", "[2026] bert/google?", "--to=google"]) == 0
    with load("[2026] bert/google?") as found, load(one_device.output_dir) as expected:
        assert_allclose(found.encode("w1").pooled_output, expected.encode("w1").pooled_output, atol=1e-6)


@pytest.mark.parametrize("settings", [{"output_dir": "ram://exp[1]"}, {"output_dir": "a*", "workers": "127.0.0.1:1"}])
def test_where_no_link_can_stand_in_it_is_refused_first(settings):
    with pytest.raises(UserError, match="for a pattern"):
        pretrain(**settings)
    assert not files.exists(settings["output_dir"])
