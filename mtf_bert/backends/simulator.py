"""Executes a TPU program on this machine's CPU, one replica for each core of a described TPU."""

from typing import Any

from mtf_bert.backends.backend import session_config
from mtf_bert.backends.compile_check import check_compiles
from mtf_bert.backends.replicas import unroll_replicas
from mtf_bert.backends.tpu import TpuBackend
from mtf_bert.compat import tf
from mtf_bert.config.mesh import MeshSettings
from mtf_bert.layout.backend_choice import plan_for, simulated_topology
from mtf_bert.layout.topology import topology_named


class _SimulatedSession(tf.Session):
    """Takes the tensors of `graph`, and runs their namesakes in its rewritten copy."""

    def __init__(self, graph: tf.Graph) -> None:
        super().__init__(graph=graph)
        self._rewritten: tf.Session | None = None

    def _current(self) -> tf.Session:
        if self._rewritten is None:
            check_compiles(self.graph)
            with tf.Graph().as_default() as copy:
                tf.import_graph_def(unroll_replicas(self.graph.as_graph_def()), name="")
            self._rewritten = tf.Session(graph=copy, config=session_config())
        return self._rewritten

    def _names(self, fetches: Any) -> Any:
        if isinstance(fetches, dict):  # not tf.nest, which would sort the keys: they may be hooks
            return {key: self._names(value) for key, value in fetches.items()}
        if isinstance(fetches, list | tuple):
            return [self._names(each) for each in fetches]
        return self.graph.as_graph_element(fetches).name

    def run(self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None) -> Any:
        feeds = {self._names(key): value for key, value in (feed_dict or {}).items()}
        return self._current().run(self._names(fetches), feeds, options, run_metadata)

    def close(self) -> None:
        super().close()  # first, so that a call which is cut short finds this session closed
        if self._rewritten is not None:
            self._rewritten.close()


class SimulatedTPU:
    """Simulates a TPU such as `v3-8` on the CPU, for programs that build their own `SimdMeshImpl`.

    Build the whole graph with `tf.tpu.replicate` on `device_assignment`; then run it in `session()`.
    """

    def __init__(self, topology: str = "v3-8") -> None:
        described = topology_named(topology)
        hosts = described.hosts()
        physical = tf.tpu.experimental.Topology(mesh_shape=described.shape, device_coordinates=hosts)
        self._system = tf.tpu.experimental.TPUSystemMetadata(described.cores, len(hosts), len(hosts[0]), physical, [])
        self.device_assignment = tf.tpu.experimental.DeviceAssignment.build(physical, num_replicas=described.cores)

    def session(self, graph: tf.Graph | None = None) -> tf.Session:
        """Returns a session for `graph`, or the default graph. Its first run checks that XLA compiles the program."""
        return _SimulatedSession(graph or tf.get_default_graph())


def open_simulated_tpu(settings: MeshSettings) -> TpuBackend:
    tpu = SimulatedTPU(simulated_topology(settings).name)
    return TpuBackend(
        plan_for(settings),
        [],
        system=tpu._system,  # noqa: SLF001
        make_session=lambda target, graph, config: tpu.session(graph),
        iterations_per_loop=settings.iterations_per_loop,
        name="simulated_tpu",
        target="simulated",
        job="tpu_worker",
    )
