"""No path is taken for a pattern. Each odd folder has a sibling that its name would match."""

import json
import random
import shutil
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from mtf_bert import UserError, load, pretrain
from mtf_bert.cli.definitions import SCRIPTS, SUBCOMMANDS
from mtf_bert.cli.main import mtf_bert
from mtf_bert.config.declare import declared
from mtf_bert.families.stored import Stored
from mtf_bert.storage import files
from mtf_bert.weights.bundle import write_checkpoint
from mtf_bert.weights.checkpoint import checkpoint_weights
from tests.support.finetuning import write_table
from tests.support.processes import needs_jax
from tests.support.samples import copy_as_of_step_3, logged, make_corpus

_ODD_AND_MATCHED = {"[1]": "1", "*": "xy", "?": "q", "[a-c]": "b", "\\z": "z", "[": "[", "] é": "] é", "{a}%s": "a"}
_ODD_AND_MATCHED |= {"{0": "0", "%20": " ", "語": "語", "[!x]": "y"}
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


@pytest.mark.parametrize(("folder", "message"), [("gs://exp[1]", "for a pattern"), ("memory://a", "can't reach")])
def test_a_folder_that_a_tpus_hosts_cannot_use_is_refused_first(folder, message, monkeypatch):
    monkeypatch.setattr("mtf_bert.storage.remote._open", None)  # no store is asked
    with pytest.raises(UserError, match=message):
        pretrain(output_dir=folder, simulate_tpu=True)


# Each word of a command that holds an @ is a path, made odd in its folder and in its own name.
_EVERY_PATH_FLAG = [
    "vocab --corpus @text --output @learnt --vocab_size 99",
    "build_pretraining_dataset --corpus @text --vocab_file @vocab --output_dir @records --max_seq_length 24 "
    "--held_out_fraction 0.2 --num_processes 1",
    "run_pretraining --input_train_files @records --input_eval_files @records --ratio_file @ratios --vocab_file @vocab "
    "--bert_config_file @config --config @steps --output_dir @pretrained",
    "finetune --init_checkpoint @pretrained --tasks @task --train_file @table --eval_file @table --predict_file @table "
    "--max_seq_length 24 --config @steps --output_dir @tuned",
    "run_classifier --init_checkpoint @pretrained --task_name cola --data_dir @glue --max_seq_length 24 "
    "--config @steps --output_dir @scored",
    "predict @tuned --vocab_file @vocab --predict_file @table --output @predicted",
    "mine-negatives @pretrained --input @pairs --passages @table --output @mined",
    "export @tuned @exported --to onnx --check_file @table",
]


def test_the_commands_below_hold_every_path_flag():
    settings = [each for command in (SCRIPTS | SUBCOMMANDS).values() for each in declared(command.settings).values()]
    assert {f"--{each.name}" for each in settings if each.is_path} <= set(" ".join(_EVERY_PATH_FLAG).split())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_every_path_flag_takes_odd_characters_and_leaves_its_sibling_alone(inputs, seed):
    draw, paths, siblings = random.Random(seed), {}, []
    for word in sorted({word for command in _EVERY_PATH_FLAG for word in command.split() if word[0] == "@"}):
        parts = draw.sample(list(_ODD_AND_MATCHED), len(_ODD_AND_MATCHED))
        parts.sort(key="[".__eq__)  # a bracket that is left open would swallow what follows it
        odd, matched = (word + "".join(each) for each in (parts, map(_ODD_AND_MATCHED.get, parts)))
        paths[word] = Path(odd, odd)
        Path(odd).mkdir()
        siblings += [Path(odd, matched), Path(matched, matched)]
    for sibling in siblings:  # whatever reads one of these fails
        sibling.mkdir(parents=True)
        for name in ("text.txt", "checkpoint", "model.ckpt-1.index", "model.ckpt-1.data-00000-of-00001"):
            (sibling / name).write_bytes(bytes(99))
    before = list(map(contents, siblings))

    paths["@text"].write_text(make_corpus(30))
    shutil.copy(next(Path(inputs["input_train_files"]).glob("vocab*")), paths["@vocab"])
    shutil.copy(inputs["bert_config_file"], paths["@config"])
    paths["@ratios"].write_text("w7 2\n")
    paths["@steps"].write_text("{num_train_steps: 2, save_checkpoints_steps: 1, keep_checkpoint_max: 1}")
    paths["@task"].write_text("name: topic\n")
    write_table(paths["@table"], 33)
    paths["@pairs"].write_text("anchor,positive\nw1,w2\nw3,w4\n")
    paths["@glue"].mkdir()
    for name in ("train.tsv", "dev.tsv"):
        (paths["@glue"] / name).write_text("a\t1\t\tw7\nb\t0\t*\tw8\n" * 20)
    for command in (each for each in _EVERY_PATH_FLAG if "onnx" not in each or find_spec("onnxruntime")):
        assert mtf_bert([str(paths.get(word, word)) for word in command.split()]) == 0

    assert list(map(contents, siblings)) == before
    assert paths["@learnt"].read_text().startswith("[PAD]\n") and (paths["@scored"] / "eval_results.txt").exists()
    for run in ("@pretrained", "@tuned"):
        assert [path.name for path in paths[run].glob("*.index")] == ["model.ckpt-2.index"]
    by_run, by_command = (
        [json.loads(line)["score"] for line in path.read_text().splitlines()]
        for path in (paths["@tuned"] / "predictions.jsonl", paths["@predicted"])
    )
    assert len(by_run) == 33 and by_command == pytest.approx(by_run, abs=1e-5)
