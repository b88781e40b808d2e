"""Variables whose masters have logical shapes and whose slices may be padded, and their seeded first values."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

from mtf_bert.compat import mtf, tf, tf2
from mtf_bert.config.weight_record import Dims, Place, Weight
from mtf_bert.layout.plan import Plan
from mtf_bert.ops.split_weights import Gathered


class PaddedDimension(mtf.Dimension):
    """Equal to the plain dimension of its padded size, so mtf needs to know nothing of padding."""

    logical_size: int


def padded_dimension(name: str, size: int, parts: int) -> mtf.Dimension:
    dim = PaddedDimension(name, size + -size % parts)
    dim.logical_size = size
    return dim


def logical_size(dim: mtf.Dimension) -> int:
    return getattr(dim, "logical_size", dim.size)


class SeededNormal:
    """A truncated normal that depends only on the seed and the variable's name, not on what else the graph holds."""

    def __init__(self, deviation: float, seed: int) -> None:
        self._deviation, self._seed = deviation, seed

    def __call__(self, shape: Sequence[int], dtype: Any = None, partition_info: Any = None) -> tf.Tensor:
        digest = hashlib.sha256(f"{self._seed}/{tf2.get_current_name_scope()}".encode()).digest()
        key = tf.constant([int.from_bytes(digest[i : i + 7], "little") for i in (0, 7)], tf.int64)
        values = tf.raw_ops.StatelessTruncatedNormal(shape=shape, seed=key) * self._deviation
        return tf.cast(values, dtype or tf.float32)


class _Variable(mtf.Variable):
    def __init__(
        self,
        mesh: mtf.Mesh,
        name: str,
        shape: mtf.Shape,
        initializer: Any,
        record: Weight | None,
        frozen_as: tf.DType | None = None,
    ) -> None:
        dtype = mtf.VariableDType(frozen_as or tf.float32)
        logical = mtf.Shape([mtf.Dimension(dim.name, logical_size(dim)) for dim in shape])
        super().__init__(mesh, name, logical, dtype, initializer, record is not None, use_resource=True)
        self.record, self.is_frozen = record, frozen_as is not None
        self._outputs = [mtf.Tensor(self, shape, dtype.slice_dtype)]
        self._padding = [[0, dim.size - logical_size(dim)] for dim in shape]
        self.is_padded = shape != logical
        self.slices: list[Any] = []  # of each lowering, so that `Pretrained` can fill them
        # mtf.Lowering stacks variables whose dtypes have equal attributes, and stacking would bypass the padding.
        dtype.owner = self.name

    def get_master(self) -> Any:
        if not self.is_padded:
            return self._master
        with tf.device(self.master_device):
            return tf.pad(self._master, self._padding)

    def assign_to_master(self, val: tf.Tensor) -> Any:
        with tf.device(self.master_device):
            if self.is_padded:
                val = tf.slice(val, [0] * len(self._padding), self._master.shape.as_list())
            return self._master.assign(val, read_value=False)

    def lower(self, lowering: mtf.Lowering) -> None:
        mesh_impl = lowering.mesh_impl(self)
        super().lower(lowering)
        self.slices.append(lowering.variables[self])
        # One read a step. Otherwise each use reads again, and may see what this step has already written.
        lowering.tensors[self.value] = mesh_impl.slicewise(tf.convert_to_tensor, lowering.tensors[self.value])


class SplitWeightsMesh(mtf.Mesh):
    """A mesh whose weights are stored split over the batch's axis. Lower its operations as `scheduled` orders them."""

    def __init__(self, graph: mtf.Graph, name: str, placer: Any, plan: Plan) -> None:
        super().__init__(graph, name, placer)
        self._plan = plan
        self._block: Place | None = None
        self._dims: dict[str, Sequence[mtf.Dimension]] = {}
        self._gathered: dict[Weight, mtf.Tensor] = {}

    def stored_dims(self, record: Weight, dims: Sequence[mtf.Dimension]) -> Sequence[mtf.Dimension]:
        """Returns a new weight's dimensions. One takes the batch's name, and so is split as the batch is."""
        axis = self._plan.axis_for_weight(record)
        if axis is None:
            return dims
        self._dims[record.name], size = dims, dims[axis].size + -dims[axis].size % self._plan.parts("batch")
        return [*dims[:axis], padded_dimension("batch", logical_size(dims[axis]), size), *dims[axis + 1 :]]

    def read(self, var: mtf.Variable) -> mtf.Tensor:
        """Returns the weight for the model. Each pass through a block gets its own, and scatters its own gradient."""
        if var.name not in self._dims:
            return var.value
        record = record_of(var)
        if record.block not in (None, self._block):
            self._block, self._gathered = record.block, {key: x for key, x in self._gathered.items() if not key.block}
        if record not in self._gathered:
            self._gathered[record] = Gathered(var.value, self._dims[var.name], var.value.dtype).outputs[0]
        return self._gathered[record]

    def gathered_bytes(self, x: mtf.Tensor) -> int:
        """Returns the bytes that a processor holds of `x`, once it is whole along the batch's axis."""
        return x.dtype.size * x.size // math.prod(self._plan.parts(dim.name) for dim in x.shape if dim.name != "batch")


def full_name(name: str) -> str:
    scope = tf.get_variable_scope().name
    return f"{scope}/{name}" if scope else name


def _logical(dims: Dims) -> Dims:
    return tuple((dim[0], logical_size(dim)) for dim in dims)


def weight(mesh: mtf.Mesh, record: Weight, initializer: Any, frozen_as: tf.DType | None = None) -> mtf.Tensor:
    """Like `mtf.get_variable`, in float32. Padding starts as zeros and is never saved.

    The record's name is taken within the current variable scope, and its dimensions are mtf's, with their padding.
    A weight that is `frozen_as` a type is held in that type, and is neither trained nor saved.
    """
    variables, dims = mesh.graph.name_to_variable, list(record.dims)
    name, is_split = full_name(record.name), isinstance(mesh, SplitWeightsMesh)
    if name not in variables:
        stored = mesh.stored_dims(record._replace(name=name), dims) if is_split else dims
        sizes = map(_logical, (record.outputs, record.inputs, record.experts))
        logical = Weight(name, record.role, record.place, *sizes)
        variables[name] = _Variable(mesh, record.name, mtf.Shape(stored), initializer, logical, frozen_as)
    value = mesh.read(variables[name]) if is_split else variables[name].value
    return value if value.shape.dims == dims else mtf.reshape(value, dims)  # models that share it may name it apart


def state(mesh: mtf.Mesh, name: str, dims: Sequence[mtf.Dimension], initializer: Any) -> mtf.Tensor:
    """Like `weight`, for a variable that is not trained."""
    variables, scoped = mesh.graph.name_to_variable, full_name(name)
    if scoped not in variables:
        variables[scoped] = _Variable(mesh, name, mtf.Shape(dims), initializer, None)
    return variables[scoped].value


def record_of(var: mtf.Variable) -> Weight:
    if isinstance(var, _Variable) and var.record:
        return var.record
    return Weight.of_users(var.name, tuple(var.shape.dims))


def is_frozen(var: mtf.Variable) -> bool:
    return isinstance(var, _Variable) and var.is_frozen


def master_shape(var: mtf.Variable) -> list[int]:
    """The shape in a checkpoint, for our variables and for stock ones."""
    return [logical_size(dim) if isinstance(var, _Variable) else dim.size for dim in var.shape]
