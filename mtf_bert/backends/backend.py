"""What every backend provides."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mtf_bert.backends.shared_mesh import SharedMeshImpl
from mtf_bert.compat import mtf, tf
from mtf_bert.layout.plan import Plan


def session_config() -> tf.ConfigProto:
    config = tf.ConfigProto(allow_soft_placement=True, isolate_session_state=True)
    config.gpu_options.allow_growth = True
    # The graph arrives fused and shared already. Grappler and the older passes would add seconds and gain nothing.
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    return config


@dataclass
class Backend:
    """Processors placed on `devices`. As it stands, this is the local backend."""

    plan: Plan
    devices: list[str]
    xla: bool = False

    name = "local"
    target = ""
    """The server that runs the graph; empty for this process."""
    host = "/device:CPU:0"
    """Where the input is read and the step is kept."""

    def session_config(self) -> tf.ConfigProto:
        config = session_config()
        config.device_count["CPU"] = max(sum("CPU" in device for device in self.devices), 1)
        return config

    def active(self) -> contextlib.AbstractContextManager[Any]:
        """Graphs are built and sessions opened inside this."""
        return contextlib.nullcontext()

    def variable_placer(self, params: Mapping[str, Any]) -> Any:
        """Where master variables go; None for this machine's CPU."""
        return None

    def processor_devices(self) -> list[str]:
        """Neighbours along the last axis, which exchange the most, share a device where any must."""
        size = self.plan.size
        return [self.devices[pnum * min(size, len(self.devices)) // size] for pnum in range(size)]

    def mesh_impl(self, params: Mapping[str, Any]) -> mtf.MeshImpl:
        return SharedMeshImpl(self.plan.mesh_shape, self.plan.layout, self.processor_devices(), self.xla)
