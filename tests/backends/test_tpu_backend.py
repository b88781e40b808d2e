"""Finding a TPU, and what its graph holds. No test here looks beyond this machine."""

import collections
import math
import threading
import types

import pytest
from numpy.testing import assert_allclose

from mtf_bert import BertConfig, SimulatedTPU, UserError, pretrain
from mtf_bert.backends import liveness
from mtf_bert.backends.simulator import open_simulated_tpu
from mtf_bert.compat import internals, tf
from mtf_bert.config.mesh import MeshSettings
from mtf_bert.executors.tpu import make_estimator
from mtf_bert.layout.backend_choice import plan_for
from mtf_bert.messages import DeviceLost
from tests.support.programs import input_fn, make_program
from tests.support.samples import CONFIG, logged, placement


@pytest.fixture(autouse=True)
def resolver(monkeypatch):
    """The real one would ask a cloud's metadata server."""
    fake = types.SimpleNamespace(calls=[], error=None)

    def resolve(*arguments):
        fake.calls.append(arguments)
        if fake.error:
            raise fake.error
        cluster = tf.train.ClusterSpec({"worker": ["localhost:1"]})
        return types.SimpleNamespace(master=lambda: "grpc://localhost:1", cluster_spec=lambda: cluster)

    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", resolve)
    monkeypatch.delenv("TPU_NAME", raising=False)
    return fake


def fail_the_second_loop(session, error, steps_a_loop=3):
    """In the worst order: the outfeed's thread meets the closed session, and reports that, before `error` is told."""
    run, close = session.run, session.close
    calls, waiting, closed = collections.Counter(), threading.Event(), threading.Event()
    older_threads = set(threading.enumerate())

    def run_or_fail(fetches, *arguments, **options):
        calls.update(fetches.keys() if isinstance(fetches, dict) else ())
        if isinstance(fetches, dict) and "host_call" in fetches and calls["host_call"] > steps_a_loop:
            waiting.set()
            closed.wait()
        if isinstance(fetches, dict) and "caller" in fetches and calls["caller"] == 2:
            assert waiting.wait(60)
            raise error
        return run(fetches, *arguments, **options)

    def close_and_wait():
        close()
        closed.set()
        for thread in set(threading.enumerate()) - older_threads:
            if thread.name == "OutfeedController":
                thread.join(60)

    session.run, session.close = run_or_fail, close_and_wait


@pytest.mark.slow
def test_the_error_that_closed_the_session_is_the_one_told(inputs, monkeypatch):
    working = SimulatedTPU.session

    def session(tpu, graph):
        simulated = working(tpu, graph)
        fail_the_second_loop(simulated, UserError("the cause"))
        return simulated

    monkeypatch.setattr(SimulatedTPU, "session", session)
    with pytest.raises(UserError, match="the cause"):
        pretrain(**inputs, simulate_tpu=True, mesh_shape="all:2", save_checkpoints_steps=3, mode="train")


@pytest.mark.slow
def test_a_named_tpu_trains_and_survives_a_pre_emption(inputs, one_device, resolver, monkeypatch, capsys):
    """The whole of --use_tpu, with the simulator in place of the hardware."""
    tpu, sessions = SimulatedTPU("v3-2"), []

    def session(watch, target, graph, config):
        assert (target, config.cluster_def.job[0].name) == ("grpc://localhost:1", "worker")
        simulated = tpu.session(graph)
        if not sessions:
            fail_the_second_loop(simulated, tf.errors.UnavailableError(None, None, "Socket closed"))
        run = simulated.run
        simulated.run = lambda *arguments, **options: watch.call(lambda: run(*arguments, **options))
        sessions.append(simulated)
        return simulated

    monkeypatch.setattr(liveness, "_probe", lambda address: None)
    monkeypatch.setattr(liveness.Watch, "session", session)
    monkeypatch.setattr(internals, "query_tpu_system", lambda *_: tpu._system)
    flags = {"use_tpu": True, "tpu_name": "mine", "tpu_zone": "z", "gcp_project": "p"}
    found = pretrain(**inputs, **flags, save_checkpoints_steps=3, mode="train")
    assert_allclose(logged(found), logged(one_device), atol=1e-4, rtol=0)
    assert resolver.calls == [("mine", "z", "p")] * 2 and "pre-empted" in capsys.readouterr().err
    assert (placement(found)["backend"], placement(found)["mesh_shape"]) == ("tpu", "data:2")


def test_no_tpu(inputs, resolver):
    with pytest.raises(UserError, match="no TPU cores on this machine"):
        pretrain(**inputs, use_tpu=True)
    resolver.error = ValueError("not found")
    with pytest.raises(UserError, match="can't look up the TPU 'mine'"):
        pretrain(**inputs, use_tpu=True, tpu_name="mine")
    resolver.error = RuntimeError('TPU "mine" is not yet ready; state: "PREEMPTED"')
    with pytest.raises(DeviceLost, match="PREEMPTED"):
        pretrain(**inputs, use_tpu=True, tpu_name="mine", retry_seconds=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"mesh_shape": "all:8", "tpu_topology": "v4-8"},
            "(?s)8 processors, and this TPU has 4 cores.*all:4 or b:2,m:2",
        ),
        ({"mesh_shape": "all:6"}, "2, 4, 8, 16"),
        ({"tpu_topology": "v3-24"}, "comes in sizes"),
        ({"layout": ""}, "splits nothing"),
    ],
)
def test_a_mesh_that_does_not_fit(settings, message):
    with pytest.raises(UserError, match=message):
        plan_for(MeshSettings(simulate_tpu=True, **settings))


@pytest.mark.parametrize("topology", ["v2-8", "v3-32", "v3-128", "v4-16", "v4-64"])
def test_every_processor_gets_its_own_core(topology):
    assignment = SimulatedTPU(topology).device_assignment
    cores = assignment.num_replicas
    for sizes in ([cores], [cores // 4, 4], [2, cores // 4, 2]):
        assert sorted(internals.logical_to_physical(sizes, assignment)) == list(range(cores))


class Built(Exception):
    pass


def variable_bytes(inputs, folder, config, **settings):
    """From the training graph: bytes of masters on each host, and of slices on each core."""

    def stop(target, graph, config):
        raise Built(graph)

    backend = open_simulated_tpu(MeshSettings(simulate_tpu=True, **settings))
    backend.make_session = stop
    with backend.active(), pytest.raises(Built) as built:
        make_estimator(make_program(backend, folder, config), 8).train(input_fn(inputs, "train"), max_steps=1)
    hosts, cores = collections.Counter(), collections.Counter()
    for op in built.value.args[0].get_operations():
        if op.type == "VarHandleOp" and op.name.startswith(("bert", "cls")) and "_slice_" not in op.name:
            hosts[tf.DeviceSpec.from_string(op.device).task] += 4 * math.prod(d.size for d in op.get_attr("shape").dim)
        elif op.type == "VarHandleOp" and "_slice_" in op.name:
            assert "TPU" in op.device
            cores[op.device] += 4 * math.prod(d.size for d in op.get_attr("shape").dim)
    return hosts, cores


@pytest.mark.slow
def test_hosts_share_the_masters_and_cores_the_slices(inputs, tmp_path):
    config = BertConfig(**CONFIG).replace(hidden_size=16384, num_attention_heads=128, intermediate_size=16384)
    hosts, cores = variable_bytes(inputs, tmp_path, config, tpu_topology="v4-32", layout="megatron")
    total = sum(hosts.values())
    assert total / 12 > 1e9  # weights and two moments, in float32
    shares = [hosts[host] + (16 * 300e6 if host == 0 else 0) for host in range(4)]
    assert max(shares) - min(shares) <= 4 * 16384**2  # within the largest variable
    assert len(cores) == 16 and len(set(cores.values())) == 1
    assert total / 16 < min(cores.values()) < total / 16 + 12 * 2.1 * 16384**2  # the pooler and the head are not split


@pytest.mark.slow
def test_a_billion_parameters_on_128_cores(inputs, tmp_path):
    settings = {"tpu_topology": "v3-128", "mesh_shape": "b:8,m:16"}
    hosts, cores = variable_bytes(inputs, tmp_path, BertConfig.preset("5b", num_blocks=5), **settings)
    total = sum(hosts.values())
    assert total / 12 > 1e9 and len(cores) == 128 and len(set(cores.values())) == 1
    assert total / 16 < min(cores.values()) < total / 10
    assert hosts[0] == 0  # it holds 128 compiled programs instead
    assert max(hosts.values()) < 2 * total / 15 and len(hosts) == 15
