"""A task's mtf graph over a batch of features, and its lowering."""

from collections.abc import Mapping
from typing import Any

from mtf_bert.compat import mtf
from mtf_bert.data.stream import IS_REAL, Features
from mtf_bert.training.task import Context, Task, all_features
from mtf_bert.weights.source import Source
from mtf_bert.weights.warm_start import WarmStart


class TaskGraph:
    def __init__(self, task: Task, features: Features, context: Context, mesh_impl: Any, placer: Any = None) -> None:
        self._mesh, self._mesh_impl = mtf.Mesh(mtf.Graph(), "mesh", placer), mesh_impl
        self._is_training = context.is_training
        inputs = {}
        for name, names in {**all_features(task), IS_REAL: ()}.items():
            dims = map(mtf.Dimension, ("batch", *names), features[name].shape.as_list())
            inputs[name] = mtf.import_tf_tensor(self._mesh, features[name], list(dims))
        self.result = task.build(inputs, context)

    def lower(self, exports: Mapping[str, mtf.Tensor]) -> tuple[mtf.Lowering, Features]:
        whole = {name: mtf.anonymize(x) if x.shape.ndims else x for name, x in exports.items()}  # a TPU needs this
        lowering = mtf.Lowering(self._mesh.graph, {self._mesh: self._mesh_impl}, autostack=False)
        return lowering, {name: lowering.export_to_tf_tensor(x) for name, x in whole.items()}

    def warm_start(self, source: Source) -> WarmStart:
        """Unless it is about to be trained, no weight that an output depends on may be left random."""
        graph = self._mesh.graph
        needed = set() if self._is_training else set(self.result.outputs.values())
        for operation in reversed(graph.operations):
            if needed.intersection(operation.outputs):
                needed.update(operation.inputs)
        required = {var.name for var in graph.trainable_variables if var.value in needed}
        return WarmStart.checked(source, [var._master for var in graph.trainable_variables], required)
