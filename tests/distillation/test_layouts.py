"""The layout, the backend and the accumulation never change a student's losses, and a resume repeats them exactly."""

import contextlib
import functools
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mtf_bert
from mtf_bert import UserError
from mtf_bert.distillation import training
from tests.support.distillation import lesson_settings, write_teacher
from tests.support.processes import needs_jax
from tests.support.retrieval import write_rows
from tests.support.samples import copy_as_of_step_3, logged, saved

LESSONS = ("classifier", "tagger", "reader", "embedder", "projection", "reranker", "reranker_to_embedder")
ACCUMULATED = {"mesh_shape": "b:2,m:2", "num_accumulation_steps": 2}
ALONG_THE_ROW = {"mesh_shape": "s:2,h:2", "layout": "seq:s,hidden:h"}
TWO_PROCESSES = {"mesh_shape": "b:2,m:2", "platform": "cpu", "process_count": 2, "split_weights": True}
TPU = {"mesh_shape": "b:2,m:2", "simulate_tpu": True, "iterations_per_loop": 1}


@pytest.fixture(scope="module")
def on_one_device(tmp_path_factory):
    @functools.cache
    def run(lesson):
        with contextlib.chdir(folder := tmp_path_factory.mktemp(lesson)):
            settings = lesson_settings(lesson)
            return folder, settings, mtf_bert.distill(**settings, output_dir="reference")

    def here(lesson):
        folder, settings, result = run(lesson)
        shutil.copytree(folder, ".", dirs_exist_ok=True)
        return settings, result

    return here


def slow(*values, marks=()):
    return pytest.param(*values, marks=[pytest.mark.slow, *marks])


def scores(run):
    return {f"{who} {x}": y for who, own in run.comparison.items() for x, y in own.items() if x != "inputs_per_second"}


@pytest.mark.parametrize(
    ("lesson", "where"),
    [
        ("classifier", ACCUMULATED),
        *(slow(lesson, ACCUMULATED) for lesson in LESSONS[1:]),
        *(slow(lesson, ALONG_THE_ROW) for lesson in ("tagger", "reader", "embedder")),
        *(slow(lesson, TWO_PROCESSES, marks=[needs_jax]) for lesson in ("tagger", "reranker_to_embedder")),
        slow("reader", TPU),
    ],
    ids=lambda each: each if isinstance(each, str) else ",".join(map(str, each.values())),
)
def test_a_student_learns_as_on_one_device(on_one_device, lesson, where):
    settings, expected = on_one_device(lesson)
    run = mtf_bert.distill(**settings, **where)
    for name in ("loss", "teacher_loss"):
        assert_allclose(logged(run, name), logged(expected, name), atol=1e-4, rtol=0)
    assert scores(run) == pytest.approx(scores(expected), abs=1e-4)


@pytest.mark.parametrize("lesson", [LESSONS[0], *map(slow, LESSONS[1:])])
def test_a_resume_is_exact_and_does_not_ask_the_teacher_again(on_one_device, lesson, monkeypatch):
    _, expected = on_one_device(lesson)
    monkeypatch.setattr(training, "forward", None)
    run = mtf_bert.distill(output_dir=copy_as_of_step_3(expected, "run"))
    assert logged(run) == logged(expected) and scores(run) == scores(expected)
    assert saved(run).keys() == saved(expected).keys()
    assert all(np.array_equal(x, saved(expected)[name]) for name, x in saved(run).items())


@pytest.mark.slow
def test_a_resume_on_another_mesh_without_the_kept_outputs_and_with_a_moved_teacher(on_one_device):
    _, expected = on_one_device("classifier")
    shutil.rmtree(Path(copy_as_of_step_3(expected, "run"), "records"))
    run = mtf_bert.distill(shutil.move("teacher", "moved"), output_dir="run", mesh_shape="all:2")
    assert_allclose(logged(run), logged(expected), atol=1e-4, rtol=0)


def test_a_resume_refuses_another_teacher(on_one_device):
    _, expected = on_one_device("classifier")
    copy_as_of_step_3(expected, "run")
    with pytest.raises(UserError, match=r"began with another teacher: it was taught by .*teacher, and .*other differs"):
        mtf_bert.distill(write_teacher("classifier", "other", seed=5), output_dir="run")
    with pytest.raises(UserError, match="teacher is gone"):
        mtf_bert.distill("./nowhere", output_dir="run")
    with pytest.raises(UserError, match="holds a run of distillation"):
        mtf_bert.finetune(output_dir="run")
    with pytest.raises(UserError, match="--keep_blocks can't change"):
        mtf_bert.distill(output_dir="run", keep_blocks=2)
    assert logged("run") == logged(expected)


@pytest.mark.slow
def test_a_resume_refuses_a_teacher_or_scores_that_changed_in_place():
    rows = [{"text": f"w{n}", "soft": [n, 0, 1]} for n in range(8)]
    settings = {"train_file": write_rows("a.jsonl", rows), "teacher_column": "soft", "num_train_steps": 1}
    mtf_bert.distill(write_teacher("classifier"), output_dir="run", **settings)
    write_rows("a.jsonl", [*rows[:-1], rows[-1] | {"soft": [1, 2, 3]}])
    with pytest.raises(UserError, match="trained on other examples"):
        mtf_bert.distill(output_dir="run", num_train_steps=2)
    shutil.rmtree("teacher")
    with pytest.raises(UserError, match="teacher has changed since"):
        mtf_bert.distill(write_teacher("classifier", seed=5), output_dir="run", num_train_steps=2)
