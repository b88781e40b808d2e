"""Which of a run's processes this is: from flags, or from what a launcher put in the environment."""

import json
import os
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from typing import Any

from mtf_bert.config.mesh import MeshSettings
from mtf_bert.layout.addresses import join_address, split_address
from mtf_bert.messages import UserError, quote

LOOPBACK = "127.0.0.1"
_FIRST_PORT, _PORTS = 20000, 9000  # below the ports that systems hand out, and below PyTorch's
POD_PORT = 28476
_ALL_FLAGS = "give --process_count, --process_index and --coordinator"


@dataclass(frozen=True)
class Rank:
    index: int = 0
    size: int = 1
    """How many processes the run has."""
    coordinator: str | None = None
    """Where process 0 listens. Without it, all are started on this machine."""
    launcher: str = ""


def _number(name: str) -> int:
    value = os.environ.get(name, "").strip()
    if not re.fullmatch(r"\d{1,9}", value, re.ASCII):
        raise UserError(f"${name} is {quote(value)}, not a number. Correct it, or {_ALL_FLAGS}.")
    return int(value)


def _port_of(job: str) -> int:
    """All processes of a job agree on it, and jobs that share a machine seldom do."""
    return _FIRST_PORT + zlib.crc32(job.encode()) % _PORTS


def _torchrun() -> Rank | None:
    if not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        return None
    size, coordinator = _number("WORLD_SIZE"), None
    if {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        is_one_machine = os.environ.get("LOCAL_WORLD_SIZE") == str(size)
        is_taken = "TORCHELASTIC_RUN_ID" in os.environ  # torchrun keeps a store of its own at that port
        host = LOOPBACK if is_one_machine else os.environ["MASTER_ADDR"]
        coordinator = join_address(host, _number("MASTER_PORT") + is_taken)
    return Rank(_number("RANK"), size, coordinator, "$WORLD_SIZE")


def _open_mpi() -> Rank | None:
    if "OMPI_COMM_WORLD_SIZE" not in os.environ:
        return None
    size, job = _number("OMPI_COMM_WORLD_SIZE"), os.environ.get("PMIX_NAMESPACE", "")
    # It doesn't say on which machine rank 0 is.
    host = LOOPBACK if os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(size) else os.environ.get("MASTER_ADDR")
    address = join_address(host, _port_of(job)) if host else None
    return Rank(_number("OMPI_COMM_WORLD_RANK"), size, address, "Open MPI")


def first_slurm_host(nodes: str) -> str:
    """Returns `gpu07` for a list such as `gpu[07-09,12],cpu1`."""
    return re.sub(r"\[(\d*)[^][]*\]", r"\1", nodes).partition(",")[0].strip()


def _slurm() -> Rank | None:
    """A batch script has most of these variables too, but is one process. Only `srun` starts a step."""
    if "SLURM_PROCID" not in os.environ or not any(name.startswith("SLURM_STEP_") for name in os.environ):
        return None
    size = _number("SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in os.environ else "SLURM_NTASKS")
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST", "")
    host = LOOPBACK if os.environ.get("SLURM_STEP_NUM_NODES") == "1" else first_slurm_host(nodes)
    job = f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"
    return Rank(_number("SLURM_PROCID"), size, join_address(host, _port_of(job)) if host else None, "SLURM")


def _tf_config() -> tuple[dict[str, list[str]], str | None, int | None]:
    """Returns the addresses of each job in $TF_CONFIG, and this process's job and index, where it has them."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG", "").strip() or "{}")
        cluster, task = config.get("cluster", {}), config.get("task", {})
        if not isinstance(cluster.get("worker", []), list):
            raise TypeError
        jobs = {job: list(map(str, addresses)) for job, addresses in cluster.items() if isinstance(addresses, list)}
        index = int(task["index"]) if task.get("type") == "worker" else int(task.get("index", 0)) if task else None
        return jobs, task.get("type"), index
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        raise UserError(
            'can\'t read $TF_CONFIG. Unset it, or write it like {"cluster": {"worker": ["a:2222", "b:2222"]}}.'
        ) from None


def _tensorflow() -> Rank | None:
    jobs, own_job, own_index = _tf_config()
    tasks: list[tuple[str | None, int | None]] = [
        (job, index) for job in ("chief", "master", "worker") for index in range(len(jobs.get(job, [])))
    ]
    if not tasks:
        return None
    if (own_job, own_index) not in tasks:
        raise UserError(
            "the task in $TF_CONFIG must be the chief or one of the workers that it lists. "
            f"Correct it, or {_ALL_FLAGS}."
        )
    return Rank(tasks.index((own_job, own_index)), len(tasks), jobs[str(tasks[0][0])][0], "$TF_CONFIG")


def _kubeflow_jax() -> Rank | None:
    """Kubeflow Trainer's runtime for JAX sets these."""
    if not {"JAX_NUM_PROCESSES", "JAX_PROCESS_ID"} <= os.environ.keys():
        return None
    coordinator = os.environ.get("JAX_COORDINATOR_ADDRESS")
    return Rank(_number("JAX_PROCESS_ID"), _number("JAX_NUM_PROCESSES"), coordinator, "$JAX_NUM_PROCESSES")


def _kubeflow_torch() -> Rank | None:
    """Its runtime for PyTorch sets torchrun's own options. Without torchrun, each node is one process."""
    if not {"PET_NNODES", "PET_NODE_RANK"} <= os.environ.keys():
        return None
    coordinator = None
    if {"PET_MASTER_ADDR", "PET_MASTER_PORT"} <= os.environ.keys():
        coordinator = join_address(os.environ["PET_MASTER_ADDR"], _number("PET_MASTER_PORT"))
    return Rank(_number("PET_NODE_RANK"), _number("PET_NNODES"), coordinator, "$PET_NNODES")


def _tpu_pod() -> Rank | None:
    """Kubernetes names one slice's hosts in these. A TPU VM has them in its metadata, which JAX asks later."""
    hosts = os.environ.get("TPU_WORKER_HOSTNAMES", "").replace(",", " ").split()
    slices = _number("MEGASCALE_NUM_SLICES") if hosts and "MEGASCALE_NUM_SLICES" in os.environ else 1
    if len(hosts) * slices <= 1:
        return None
    index, first = _number("TPU_WORKER_ID"), hosts[0]
    if slices > 1:
        index += len(hosts) * _number("MEGASCALE_SLICE_ID")
        first = re.sub(r":\d+$", "", os.environ.get("MEGASCALE_COORDINATOR_ADDRESS", ""))  # that port is libtpu's
    return Rank(index, len(hosts) * slices, join_address(first, POD_PORT) if first else None, "the TPU pod")


# One launcher may run inside another, as torchrun does under srun. The innermost comes first.
_OF_ANY_DEVICE: tuple[Callable[[], Rank | None], ...] = (_torchrun, _open_mpi, _slurm, _kubeflow_jax, _kubeflow_torch)
_LAUNCHERS = (*_OF_ANY_DEVICE, _tensorflow, _tpu_pod)


def _launched(launchers: Sequence[Callable[[], Rank | None]]) -> Rank | None:
    return next(filter(None, (launcher() for launcher in launchers)), None)


def refuse_lone_rank(settings: MeshSettings) -> None:
    """Without --platform, each of a launcher's processes would train a model of its own."""
    if settings.platform or settings.process_count == 1:
        return
    # TPUEstimator is one client, whose environment may describe the TPU's hosts.
    launched = _launched(_OF_ANY_DEVICE if settings.use_tpu or settings.simulate_tpu else _LAUNCHERS)
    if launched and launched.size > 1:
        raise UserError(
            f"this is one of {launched.size} processes, by {launched.launcher}, and each would train alone.\n"
            "To train one model, add --platform cpu, gpu or tpu. For separate runs, give each --process_count 1 and "
            "its own --output_dir."
        )


def find_rank(settings: MeshSettings) -> Rank:
    """Flags win over a launcher, whose environment counts only with --platform."""
    flags: tuple[Any, ...] = (settings.process_index, settings.process_count, settings.coordinator)
    is_alone = settings.process_count == 1 and not settings.process_index
    if not settings.platform or is_alone:
        return Rank()
    launched = None if None not in flags else _launched(_LAUNCHERS)
    if launched is None or launched.size == 1:
        if settings.process_index is None and settings.coordinator is None:
            return Rank(0, settings.process_count or 1)
        if None in flags:
            missing = ("process_index", "process_count", "coordinator")[flags.index(None)]
            raise UserError(
                f"--{missing} is missing. Give each process --process_count, --process_index and --coordinator; "
                "or give --process_count alone, which starts them all on this machine."
            )
        launched = Rank()
    elif settings.process_index is None and settings.process_count not in (None, launched.size):
        raise UserError(
            f"--process_count is {settings.process_count}, but {launched.launcher} has {launched.size} processes. "
            "Leave the flag out."
        )
    rank = Rank(
        *(found if flag is None else flag for flag, found in zip((*flags, None), astuple(launched), strict=True))
    )
    if rank.coordinator is None:
        raise UserError(f"{rank.launcher} does not say where process 0 runs. Give --coordinator HOST:PORT.")
    if rank.index >= rank.size:
        raise UserError(f"this is process {rank.index}, but there are {rank.size} processes. Count from 0.")
    split_address(rank.coordinator)
    return rank
