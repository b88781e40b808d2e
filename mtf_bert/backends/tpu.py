"""The TPU backend: one program, run by every core, on `SimdMeshImpl`."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mtf_bert.backends.backend import Backend
from mtf_bert.backends.collectives import add_before_reducing
from mtf_bert.backends.liveness import Watch
from mtf_bert.compat import internals, mtf, tf
from mtf_bert.config.mesh import MeshSettings
from mtf_bert.layout.backend_choice import plan_for
from mtf_bert.messages import DeviceLost, UserError

_PROGRAM_BYTES_A_REPLICA = 300_000_000  # host 0 keeps the compiled programs
_DEFAULT_JOB = "tpu_worker"


class ExactSimdMeshImpl(mtf.simd_mesh_impl.SimdMeshImpl):
    def slicewise(self, fn: Callable[..., Any], *inputs: Any) -> Any:
        return add_before_reducing(self, fn, inputs) or super().slicewise(fn, *inputs)

    def alltoall(self, x: Any, mesh_axis: int, split_axis: int, concat_axis: int) -> Any:
        """The stock one rounds float32 to bfloat16."""
        groups = self._create_group_assignment([mesh_axis])
        exchanged = tf.raw_ops.AllToAll(
            input=x.to_laid_out_tensor().one_slice,
            group_assignment=groups,
            concat_dimension=concat_axis,
            split_dimension=split_axis,
            split_count=len(groups[0]),
        )
        return self.LaidOutTensor([exchanged])


@dataclass(kw_only=True)
class TpuBackend(Backend):
    """The simulator differs only in where `system` and the sessions come from."""

    system: Any
    make_session: Callable[..., Any]
    iterations_per_loop: int
    name: str = "tpu"
    target: str = ""
    job: str | None = None
    cluster: Any = None

    def __post_init__(self) -> None:
        self.host = f"/job:{self.job}/task:0/device:CPU:0" if self.job else "/device:CPU:0"

    def session_config(self) -> tf.ConfigProto:
        return tf.ConfigProto(allow_soft_placement=True, isolate_session_state=True, cluster_def=self.cluster)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with (
            internals.known_tpu_system(self.system),
            internals.sessions_from(self.make_session),
            internals.causes_first(),
            internals.control_flow_v1(),
        ):
            yield

    def variable_placer(self, params: Mapping[str, Any]) -> Any:
        context = params["context"]
        hosts = [context.tpu_host_placement_function(host_id=host) for host in range(context.num_hosts)]
        reserved = [_PROGRAM_BYTES_A_REPLICA * context.num_replicas] + [0] * (len(hosts) - 1)
        return mtf.utils.BalancedVariablePlacer(hosts, reserved)

    def _assignment(self) -> Any:
        return tf.tpu.experimental.DeviceAssignment.build(self.system.topology, num_replicas=self.system.num_cores)

    def processor_devices(self) -> list[str]:
        assignment = self._assignment()
        order = internals.logical_to_physical(list(self.plan.mesh.values()), assignment)
        return [assignment.tpu_device(replica, job=self.job) for replica in order]

    def mesh_impl(self, params: Mapping[str, Any]) -> mtf.MeshImpl:
        assignment = params["context"].device_assignment
        order = internals.logical_to_physical(list(self.plan.mesh.values()), assignment)
        return ExactSimdMeshImpl(self.plan.mesh_shape, self.plan.layout, None, assignment, order)


def _resolve(settings: MeshSettings) -> tuple[str, Any]:
    """The address of the TPU's first host, and the cluster of all, if it has a name."""
    name = settings.master or settings.tpu_name or os.environ.get("TPU_NAME") or "local"
    if name == "local":
        return "", None
    if ":" in name:
        return "grpc://" + name.removeprefix("grpc://"), None
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(name, settings.tpu_zone, settings.gcp_project)
        return resolver.master(), resolver.cluster_spec().as_cluster_def()
    except (OSError, RuntimeError, ValueError) as error:
        if "not yet ready" in str(error):  # being created, or pre-empted
            raise DeviceLost(str(error)) from None
        raise UserError(
            f"can't look up the TPU '{name}': {error}\n"
            "Check --tpu_name, --tpu_zone and --gcp_project, or give --master."
        ) from None


def open_tpu(settings: MeshSettings) -> TpuBackend:
    target, cluster = _resolve(settings)
    hosts = list(cluster.job[0].tasks.values()) if cluster else [target.removeprefix("grpc://")] if target else []
    watch = Watch(hosts)
    watch.check()
    try:
        system = watch.call(lambda: internals.query_tpu_system(target, cluster))
    except RuntimeError as error:
        if "Cannot find any TPU cores" not in str(error):
            raise
        raise UserError(
            f"there are no TPU cores {f'at {target}' if target else 'on this machine'}. Check --tpu_name, and that "
            "TensorFlow is a TPU build. To try the program without a TPU, use --simulate_tpu.\n"
            "A TPU after v4 needs --platform tpu in place of --use_tpu."
        ) from None
    return TpuBackend(
        plan_for(settings, system.num_cores),
        [],
        system=system,
        make_session=watch.session,
        iterations_per_loop=settings.iterations_per_loop,
        target=target,
        job=cluster.job[0].name if cluster else _DEFAULT_JOB if target else None,
        cluster=cluster,
    )
