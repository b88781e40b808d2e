"""Every setting has its effect or is refused: on a first launch, on a resume and on a finished run."""

import functools
import hashlib
import itertools
import os
import shutil
from pathlib import Path

import pytest

from mtf_bert import UserError, finetune, pretrain
from mtf_bert.commands.preparation import build_dataset
from mtf_bert.config.declare import declared
from mtf_bert.config.effects import Change
from mtf_bert.objectives.registry import ALL_PRETRAIN_SETTINGS
from tests.support import setting_cases
from tests.support.samples import copy_as_of_step_3, logged, saved
from tests.support.setting_cases import FINETUNING, PRETRAINING, RUNS, SAME_RESULTS, SHARED
from tests.support.settings import FinetuneSettings

CASES = [*SHARED.items(), *PRETRAINING.items(), *FINETUNING.items()]
NEED_NO_STEP = (Change.LAUNCH, Change.FREE)
NEED_A_STEP = (Change.NEXT_STEP, Change.NEXT_STEP_OR_EVAL, Change.LENGTH)
CHANGES_THE_EXAMPLES = {"long_texts", "doc_stride", "max_query_length", "random_negatives", "version_2_with_negative"}
NAMED_OTHERWISE = {"bert_config_file": "num_blocks", "vocab_file": "other_vocab", "name": "'mine'"}
NAMED_OTHERWISE |= {"task_name": "reranking", "tasks": "'two'", "text_pair_column": "has two texts"}
NAMED_OTHERWISE |= {"label_column": "which training never saw", "label_separator": "no multilabel head"}
_numbers = itertools.count()


def change_of(name, case):
    return declared(ALL_PRETRAIN_SETTINGS if case.run == "mlm" else FinetuneSettings)[name].change


def cases(is_wanted=lambda name, case: True, quick=lambda case: False):
    return pytest.mark.parametrize(
        ("name", "case"),
        [
            pytest.param(name, case, id=f"{name}-{case.run}", marks=() if quick(case) else pytest.mark.slow)
            for name, case in CASES
            if is_wanted(name, case)
        ],
    )


@pytest.fixture(scope="module")
def inputs_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("settings"))
        setting_cases.write_inputs()
        for name, corpus in (("records", "a.txt"), ("other_records", "b.txt")):
            build_dataset(corpus=corpus, vocab_file="vocab.txt", max_seq_length=24, output_dir=name, num_processes=1)
        pretrain(**RUNS["mlm"], output_dir="source")
    return folder


@pytest.fixture
def _among_the_inputs(inputs_folder, _in_a_scratch_folder, monkeypatch):
    monkeypatch.chdir(inputs_folder)


def launch(run, given, folder=None, **changes):
    job = pretrain if run == "mlm" else finetune
    return job(**RUNS[run] | dict(given) | changes, output_dir=folder or f"run{next(_numbers)}")


@functools.cache
def finished(run, given):
    return launch(run, given)


def resume(run, given, **changes):
    return launch(run, given, copy_as_of_step_3(finished(run, given), f"run{next(_numbers)}"), **changes)


resumed_unchanged = functools.cache(resume)


def outcome(result):
    """What a user gets from a run, without what only records its settings or the time."""
    names = sorted(name for name in os.listdir(result.output_dir) if not name.startswith("events"))
    records = len([*Path(result.output_dir).glob("records/**/*.tfrecord")])
    weights = hashlib.sha256(b"".join(x.tobytes() for _, x in sorted(saved(result).items()))).hexdigest()
    best = result.best.get("step")
    return names, records, weights, logged(result), dict(result.metrics), repr(result.predictions), best


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_every_setting_says_what_a_change_does_and_has_a_case():
    others = " ".join([*setting_cases.TESTED_ELSEWHERE, setting_cases.ONLY_SPEED_OR_MESSAGES]).split()
    for cls, own in ((ALL_PRETRAIN_SETTINGS, PRETRAINING), (FinetuneSettings, FINETUNING)):
        assert [name for name, each in declared(cls).items() if each.change is None] == []
        assert declared(cls).keys() - {*SHARED, *own, *others} == set()


@pytest.mark.slow
@pytest.mark.usefixtures("_among_the_inputs")
@pytest.mark.parametrize("run", RUNS)
def test_the_same_settings_have_the_same_outcome(run):
    """Otherwise any setting would seem to have an effect."""
    assert outcome(launch(run, ())) == outcome(finished(run, ()))
    assert outcome(resume(run, ())) == outcome(resumed_unchanged(run, ()))


@pytest.mark.usefixtures("_among_the_inputs")
@cases()
def test_on_a_first_launch(name, case):
    before, after = finished(case.run, case.given), launch(case.run, case.given, **{name: case.value})
    if name in SAME_RESULTS:
        assert logged(after) == pytest.approx(logged(before), abs=1e-4)
    else:
        assert outcome(after) != outcome(before)


@pytest.mark.usefixtures("_among_the_inputs")
@cases(lambda name, case: name not in SAME_RESULTS)
def test_on_a_resume(name, case):
    if change_of(name, case) in (*NEED_NO_STEP, *NEED_A_STEP) and name not in CHANGES_THE_EXAMPLES:
        after = resume(case.run, case.given, **{name: case.value})
        assert outcome(after) != outcome(resumed_unchanged(case.run, case.given))
    else:
        with pytest.raises(UserError, match=NAMED_OTHERWISE.get(name, f"--{name}")):
            resume(case.run, case.given, **{name: case.value})


@pytest.mark.usefixtures("_among_the_inputs")
@cases(
    lambda name, case: change_of(name, case) not in NEED_NO_STEP,
    quick=lambda case: case.run in ("mlm", "table", "embedding") and not case.given,
)
def test_a_finished_run_refuses_what_needs_a_step(name, case):
    folder = finished(case.run, case.given).output_dir
    before = contents(folder)
    with pytest.raises(UserError, match=NAMED_OTHERWISE.get(name, f"--{name}")):
        launch(case.run, case.given, folder, **{name: case.value})
    assert contents(folder) == before


@pytest.mark.usefixtures("_among_the_inputs")
@cases(lambda name, case: change_of(name, case) in NEED_NO_STEP)
def test_a_finished_run_follows_or_refuses_the_rest(name, case):
    def again(**changes):
        folder = shutil.copytree(finished(case.run, case.given).output_dir, f"run{next(_numbers)}")
        return launch(case.run, case.given, folder, **changes)

    if name == "profile_step":
        with pytest.raises(UserError, match="--profile_step has no effect"):
            again(profile_step=case.value)
    elif name == "mode":  # with or without evaluation, there is nothing left to do
        assert outcome(again(mode=case.value)) == outcome(again())
    else:
        assert outcome(again(**{name: case.value})) != outcome(again())


@pytest.mark.slow
@pytest.mark.usefixtures("_among_the_inputs")
@pytest.mark.parametrize(("run", "given"), dict.fromkeys((case.run, case.given) for _, case in CASES), ids=str)
def test_the_same_command_is_never_refused(run, given):
    first = finished(run, given)
    folder = shutil.copytree(first.output_dir, f"run{next(_numbers)}")
    assert launch(run, given, folder).metrics == pytest.approx(first.metrics)
