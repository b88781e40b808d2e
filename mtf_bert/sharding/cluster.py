"""The cluster backend: processors placed on `tf.distribute.Server` workers. The first also reads the input."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mtf_bert.compat import environment, internals, mtf, tf
from mtf_bert.config.mesh import MeshSettings
from mtf_bert.layout.hardware import plan_for, worker_addresses
from mtf_bert.messages import UserError, warn
from mtf_bert.process import held_stderr
from mtf_bert.sharding.backend import Backend, session_config
from mtf_bert.sharding.lease import leased
from mtf_bert.sharding.liveness import Watch

_JOB = "mesh"  # a session may not call its workers by the name that they started under


def _cpu_of(task: int) -> str:
    return f"/job:{_JOB}/replica:0/task:{task}/device:CPU:0"


def _config(addresses: Sequence[str]) -> tf.ConfigProto:
    """The session names the workers itself, so that the trainer's list and its order are what count."""
    config = session_config()
    config.cluster_def.CopyFrom(tf.train.ClusterSpec({_JOB: list(addresses)}).as_cluster_def())
    return config


@dataclass(kw_only=True)
class ClusterBackend(Backend):
    addresses: list[str]
    watch: Watch

    name = "cluster"
    host = _cpu_of(0)

    def __post_init__(self) -> None:
        self.target = f"grpc://{self.addresses[0]}"

    def session_config(self) -> tf.ConfigProto:
        return _config(self.addresses)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with leased(self.watch, self.addresses[0]), internals.sessions_from(self.watch.session):
            yield

    def variable_placer(self, params: Mapping[str, Any]) -> Any:
        return mtf.utils.BalancedVariablePlacer([_cpu_of(task) for task in range(len(self.addresses))])


def open_cluster(settings: MeshSettings) -> ClusterBackend:
    addresses = worker_addresses(settings.workers)
    watch = Watch(addresses)
    watch.check()
    with contextlib.closing(watch.session(f"grpc://{addresses[0]}", tf.Graph(), _config(addresses))) as session:
        found = [tf.DeviceSpec.from_string(device.name) for device in watch.call(session.list_devices)]
    gpus = sorted(
        (spec for spec in found if spec.device_type == "GPU"), key=lambda spec: (spec.task, spec.device_index)
    )
    without = [address for task, address in enumerate(addresses) if all(spec.task != task for spec in gpus)]
    if gpus and without:
        warn(f"{', '.join(without)}: no GPU, unlike the other workers. All run on their CPUs.")
    devices = [_cpu_of(task) for task in range(len(addresses))] if without else [spec.to_string() for spec in gpus]
    plan = plan_for(settings, len(devices))
    if plan.size < len(devices):
        warn(f"the mesh {plan.mesh_shape} uses only {plan.size} of the cluster's {len(devices)} devices.")
    return ClusterBackend(plan, devices, settings.xla, addresses=addresses, watch=watch)


def start_server(addresses: Sequence[str], index: int) -> Any:
    try:
        with environment.defaults(), held_stderr():
            return tf.distribute.Server({"worker": list(addresses)}, "worker", index, "grpc", session_config())
    except tf.errors.OpError as error:
        raise UserError(f"can't listen on {addresses[index]}: {error.message}. Is the port in use?") from None
