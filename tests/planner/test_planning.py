"""`mtf-bert plan`, `--layout auto` and the warning about memory."""

import json
import math
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import mtf_bert
from mtf_bert import BertConfig
from mtf_bert.cli.main import mtf_bert as command
from mtf_bert.config.finetuning import FinetuneSettings
from mtf_bert.hardware import this_machine
from mtf_bert.hardware.machines import accelerator_of_kind, find_machine, this_gpu
from mtf_bert.layout.backend_choice import plan_for
from mtf_bert.messages import UserError
from mtf_bert.objectives.registry import ALL_PRETRAIN_SETTINGS
from mtf_bert.planner.search import ranked
from mtf_bert.trainer.auto_layout import machine_of, settled_plan
from mtf_bert.trainer.workloads import workload_of
from tests.support.samples import ROOT, copy_as_of_step_3, logged, placement

CPU, GPUS = ["/device:CPU:0"], [f"/device:GPU:{number}" for number in range(8)]


@pytest.fixture
def plan(capsys):
    def run(flags):
        assert command(["plan", "--json", *flags.split()]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def gpus_of_16_gb(monkeypatch):
    Path("nvidia-smi").write_text("#!/bin/sh\necho 'Big GPU, 81920'\necho 'Tesla V100, 16384'\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", os.getcwd())


def settle(preset, devices, has_steps=True, segments=1, **given):
    settings = ALL_PRETRAIN_SETTINGS(**{"max_seq_length": 128} | given)
    plan = plan_for(settings, len(devices))
    return settled_plan(
        settings,
        replace(workload_of(settings, BertConfig.preset(preset)), segments=segments),
        plan,
        machine_of(settings, plan, devices),
        has_steps,
    )[0]


def test_the_command_loads_no_tensorflow():
    code = "import sys; from mtf_bert.cli.main import mtf_bert; mtf_bert(['plan']); print('tensorflow' in sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "110,106,428" in printed and printed.endswith("False\n")


def test_a_model_is_split_only_when_it_must_be(plan):
    assert plan("--model base --accelerator v3-8 --train_batch_size 256")["layout"] == "batch:data"
    large = plan("--model 1b --accelerator v3-8")  # 20 GB of weights, gradients and state, on cores of 17
    assert large["fits"] and "intermediate:model" in large["layout"]
    assert not plan("--model 1b --accelerator v3-8 --layout data_parallel")["fits"]


def test_each_listed_plan_costs_the_same_when_asked_for(plan):
    job = "--model large --accelerator h100-12 --train_batch_size 48"
    best = plan(f"{job} --top 3")["best"]
    assert len({each["mesh_shape"] for each in best}) == 3
    assert [each["step_seconds"] for each in best] == sorted(each["step_seconds"] for each in best)
    asked = " ".join(f"--{name}={best[1][name]}" for name in ("mesh_shape", "layout", "split_weights"))
    assert best[1].items() <= plan(f"{job} {asked}").items()


@pytest.mark.parametrize(
    ("flags", "platform"),
    [
        ("", None),
        ("--accelerator v4-8", None),
        ("--accelerator v4-8 --platform tpu", "tpu"),
        ("--accelerator v6e-8", "tpu"),
        ("--accelerator b200-8", "gpu"),
        ("--accelerator h200-2 --mesh_shape all:4", None),
    ],
)
def test_todays_accelerators_are_planned_for_pjrt(flags, platform, plan):
    assert plan(flags)["platform"] == platform


def test_pjrts_cpu_devices_share_the_machine(plan):
    job = "--platform cpu --layout data_parallel --train_batch_size 256"
    one, four, machines = (plan(f"{job} {more}") for more in ("", "--mesh_shape all:4", "--devices 4"))
    assert four["devices"] == 4 and four["memory"] == machines["memory"]
    assert four["step_seconds"] > one["step_seconds"] > 2 * machines["step_seconds"]


def test_the_runs_hours_are_those_of_its_steps(plan, capsys):
    job = f"--config {ROOT}/recipes/bert_base.yaml --accelerator v6e-8"
    planned = plan(job)
    assert planned["run_seconds"] == pytest.approx(900_000 * planned["step_seconds"])
    assert command(["plan", *job.split()]) == 0
    hours = re.search(r"about (\S+) hours for 900,000 steps \((\S+) device-hours", capsys.readouterr().out)
    assert [float(hours[1]), float(hours[2]) / 8] == pytest.approx([planned["run_seconds"] / 3600] * 2, rel=0.05)


def test_a_hub_name_is_planned_from_its_config_alone(plan, monkeypatch, capsys):
    Path("config.json").write_text(json.dumps({"model_type": "bert", "num_hidden_layers": 24, "vocab_size": 30522}))
    asked = []

    def hub(repository):
        def find(name):
            asked.append((repository, name))
            if repository != "someone/deep":
                raise UserError("the hub did not give it.")
            return name

        return find

    monkeypatch.setattr("mtf_bert.weights.finding.Hub", hub)
    assert plan("--model someone/deep")["parameters"] > 1.7 * plan("--model bert-base")["parameters"]
    assert asked == [("someone/deep", "config.json")]
    assert command(["plan", "--model", "larg"]) == 1 and "Did you mean 'large'" in capsys.readouterr().err


def test_later_families_are_planned_without_the_next_sentence(plan):
    unasked, without, with_it = (plan(f"--model modern_tiny {x}") for x in ("", "--nonext_sentence", "--next_sentence"))
    assert unasked == without != with_it


@pytest.mark.parametrize(("kind", "name"), [("TPU v6 lite", "v6e"), ("NVIDIA H200", "h200"), ("NVIDIA B200", "b200")])
def test_a_device_is_known_by_pjrts_name_for_it(kind, name):
    machine = find_machine(name)[0]
    assert accelerator_of_kind(machine.kind, kind) == replace(machine, name=kind)


@pytest.mark.parametrize(
    ("name", "devices"), [("v3-32", 32), ("TPU v4-8", 4), ("v5litepod-16", 16), ("v5p-8", 4), ("A100-40GB", None)]
)
def test_accelerators_are_sized_as_their_makers_name_them(name, devices):
    assert find_machine(name)[1] == devices


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--accelerator h10", "Did you mean 'h100'"),
        ("--accelerator v4-7", "a chip has two"),
        ("--accelerator h100-0", "from 1 to"),
        ("--accelerator v3-8 --devices 4", "has 8 devices"),
        ("--accelerator v3-8 --mesh_shape all:4", "this TPU has 8 cores"),
        ("--platform tpu", "as in --accelerator v6e-8"),
        ("--accelerator h200-2 --platform gpu --mesh_shape all:4", "multiply to 2"),
        ("--model missing.json", "neither a file nor a preset"),
        ("--devices 3 --layout data_parallel", "Use 30 or 33"),
        ("--num_accumulation_steps 5", "5 micro-batches. Use 30 or 35"),
        ("--max_seq_length 513", "max_position_embeddings"),
    ],
)
def test_mistakes(flags, message, capsys):
    assert command(["plan", *flags.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"), [("--accelerator v3-8 --precision float16", "would refuse"), ("--accelerator v3-6", "no v3")]
)
def test_a_plan_that_could_not_be_run_says_so(flags, message, capsys):
    assert command(["plan", *flags.split()]) == 0
    assert message in capsys.readouterr().err


def test_a_recipe_and_a_run_can_be_planned(plan, one_device, capsys):
    recipe = plan(f"--config {ROOT}/recipes/bert_base.yaml --accelerator v3-8")
    assert recipe == plan("--train_batch_size 256 --accelerator v3-8 --num_train_steps 900000 --precision bfloat16")
    assert (
        plan(f"--model {one_device.output_dir} --max_seq_length 24")["parameters"]
        == placement(one_device)["parameters"]
    )
    Path("c.yaml").write_text("Freeze: embeddings\nlearning_rat: 1\n")
    assert command(["plan", "--config", "c.yaml"]) == 1
    assert re.search("(?s)no account of freeze.*unknown key 'learning_rat'", capsys.readouterr().err)
    Path("c.yaml").write_text("max_seq_length: 64\nmax-seq-length: 32\n")
    assert command(["plan", "--config", "c.yaml"]) == 1 and "the same setting" in capsys.readouterr().err
    Path("c.yaml").write_text("corpus: text\n")
    assert command(["plan", "--config", "c.yaml"]) == 0 and "names no model" in capsys.readouterr().err


def test_a_document_costs_what_its_segments_do(monkeypatch, capsys):
    monkeypatch.setattr(this_machine, "memory", lambda: 4e9)
    needs = []
    for job in ({"train_batch_size": 1, "segments": 32}, {"train_batch_size": 32}):
        settle("base", CPU, **job)
        needs.append(re.search("needs about (.*) of memory", capsys.readouterr().err)[1])
    assert needs[0] == needs[1]


def test_auto_keeps_a_given_mesh_and_divides_every_batch(gpus_of_16_gb):
    job = {"layout": "auto", "mesh_shape": "x:8", "train_batch_size": 512}
    assert settle("base", GPUS, **job).rules == {"batch": "x"}
    for awkward in ({"eval_batch_size": 12}, {"num_accumulation_steps": 128}):
        chosen = settle("base", GPUS, **job | awkward)
        assert chosen.mesh == {"x": 8} and chosen.rules and "batch" not in chosen.rules


def test_auto_finds_a_mesh_that_fits_the_smallest_gpu(gpus_of_16_gb, capsys):
    settle("1b", GPUS)
    assert "Tesla V100" in capsys.readouterr().err
    chosen = settle("1b", GPUS, layout="auto", split_weights=False)
    assert chosen.size == 8 and chosen.parts("intermediate") > 1 and not capsys.readouterr().err


def test_auto_splits_the_weights_if_it_must_and_may(gpus_of_16_gb, capsys):
    job = {"layout": "auto", "mesh_shape": "all:8", "train_batch_size": 256, "recompute": True, "platform": "gpu"}
    machine = replace(this_gpu(), devices=8)

    def choice(preset, **given):
        settings = ALL_PRETRAIN_SETTINGS(max_seq_length=128, **job | given)
        plan, splits = settled_plan(
            settings, workload_of(settings, BertConfig.preset(preset)), plan_for(settings, 8), machine, True
        )
        assert ("--split_weights" in capsys.readouterr().out) == splits
        return plan.parts("batch"), splits

    assert choice("1b") == choice("base", split_weights=True) == (8, True)
    assert choice("base") == choice("1b", layout="data_parallel") == (8, False)
    assert choice("1b", split_weights=False) == (1, False)


def test_auto_splits_long_rows_unless_that_ends_packing(gpus_of_16_gb):
    job = {"layout": "auto", "max_seq_length": 8192, "train_batch_size": 1, "recompute": True}
    assert settle("modern_base", GPUS, **job).parts("seq") == 8
    assert "seq" not in settle("modern_base", GPUS, **job | {"max_seq_length": 8191}).rules
    for pack in (True, False):
        settings = FinetuneSettings(**job, pack=pack)
        plan, workload = plan_for(settings, 8), workload_of(settings, BertConfig.preset("modern_base"))
        chosen, _ = settled_plan(settings, workload, plan, machine_of(settings, plan, GPUS), True)
        assert ("seq" in chosen.rules) != pack


def test_the_warning_names_flags_that_silence_it(monkeypatch, capsys):
    monkeypatch.setattr(this_machine, "memory", lambda: 4e9)
    settle("base", CPU, has_steps=False)
    settle("base", CPU, mode="eval")
    assert not capsys.readouterr().err
    settle("base", CPU)
    flags = re.fullmatch(r"warning: this job needs about .* should fit with (.*), which.*\n", capsys.readouterr().err)[
        1
    ]
    settle("base", CPU, **{name: int(value or 1) for name, value in re.findall(r"--(\w+) ?(\d*)", flags)})
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/memory.max": "max", "sys/fs/cgroup/a/memory.max": "5000"},
        {"proc/self/cgroup": "1:cpu:/\n4:memory:/docker/x", "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000\n"},
    ],
)
def test_a_cgroup_limits_memory(files, tmp_path):
    assert 1e8 < this_machine.memory(tmp_path) < math.inf
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert this_machine.memory(tmp_path) == 5000


@pytest.mark.slow
@pytest.mark.parametrize("where", [{"mesh_shape": "all:3"}, {"simulate_tpu": True, "tpu_topology": "v3-4"}])
def test_auto_trains_to_one_devices_losses(where, inputs, one_device, monkeypatch, capsys):
    monkeypatch.setattr(this_machine, "memory", lambda: 1e6)
    run = mtf_bert.pretrain(**inputs, **where, layout="auto", output_dir="run")
    printed = capsys.readouterr()
    assert placement(run)["layout"] and f"--layout '{placement(run)['layout']}'" in printed.out
    assert "this job needs about" in printed.err
    assert logged(run)[-1] == pytest.approx(logged(one_device)[-1], abs=1e-4)


@pytest.mark.slow
def test_a_run_resumes_with_the_split_weights_that_auto_chooses(inputs, one_device, monkeypatch, capsys):
    def with_both_splits(*job):
        return [each for each in ranked(*job) if each.split_weights and "seq" in each.plan.rules]

    monkeypatch.setattr("mtf_bert.trainer.auto_layout.ranked", with_both_splits)
    folder = copy_as_of_step_3(one_device, "run")
    run = mtf_bert.pretrain(**inputs, layout="auto", mesh_shape="b:2,m:2", output_dir=folder)
    assert re.search("auto chose .*seq:.* --split_weights", capsys.readouterr().out)
    assert logged(run)[-1] == pytest.approx(logged(one_device)[-1], abs=1e-4)
    assert "batch" in placement(run)["variables"]["bert/embeddings/word_embeddings"]["dimensions"]


@pytest.mark.slow
def test_load_takes_auto(one_device):
    split, whole = mtf_bert.load(one_device.output_dir, "b:2,m:3", "auto"), mtf_bert.load(one_device.output_dir)
    assert split.encode("w1 w2").sequence_output == pytest.approx(whole.encode("w1 w2").sequence_output, abs=1e-4)
