"""Our placement mesh, for the caller's own graphs."""

from collections.abc import Sequence
from typing import Any

from mtf_bert.backends.local import local_devices
from mtf_bert.backends.shared_mesh import SharedMeshImpl
from mtf_bert.compat import mtf, tf
from mtf_bert.messages import UserError


class QuickMeshImpl(SharedMeshImpl):
    """Takes the place of `mtf.placement_mesh_impl.PlacementMeshImpl`, with the same results.

    Processors on one device compute and store what they have in common once, and a CPU gives each matmul to the kernel
    that is quickest at it. Each serves one `tf.Graph`.

    Args:
        shape, layout: as for any mesh implementation, such as `"data:2,model:2"` and `"batch:data,num_heads:model"`.
        devices: one for each processor. Default: this machine's GPUs, shared out evenly, or else its CPU.
    """

    def __init__(self, shape: Any, layout: Any, devices: Sequence[str] | None = None) -> None:
        size = mtf.convert_to_shape(shape).size
        if devices is None:
            found = local_devices()
            devices = [found[pnum * min(size, len(found)) // size] for pnum in range(size)]
        if isinstance(devices, str) or len(devices) != size:
            raise UserError(f"the mesh has {size} processors. Give a list of {size} devices, or leave them out.")
        super().__init__(shape, layout, [each or "/device:CPU:0" for each in devices])
        self._graph: tf.Graph | None = None

    def LaidOutVariable(self, variable: mtf.Variable, _: Any) -> Any:
        self._graph = self._graph or tf.get_default_graph()
        if self._graph is not tf.get_default_graph():
            raise UserError("a QuickMeshImpl holds the variables of one tf.Graph. Make another for this one.")
        return super().LaidOutVariable(variable, _)
