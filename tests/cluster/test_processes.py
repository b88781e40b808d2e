"""Runs of several real processes, on loopback or in network namespaces that the tests make."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from numpy.testing import assert_allclose, assert_equal

from mtf_bert import UserError, finetune, pretrain, register_layout, world
from mtf_bert.cluster.terms import require_same_files
from mtf_bert.families.family import Family
from mtf_bert.families.registry import FAMILIES, family_named
from mtf_bert.messages import DeviceLost
from mtf_bert.storage import files
from mtf_bert.xla.processors import Processors
from tests.support.coreference import write_documents
from tests.support.finetuning import from_nothing
from tests.support.processes import free_addresses, needs_jax, on_processes, start, steps_logged, wait_for
from tests.support.recipes import DROPOUT, assert_same
from tests.support.retrieval import triplets, write_rows
from tests.support.s3 import download
from tests.support.samples import ROOT, logged, make_corpus, make_vocabulary, placement, saved, write_config

pytestmark = needs_jax
slow = pytest.mark.slow
ENDLESS = {"num_train_steps": 10**6, "mode": "train"}


@pytest.fixture
def launch(inputs):
    """Starts a command for each process, and ends those that a failed test leaves."""
    started = []

    def launch(*own, coordinator=None, launchers=((), ()), **changes):
        common = inputs | {"platform": "cpu", "output_dir": "run"} | changes
        if not own:
            common |= {"process_count": 2, "coordinator": coordinator or free_addresses(1)[0]}
        ranks = own or [{"process_index": index} for index in range(2)]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.extend(
            start("run_pretraining", common | x, y, **streams) for x, y in zip(ranks, launchers, strict=False)
        )
        return started[-len(ranks) :]

    yield launch
    for process in started:
        process.kill()
        process.communicate()


def ended(processes, seconds=120):
    """Returns their exit codes, and what each printed as errors."""
    errors = [process.communicate(timeout=seconds)[1] for process in processes]
    assert not any(word in each for each in errors for word in ("Traceback", "Check failure", "terminate")), errors
    return [process.returncode for process in processes], errors


@pytest.fixture(scope="module")
def sixty_steps(inputs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sixty")
    config = write_config(folder / "config.json", **DROPOUT)
    settings = inputs | {"bert_config_file": config, "num_train_steps": 60, "learning_rate": 1e-3}
    return settings, pretrain(**settings, output_dir=folder / "run")


@pytest.mark.parametrize(
    ("count", "mesh"),
    [
        *(pytest.param(2, each, marks=slow) for each in ({}, {"layout": "megatron"}, {"split_weights": True})),
        *(pytest.param(4, each, marks=slow) for each in ({"split_weights": True}, {"mesh_shape": "b:2,m:2"})),
        pytest.param(2, {"mesh_shape": "m:2,b:2", "layout": "batch:b,num_heads:m,vocab:m"}, marks=slow),
        (2, {"mesh_shape": "b:2,m:2", "split_weights": True, "num_accumulation_steps": 2}),
    ],
    ids=str,
)
def test_processes_match_one_device_with_dropout_and_share_the_writing(sixty_steps, count, mesh):
    settings, expected = sixty_steps
    before = psutil.Process().children()
    run = pretrain(**settings, **mesh, platform="cpu", process_count=count, save_checkpoints_secs=0.2)
    assert_same(run, expected)
    for key in ("tokens_seen", "examples_seen"):
        assert logged(run, key) == logged(expected, key)
    for name, values in saved(run).items():
        assert_allclose(values, saved(expected)[name], atol=2e-3, err_msg=name)
    assert {name.partition("/")[0] for name in placement(run)["devices"]} == {f"process:{n}" for n in range(count)}
    sizes = [path.stat().st_size for path in Path(run.output_dir).glob("model.ckpt-60.data*")]
    assert len(sizes) == count and max(sizes) < 1.1 * min(sizes)
    assert psutil.Process().children() == before


def _task_settings(name, all_tasks):
    if name == "heads":
        return all_tasks | {"best_metric": "topic_eval_loss", "num_train_epochs": 2}
    common = from_nothing(".") | {"task_name": name, "num_train_steps": 6, "train_batch_size": 4, "max_seq_length": 32}
    if name == "coreference":
        path, common["cluster_epochs"] = write_documents("stories.conll", 8), 1
    else:
        path = write_rows("rows.jsonl", triplets(24))
    return common | {"train_file": path, "eval_file": path}


@slow
@pytest.mark.parametrize("mesh", [{"process_count": 2}, {"process_count": 4, "split_weights": True}], ids=str)
@pytest.mark.parametrize("name", ["heads", "embedding", "reranking", "coreference"])
def test_every_task_matches_one_device(all_tasks, name, mesh):
    settings = _task_settings(name, all_tasks) | {"learning_rate": 1e-3, "log_every_steps": 1}
    found, expected = finetune(**settings, **mesh, platform="cpu"), finetune(**settings)
    assert_allclose(logged(found), logged(expected), atol=1e-4, rtol=0)
    assert found.metrics == pytest.approx(expected.metrics, abs=1e-3)
    assert len(found.predictions) == len(expected.predictions) and found.best.get("step") == expected.best.get("step")

    def names(run):
        return {name for name in os.listdir(run.output_dir) if not name.startswith("events") and ".data-" not in name}

    assert names(found) == names(expected)
    again = finetune(output_dir=found.output_dir, do_eval=True, process_count=2, platform="cpu")
    assert again.metrics == pytest.approx(expected.metrics, abs=1e-3)


@slow
def test_a_program_gives_its_own_task_texts_and_layouts_to_its_processes(inputs, one_device):
    """The program has no `if __name__` guard, and its task is defined in it."""
    program = (
        Path(ROOT, "tests/support/own_task.py").read_text()
        + f"""
import json, mtf_bert
rows = [{{"text": f"w{{n}} w7", "target": n / 9, "shift": [0.0, 1.0]}} for n in range(8)]
settings = dict(init_checkpoint={one_device.output_dir!r}, num_train_steps=3, train_batch_size=4, max_seq_length=16)
for more in ({{}}, dict(platform="cpu", process_count=2)):
    print(json.dumps(mtf_bert.finetune(OWN(), rows, rows, **settings, **more).metrics))
"""
    )
    name = program.partition("class ")[2].partition("(")[0]
    Path("program.py").write_text(program.replace("OWN", name))
    lines = subprocess.check_output([sys.executable, "program.py"], text=True).splitlines()
    expected, found = (json.loads(line) for line in lines if line.startswith("{"))
    assert expected and found == pytest.approx(expected, abs=1e-4)

    register_layout("heads_of_a_test", "num_heads:all")
    Path("vocab.txt").write_text(make_vocabulary().to_text())
    given = {name: value for name, value in inputs.items() if name != "input_train_files"}
    given |= {"vocab_file": "vocab.txt", "max_seq_length": 24}
    texts = make_corpus(60).split("\n\n")
    run = pretrain(texts=(each for each in texts), **given, platform="cpu", process_count=2, layout="heads_of_a_test")
    assert_same(run, pretrain(texts=texts, **given))


def _exchange_after(action):
    """Returns work that makes one exchange, lets process 1 take an action, and makes another."""

    def work():
        processors = Processors("cpu")
        processors.arrange([2])
        assert processors.start_all_reduce("add", [1])() == [2]
        if world.current().index == 1:
            action()
        processors.start_all_reduce("add", [1])()

    return work


def _forge_a_failure():
    from mtf_bert.xla import jax_internals

    jax_internals.key_value_client().key_value_set("mtf-bert/failure", "0" * 64 + json.dumps({"signal": 15}))
    time.sleep(600)


def _mistake():
    raise UserError("a row is wrong")


@pytest.mark.parametrize(
    ("action", "code", "message"),
    [
        (_mistake, 1, r"^process 1 \(.*\): a row is wrong$"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), 75, r"^process 1 \(.*\) is lost[^\n]*same command[^\n]*$"),
        pytest.param(lambda: time.sleep(600), 75, r"^a step has hung for \d+ s. Run the same command", marks=slow),
        pytest.param(lambda: 1 / 0, 1, r"process 1 .* failed \(ZeroDivisionError", marks=slow),
        pytest.param(_forge_a_failure, 1, "does not know this job's secret", marks=slow),
        pytest.param(lambda: os.kill(os.getpid(), signal.SIGSTOP), 75, r"^process 1 .* is lost", marks=slow),
        pytest.param(os.abort, 134, r"process 1 .* crashed with signal 6", marks=slow),
    ],
    ids=["mistake", "killed", "hung", "fault", "forged", "frozen", "crash"],
)
def test_only_what_a_restart_can_cure_has_code_75(action, code, message):
    with pytest.raises(UserError, match=message) as caught:
        on_processes(2, _exchange_after(action), patience=10)
    assert caught.value.exit_code == code and isinstance(caught.value, DeviceLost) == (code == 75)


@slow
def test_processes_that_go_different_ways_are_stopped():
    def work():
        world.require_same("nothing", 7, "")
        with pytest.raises(UserError, match=r"process 1 .* differ in their index\. Mend it\."):
            world.require_same("their index", world.current().index, "Mend it.")
        world.all_gather(f"turn {world.current().index}", None)

    with pytest.raises(UserError, match=r"different ways: process 0 is at turn 0, and process 1 .* at turn 1"):
        on_processes(2, work)


@slow
def test_processes_know_what_the_program_has_registered():
    class Own(Family):
        model_type = "own"

    FAMILIES.append(Own())
    try:
        assert on_processes(2, lambda: world.all_gather("", family_named("own", "").model_type)) == ["own"] * 2
    finally:
        FAMILIES.pop()


@slow
def test_files_that_a_resume_remembers_are_compared():
    def work():
        path = Path(f"copy{world.current().index}")
        path.write_text(path.name)
        require_same_files([str(path)], "records")

    with pytest.raises(UserError, match="differ in the files of --records"):
        on_processes(2, work)


def test_a_pipe_is_refused_since_each_process_would_read_it(inputs):
    os.mkfifo("pipe")
    with pytest.raises(UserError, match=r"pipe.*several processes --train_file"):
        finetune(train_file="pipe", platform="cpu", process_count=2)


def test_processes_that_differ_are_refused_by_name(launch, inputs):
    shutil.copytree(inputs["input_train_files"], "other")
    with open(max(Path("other").rglob("*.tfrecord"), key=os.path.getsize), "r+b") as file:
        file.write(b"?")
    common = {"process_count": 2, "coordinator": free_addresses(1)[0]}
    theirs = {"process_index": 1, "learning_rate": 0.5, "input_train_files": "other"}
    codes, errors = ended(launch(common | {"process_index": 0}, common | theirs))
    assert codes == [1, 1] and errors[0] == errors[1] and not Path("run").exists()
    assert "--learning_rate is 0.5 on process 1" in errors[0] and "--input_train_files is" in errors[0]


def family(process):
    return [parent := psutil.Process(process.pid), *parent.children()]


def listening(process):
    connections = (each for member in family(process) for each in member.net_connections())
    return {each.laddr.ip.removeprefix("::ffff:") for each in connections if each.status == "LISTEN"}


@slow
@pytest.mark.parametrize(("index", "receivers"), [(0, slice(1)), (1, slice(1, 2)), (1, slice(2))])
def test_sigterm_to_either_saves_one_step_and_only_the_given_address_listens(launch, index, receivers):
    """A scheduler may signal the parent, its child, or both."""
    host = "127.0.0.7"
    processes = launch(coordinator=free_addresses(1)[0].replace("127.0.0.1", host), **ENDLESS)
    wait_for(processes[0], lambda: steps_logged() > 3)
    assert listening(processes[0]) - {"127.0.0.1"} == {host} and listening(processes[1]) == {"127.0.0.1"}
    assert "tensorflow" not in Path(f"/proc/{processes[index].pid}/maps").read_text()
    for member in family(processes[index])[receivers]:
        member.terminate()
        time.sleep(0.005)
    assert ended(processes)[0] == [143, 143]
    assert saved("run")["global_step"] == steps_logged() and Path("run/curves.png").exists()


@slow
def test_a_save_that_fails_after_a_signal_is_an_error(launch):
    (parent,) = launch({"process_count": 2}, **ENDLESS | {"log_every_steps": 1000})
    wait_for(parent, steps_logged)
    family(parent)[2].rlimit(psutil.RLIMIT_FSIZE, (1000, 1000))
    parent.terminate()
    (code,), (errors,) = ended([parent])
    assert code == 1 and "File too large" in errors and not Path("run/checkpoint").exists()


@slow
def test_a_programs_own_signal_handler_is_called_once_the_processes_have_ended():
    calls = []
    earlier = signal.signal(signal.SIGTERM, lambda *_: calls.append(psutil.Process().children()))
    before = psutil.Process().children()

    def work():
        if world.current().index == 0:
            os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(600)

    try:
        with pytest.raises(SystemExit, match="143"):
            on_processes(2, work)
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert calls == [before]


@slow
@pytest.mark.parametrize("victim", [0, 1, 2])
def test_processes_that_were_started_here_end_together(launch, victim):
    (parent,) = launch({"process_count": 2}, **ENDLESS)
    wait_for(parent, lambda: steps_logged() > 3)
    (members := family(parent))[victim].kill()
    (code,), (errors,) = ended([parent], 30)
    time.sleep(1)
    assert not any(each.is_running() and each.status() != "zombie" for each in members)
    assert code == 75 and f"process {victim - 1}" in errors if victim else code == -signal.SIGKILL


@slow
def test_a_stranger_who_joins_first_is_refused_and_the_run_trains(launch, one_device):
    common = {"process_count": 2, "coordinator": free_addresses(1)[0]}
    first, stranger = launch(common | {"process_index": 0}, common | {"process_index": 1, "output_dir": "other"})
    (code,), (errors,) = ended([stranger])
    assert code == 1 and "was refused" in errors and not Path("other").exists()
    assert ended([first, *launch(common | {"process_index": 1})], 300)[0] == [0, 0]
    assert_allclose(logged("run"), logged(one_device), atol=1e-4, rtol=0)


@pytest.fixture
def namespaces():
    """Two, joined only to one another. Gives the launcher that enters each."""
    names = [f"mtf-bert-{os.getpid()}-{index}" for index in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    commands = [f"netns add {names[1]}", f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}"]
    for number, name in enumerate(names, 1):
        commands += [f"-n {name} addr add 10.77.0.{number}/24 dev wire"]
        commands += [f"-n {name} link set {device} up" for device in ("wire", "lo")]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield [("ip", "netns", "exec", name) for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def _kill_ten_times(launch, settings, folder):
    """Each kill comes after a new checkpoint, at a random time: with a save every three steps, most are in one."""
    draw = random.Random(0)

    def listed():
        return files.read(f"{folder}/checkpoint") if files.exists(f"{folder}/checkpoint") else None

    for _ in range(10):
        before, processes, victim = listed(), launch(**settings, output_dir=folder), draw.randrange(2)
        while listed() == before:
            assert processes[0].poll() is None, ended(processes)
            time.sleep(0.02)
        time.sleep(draw.random() * 0.2)
        draw.choice(family(processes[victim])).kill()
        killed, (codes, errors) = time.monotonic(), ended(processes)
        print(f"process {victim} killed at {listed().split()[1]}; the other ended in {time.monotonic() - killed:.1f} s")
        assert codes[1 - victim] == 75 and f"error: process {victim}" in errors[1 - victim].splitlines()[-1], errors
    assert ended(launch(**settings, output_dir=folder), 600)[0] == [0, 0]


@slow
@pytest.mark.parametrize("place", ["namespaces", "bucket"])
def test_killed_ten_times_it_ends_as_an_unbroken_run(launch, request, place):
    settings = {"num_train_steps": 300, "save_checkpoints_steps": 3, "keep_checkpoint_max": 2, "split_weights": True}
    settings |= {"bert_config_file": write_config("dropout.json", **DROPOUT), "mode": "train"}
    folder = f"{request.getfixturevalue(place)}/run" if place == "bucket" else "run"
    if place == "namespaces":
        settings |= {"coordinator": "10.77.0.1:2222", "launchers": request.getfixturevalue(place)}
    assert ended(launch(**settings, output_dir="unbroken"), 300)[0] == [0, 0]
    _kill_ten_times(launch, settings, folder)
    if place == "bucket":
        download(folder, "run")
    for key in ("step", "loss", "tokens_seen"):
        assert logged("run", key) == logged("unbroken", key)
    assert_equal(saved("run"), saved("unbroken"))
    assert sorted(Path("run").glob("model.ckpt-300*")) and not [*Path("run").glob(".*")]


@slow
def test_a_name_that_is_loopback_on_its_own_machine_strands_no_one(launch, namespaces, one_device):
    launchers = []
    for index, address in enumerate(["127.0.1.1", "10.77.0.1"]):
        Path(f"hosts{index}").write_text(f"127.0.0.1 localhost\n{address} node0\n")
        own_hosts = f'mount --bind hosts{index} /etc/hosts && exec "$@"'  # `ip netns exec` gives it mounts of its own
        launchers.append((*namespaces[index], "sh", "-c", own_hosts, "sh"))
    assert ended(launch(coordinator="node0:2222", launchers=launchers), 300)[0] == [0, 0]
    assert_allclose(logged("run"), logged(one_device), atol=1e-4, rtol=0)


@slow
def test_what_process_0_sends_beside_collectives_does_not_grow(launch, namespaces):
    """Its own connections and JAX's service are those on which no bytes of a tensor travel."""
    sent = []
    for number, (batch, width) in enumerate([(8, 32), (64, 256)]):
        config = write_config("config.json", hidden_size=width, intermediate_size=4 * width)
        more = {"train_batch_size": batch, "bert_config_file": config, "output_dir": f"run{number}"}
        processes = launch(
            coordinator="10.77.0.1:2222", launchers=namespaces, **ENDLESS, **more, save_checkpoints_steps=5
        )
        wait_for(processes[0], lambda number=number: steps_logged(f"run{number}") >= 22)
        members = [each for process in processes for each in family(process)]
        for member in members:
            member.suspend()
        table = subprocess.check_output([*namespaces[0], "ss", "-tinHO", "dst", "10.77.0.2"], text=True)
        sent.append(sorted(int(count) for count in re.findall(r"bytes_sent:(\d+)", table)))
        for member in members:
            member.kill()
    print(f"bytes sent on each connection: {sent}")
    small, large = sent
    others = [sum(count for count in each if count < small[-1] / 10) for each in sent]
    assert large[-1] > 10 * small[-1] and 0 < others[1] < 1.2 * others[0]


@slow
def test_a_cut_link_ends_both_within_two_minutes(launch, namespaces):
    processes = launch(coordinator="10.77.0.1:2222", launchers=namespaces, **ENDLESS)
    wait_for(processes[0], lambda: steps_logged() > 3)
    subprocess.run([*namespaces[1], "ip", "link", "set", "wire", "down"], check=True)
    cut, (codes, errors) = time.monotonic(), ended(processes)
    print(f"both ended in {time.monotonic() - cut:.0f} s: {errors}")
    assert codes == [75, 75] and "error: process 1 " in errors[0] and "error: process 0 " in errors[1]


@slow
@pytest.mark.parametrize("name", ["torchrun", "mpirun"])
def test_a_real_launcher_starts_a_run(launch, one_device, name):
    if not (program := shutil.which(name, path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")):
        pytest.skip(f"needs {name}")
    port = free_addresses(1)[0].split(":")[1]
    options = {
        "torchrun": f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} --no-python",
        "mpirun": "-n 2 --oversubscribe --allow-run-as-root --mca oob_tcp_if_include lo",
    }
    assert ended(launch({}, launchers=[(program, *options[name].split())]), 300)[0] == [0]
    assert_allclose(logged("run"), logged(one_device), atol=1e-4, rtol=0)
    assert "process:1" in Path("run/placement.json").read_text()
