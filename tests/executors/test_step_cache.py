"""A later launch finds its program without writing it, and never finds another's."""

import dataclasses
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_equal

from mtf_bert import BertConfig, pretrain
from mtf_bert.backends.backend import Backend
from mtf_bert.config.declare import declared
from mtf_bert.config.target import Target
from mtf_bert.config.training import OptimizerSettings
from mtf_bert.executors import portable_step, session_step
from mtf_bert.executors.step_cache import cached_step
from mtf_bert.graph.task_graph import Batching
from mtf_bert.layout.plan import make_plan
from mtf_bert.objectives.masked_lm import MaskedLM
from mtf_bert.xla import fingerprint
from tests.support.processes import needs_jax
from tests.support.programs import make_program
from tests.support.samples import ROOT, saved
from tests.support.settings import TaskSettings


@pytest.fixture(autouse=True)
def _with_no_cached_step_after_a_patch():
    """These tests patch in order to see that the cache is used."""


@pytest.fixture(autouse=True)
def _with_an_empty_cache(monkeypatch):
    monkeypatch.setenv("MTF_BERT_CACHE", "cache")
    monkeypatch.setattr(fingerprint, "STARTED_NS", time.time_ns())


def with_another(holder, name):
    changed = dataclasses.replace(holder) if isinstance(holder, OptimizerSettings) else holder.replace()
    object.__setattr__(changed, name, "another")
    return changed


def test_any_change_of_a_setting_or_a_shape_writes_a_new_program(monkeypatch):
    write = Mock(return_value="a program")
    usual, rows = make_program(Backend(make_plan("all:1", ""), []), "run"), np.zeros((8, 24), np.int32)

    def is_written(rows=rows, target=Target("cpu"), is_training=True, **changes):  # noqa: B008
        write.reset_mock()
        definition = dataclasses.replace(usual, **changes).step(is_training)
        assert cached_step(write, definition, {"input_ids": rows}, target) == "a program"
        return write.called

    def recipe(**changes):
        return {"recipe": dataclasses.replace(usual.recipe, **changes)}

    assert is_written() and not is_written() and not is_written(folder="elsewhere")
    changes = [
        *(recipe(settings=with_another(usual.recipe.settings, name)) for name in declared(OptimizerSettings)),
        *({"config": with_another(usual.config, name)} for name in declared(BertConfig)),
        *(recipe(**{name: 3}) for name in ("peak_rate", "num_train_steps", "num_warmup_steps", "num_blocks")),
        *({"backend": Backend(make_plan("all:2", layout), [])} for layout in ("batch:all", "num_heads:all")),
        *({"batching": each} for each in (Batching(2), Batching(1, (5, 3)))),
        *({"rows": each} for each in (rows[:4], rows[:, :8], rows.astype(np.float32))),
        *({"target": each} for each in (Target("gpu"), Target("gpu", True))),
        {"task": MaskedLM.of({"next_sentence": False})},
        {"seed": 1},
        {"precision": "bfloat16"},
        {"recompute": True},
        {"is_training": False},
    ]
    assert [each for each in changes if not is_written(**each)] == []
    monkeypatch.setenv("TF_XLA_FLAGS", "--another")
    assert is_written()
    monkeypatch.setenv("XLA_FLAGS", "flags.txt")
    for flag in ("--one", "--other"):
        Path("flags.txt").write_text(flag)
        assert is_written()

    class UsersOwn(MaskedLM):
        pass

    assert is_written(task=UsersOwn.of({})) and is_written(task=UsersOwn.of({}))


def test_a_tasks_settings_count_and_its_paths_do_not():
    def of(**settings):
        return fingerprint.fingerprint(TaskSettings(**settings))

    assert of() == of(train_file="elsewhere.csv") is not None
    assert len({of(), of(similarity_scale=3), of(class_weights=("1", "2"))}) == 3


def test_a_users_own_code_has_no_fingerprint():
    assert fingerprint.fingerprint(MaskedLM.of({})) and not fingerprint.fingerprint([{"scorer": with_another}])


def test_any_edit_of_the_source_changes_the_fingerprint():
    def printed(before=""):
        code = f"import mtf_bert; {before}from mtf_bert.xla.fingerprint import fingerprint; print(fingerprint(1))"
        return subprocess.run([sys.executable, "-B", "-c", code], capture_output=True, text=True, check=True).stdout

    shutil.copytree(ROOT / "mtf_bert", "mtf_bert", ignore=shutil.ignore_patterns("__pycache__"))
    first, edited = printed(), Path("mtf_bert/ops/softmax.py")
    assert printed() == first != "None\n"
    edited.write_text(edited.read_text().replace("e", "f", 1))
    assert printed() not in (first, "None\n")
    assert printed(f"import time; time.sleep(0.05); open({str(edited)!r}, 'a').write('#'); ") == "None\n"


@needs_jax
@pytest.mark.slow
def test_a_second_launch_writes_and_compiles_nothing_and_repeats_bit_for_bit(inputs, monkeypatch):
    settings = inputs | {"platform": "cpu", "mesh_shape": "b:2,m:2"}
    first = pretrain(**settings)
    monkeypatch.setattr(portable_step, "write_step", None)
    monkeypatch.setattr("mtf_bert.xla.jax_internals.Compiler.compile", None)
    second = pretrain(**settings)
    assert_equal((saved(first), first.metrics), (saved(second), second.metrics))


def test_a_second_launch_in_a_session_builds_nothing_and_repeats_bit_for_bit(inputs, monkeypatch):
    settings = inputs | {"mesh_shape": "b:2,m:2"}
    first = pretrain(**settings)
    monkeypatch.setattr(session_step, "TrainingStep", None)
    second = pretrain(**settings)
    assert_equal((saved(first), first.metrics), (saved(second), second.metrics))
    with pytest.raises(TypeError, match="NoneType"):
        pretrain(**settings, xla=True)
