"""What every backend provides, and the local one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mtf_bert.compat import environment, mtf, tf, tf2
from mtf_bert.layout.plan import Plan
from mtf_bert.sharding.shared_mesh import SharedMeshImpl


def session_config() -> tf.ConfigProto:
    config = tf.ConfigProto(allow_soft_placement=True)
    config.gpu_options.allow_growth = True
    # The graph arrives fused and shared already. Grappler and the older passes would add seconds and gain nothing.
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    return config


@dataclass
class Backend:
    """Processors placed on `devices`, which this process or the server at `target` runs."""

    name: str
    plan: Plan
    devices: list[str]
    target: str = ""

    def session_config(self) -> tf.ConfigProto:
        return session_config()

    def variable_placer(self, params: Mapping[str, Any]) -> Any:
        """Where master variables go; None for this machine's CPU."""
        return None

    def mesh_impl(self, params: Mapping[str, Any]) -> mtf.MeshImpl:
        """Neighbours along the last axis, which exchange the most, share a device where any must."""
        size = self.plan.size
        used = min(size, len(self.devices))
        return SharedMeshImpl(
            self.plan.mesh_shape, self.plan.layout, [self.devices[pnum * used // size] for pnum in range(size)]
        )


def local_devices() -> list[str]:
    with environment.held_stderr():  # looking for a GPU is noisy where there is none
        gpus = tf2.config.get_visible_devices("GPU")
    count = sum(len(tf2.config.get_logical_device_configuration(gpu) or [gpu]) for gpu in gpus)
    return [f"/device:GPU:{number}" for number in range(count)] or ["/device:CPU:0"]
