"""Every call into JAX that is not public API. They are tested with JAX 0.10 and 0.11."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax._src import distributed, xla_bridge
from jax._src.clusters.cloud_tpu_cluster import GceTpuCluster
from jax._src.interpreters import mlir
from jax._src.lib import _jax, xla_client
from jax.extend.backend import get_compile_options


def key_value_client() -> Any:
    """Returns the client that `jax.distributed.initialize` made."""
    return distributed.global_state.client


def cpu_client(devices: int, index: int = 0, count: int = 1, host: str = "") -> Any:
    """Makes a client apart from JAX's own, which could have only one size, and would listen at the machine's name."""
    store = key_value_client() if count > 1 else None
    collectives = _jax.make_gloo_tcp_collectives(store, hostname=host) if store else None
    return xla_client.make_cpu_client(True, store, index, count, collectives, devices)


def tpu_pod() -> tuple[int, int, str] | None:
    """Asks a Cloud TPU VM's metadata server for this host's index, the number of hosts and the first host's name."""
    if not GceTpuCluster.is_env_present():
        return None
    host = GceTpuCluster.get_coordinator_address(60, None).rpartition(":")[0]
    return GceTpuCluster.get_process_id(), GceTpuCluster.get_process_count(), host


def register_plugins() -> None:
    """Lets JAX compile for its plugins' platforms. On a machine without their devices, they log a traceback."""
    logger = logging.getLogger(xla_bridge.__name__)
    with mock.patch.object(logger, "disabled", True):
        xla_bridge._discover_and_register_pjrt_plugins()  # noqa: SLF001


class Compiler:
    """Compiles programs with one replica on each of the `devices`."""

    def __init__(self, devices: Sequence[Any], xla_options: Mapping[str, Any]) -> None:
        self._client, self._devices = devices[0].client, list(devices)
        assignment = np.array([[device.id] for device in devices])
        self._options = get_compile_options(len(devices), 1, assignment, dict(xla_options), detailed_logging=False)

    def compile(self, text: str) -> Any:
        """For devices that are only described, the result can't be run."""
        if isinstance(self._client, _jax.CompileOnlyPyClient):
            with mlir.make_ir_context():
                module = mlir.ir.Module.parse(text)
                return self._client.compile(module, _jax.DeviceList(tuple(self._devices)), self._options)
        return self._client.compile_and_load(text, self._devices, self._options)

    def serialize(self, executable: Any) -> bytes:
        return self._client.serialize_executable(executable)

    def deserialize(self, content: bytes) -> Any:
        return self._client.deserialize_executable(content, self._devices, self._options)


def as_argument(shape: Sequence[int], dtype: Any, sharding: Any) -> Callable[[Any], Any]:
    """Makes what turns a result into one array that holds each local device's slice, without Python's overhead."""
    described = jax.core.ShapedArray(tuple(shape), np.dtype(dtype))
    unchecked = {"_skip_checks": True} if jax.__version_info__ < (0, 11) else {}  # later versions never check
    return xla_client.array_result_handler(described, sharding, committed=True, **unchecked)


def execute(executable: Any, arguments: Sequence[Any], handlers: Sequence[Callable[[Any], Any]]) -> list[Any]:
    """Starts a program. Each handler gets one of its results, as a list with an array for each local device."""
    return executable.execute_sharded(arguments).consume_with_handlers(handlers)
