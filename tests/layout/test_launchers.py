"""Each launcher's environment gives a process its rank."""

import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtf_bert import UserError, pretrain
from mtf_bert.cluster import processes
from mtf_bert.config.mesh import MeshSettings
from mtf_bert.config.run import RunSettings
from mtf_bert.layout.backend_choice import plan_for
from mtf_bert.layout.launchers import Rank, find_rank, first_slurm_host, refuse_lone_rank
from tests.support.processes import needs_jax

TORCH = {"RANK": "3", "WORLD_SIZE": "4", "MASTER_ADDR": "node0", "MASTER_PORT": "29500"}
MPI = {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4", "PMIX_NAMESPACE": "77"}
SBATCH = {"SLURM_PROCID": "3", "SLURM_NTASKS": "4", "SLURM_JOB_ID": "9", "SLURM_JOB_NODELIST": "n[01-09]"}
SRUN = SBATCH | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NODELIST": "n[07-08],m1"}
PET = {"PET_NNODES": "4", "PET_NODE_RANK": "3", "PET_MASTER_ADDR": "job-0.job", "PET_MASTER_PORT": "29500"}
SLICES = {"MEGASCALE_NUM_SLICES": "2", "MEGASCALE_SLICE_ID": "1", "MEGASCALE_COORDINATOR_ADDRESS": "t0:8080"}
CLUSTER = {"worker": ["a:1", "b:1", "c:1"], "chief": ["z:2222"]}


def tf_config(job, index):
    return {"TF_CONFIG": json.dumps({"cluster": CLUSTER, "task": {"type": job, "index": index}})}


@pytest.fixture
def rank_in(monkeypatch):
    def find(environment, **flags):
        monkeypatch.setattr(os, "environ", environment)
        return find_rank(MeshSettings(**{"platform": "cpu"} | flags))

    return find


@pytest.mark.parametrize(
    ("environment", "coordinator"),
    [
        (TORCH, "node0:29500"),
        (TORCH | {"TORCHELASTIC_RUN_ID": "x"}, "node0:29501"),
        (TORCH | {"LOCAL_WORLD_SIZE": "4"}, "127.0.0.1:29500"),
        (TORCH | {"MASTER_ADDR": "fd00::1"}, "[fd00::1]:29500"),
        (SRUN | {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"} | TORCH, "node0:29500"),
        (MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, "127.0.0.1:2"),
        (MPI | {"MASTER_ADDR": "node0"}, "node0:2"),
        (SRUN, "n07:2"),
        (tf_config("worker", 2), "z:2222"),
        ({"TPU_WORKER_ID": "3", "TPU_WORKER_HOSTNAMES": "t0,t1,t2,t3"}, "t0:28476"),
        (SLICES | {"TPU_WORKER_ID": "1", "TPU_WORKER_HOSTNAMES": "u0,u1"}, "t0:28476"),
        ({"JAX_NUM_PROCESSES": "4", "JAX_PROCESS_ID": "3", "JAX_COORDINATOR_ADDRESS": "job-0.job:29500"}, "job-0.job:"),
        (PET, "job-0.job:29500"),
        (PET | {"PET_NNODES": "2", "PET_NODE_RANK": "1"} | TORCH, "node0:29500"),
    ],
)
def test_the_fourth_of_four(rank_in, environment, coordinator):
    rank = rank_in(environment)
    assert (rank.index, rank.size) == (3, 4) and rank.coordinator.startswith(coordinator)
    assert rank_in(environment, coordinator="x:1").coordinator == "x:1"
    assert rank_in(environment, process_count=1) == Rank()
    with pytest.raises(UserError, match=r"one of 4 processes.*train alone"):
        pretrain(output_dir="run")
    assert os.listdir() == []
    refuse_lone_rank(MeshSettings(process_count=1))


def test_a_jobs_processes_agree_on_a_port_and_other_jobs_get_another(rank_in):
    first, same, other = (rank_in(SRUN | x).coordinator for x in ({}, {"SLURM_PROCID": "0"}, {"SLURM_JOB_ID": "10"}))
    assert first == same != other


def test_a_batch_script_is_one_process_that_may_start_others(rank_in):
    assert rank_in(SBATCH | {"SLURM_STEPMGR": "n01"}) == Rank() and rank_in(SBATCH, process_count=2) == Rank(0, 2)


def test_tpu_estimator_is_one_client_whatever_hosts_the_tpu_has(rank_in):
    rank_in({"TPU_WORKER_ID": "0", "TPU_WORKER_HOSTNAMES": "t0,t1"})
    refuse_lone_rank(MeshSettings(use_tpu=True))
    rank_in(SRUN)
    with pytest.raises(UserError, match="train alone"):
        refuse_lone_rank(MeshSettings(use_tpu=True))


@needs_jax
def test_a_tpu_vm_finds_its_pod_in_its_metadata(monkeypatch):
    from jax._src.clusters import cloud_tpu_cluster

    answers = {
        "worker-network-endpoints": "a:b:10.0.0.5,a:b:10.0.0.6",
        "agent-worker-number": "1",
        "tpu-env": "ACCELERATOR_TYPE: 'v5litepod-16'",
    }
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(cloud_tpu_cluster, "get_metadata", lambda key: (answers[key], 200))
    monkeypatch.setattr(cloud_tpu_cluster, "running_in_cloud_tpu_vm", True)
    monkeypatch.setattr(cloud_tpu_cluster.GceTpuCluster, "wait_for_coordinator", lambda *_: None)
    assert processes._rank(RunSettings(platform="tpu")) == Rank(1, 2, "10.0.0.5:28476", "the TPU pod")


@pytest.mark.parametrize(
    ("environment", "flags", "message"),
    [
        ({}, {"process_count": 2, "process_index": 1}, "--coordinator is missing"),
        ({}, {"process_count": 2, "process_index": 2, "coordinator": "a:1"}, "Count from 0"),
        ({}, {"process_count": 2, "process_index": 1, "coordinator": "a"}, "host:port"),
        ({}, {"process_count": 2, "platform": None}, "needs --platform"),
        ({}, {"process_count": 2, "mesh_shape": "all:3"}, "can't share equally"),
        ({}, {"use_tpu": True}, "different backends"),
        ({"TPU_ACCELERATOR_TYPE": "v6e-8"}, {"use_tpu": True, "platform": None}, "use --platform tpu"),
        ({}, {"simulate_tpu": True, "tpu_topology": "v5p-8", "platform": None}, "use --platform tpu"),
        (TORCH | {"RANK": "x"}, {}, r"\$RANK is 'x'"),
        (TORCH, {"process_count": 2}, "has 4 processes"),
        (MPI, {}, "Open MPI does not say where"),
        (tf_config("ps", 0), {}, "chief or one of the workers"),
    ],
)
def test_mistakes(monkeypatch, environment, flags, message):
    monkeypatch.setattr(os, "environ", environment)
    with pytest.raises(UserError, match=message):
        settings = RunSettings(**{"platform": "cpu"} | flags)
        plan_for(settings)


_RANGES = st.lists(st.sampled_from(["7", "007", "01-12", "998-1002"]), min_size=1, max_size=3)
_HOSTS = st.lists(st.tuples(st.text("ab1.-", min_size=1, max_size=4), st.none() | _RANGES), min_size=1, max_size=3)


@given(st.lists(_HOSTS, min_size=1, max_size=3))
def test_the_first_of_slurms_hosts(hosts):
    text = ",".join("".join(word + (f"[{','.join(each)}]" if each else "") for word, each in host) for host in hosts)
    assert first_slurm_host(text) == "".join(word + (each[0].split("-")[0] if each else "") for word, each in hosts[0])
