"""How a function of slices becomes an mtf operation, and how an operation gets its own gradient."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from mtf_bert.compat import mtf, tf, tf2
from mtf_bert.compat.internals import call_traced, has_pending_allreduce

SliceFunction = Callable[..., Any]
Output = tuple[Any, Any]  # shape and dtype

FEWEST_COMPILED = 1 << 15
"""On fewer values, a kernel would never win back the time that XLA takes to compile it."""


def is_tpu(mesh_impl: mtf.MeshImpl) -> bool:
    """A mesh that is written for one processor may be for any platform, and says which."""
    return isinstance(mesh_impl, mtf.simd_mesh_impl.SimdMeshImpl) or getattr(mesh_impl, "platform", None) == "tpu"


@functools.lru_cache(maxsize=4096)
def _trace(function: SliceFunction, inputs: tuple[Any, ...], constants: tuple[tuple[str, Any], ...], xla: bool) -> Any:
    def bound(*slices: tf.Tensor) -> Any:
        return function(*slices, **dict(constants))

    bound.__name__ = function.__name__.strip("_")
    with tf.Graph().as_default():  # so that the trace holds on to nothing of the caller's graph, devices included
        return tf2.function(bound, jit_compile=xla, autograph=False).get_concrete_function(*inputs)


def _called(function: SliceFunction, slices: Sequence[tf.Tensor], constants: dict[str, Any], xla: bool) -> Any:
    """Calls `function` as one node of the graph. It is traced once for its shapes, however many blocks call it."""
    inputs = tuple(tf.TensorSpec(x.shape, x.dtype) for x in slices)
    return call_traced(_trace(function, inputs, tuple(constants.items()), xla), slices)


def fused(function: SliceFunction, *slices: tf.Tensor, **constants: Any) -> Any:
    """Call `function` as one XLA kernel: a pass or two over memory, and one graph node, whatever its length."""
    is_worth_compiling = max(x.shape.num_elements() for x in slices) >= FEWEST_COMPILED
    return _called(function, slices, constants, is_worth_compiling and tf.test.is_built_with_xla())


def slice_start(mesh_impl: mtf.MeshImpl, dim: mtf.Dimension) -> Any:
    """For `slicewise`: the index along `dim` at which each processor's slice starts."""
    axis = mesh_impl.tensor_dimension_to_mesh_axis(dim)
    if axis is None:
        return 0
    length = dim.size // mesh_impl.shape[axis].size
    return mesh_impl.slicewise(lambda coordinate: coordinate * length, mesh_impl.laid_out_pcoord(axis))


class _Kernel(mtf.Operation):
    has_gradient = False

    def __init__(
        self,
        function: SliceFunction,
        inputs: Sequence[mtf.Tensor],
        outputs: Sequence[Output],
        whole: Sequence[mtf.Dimension],
        starts: Sequence[mtf.Dimension],
        on_tpu: SliceFunction | None,
        on_gpu: SliceFunction | None,
        fuse: bool,
        linear_in: mtf.Tensor | None,
        constants: dict[str, Any],
    ) -> None:
        super().__init__(list(inputs), name=function.__name__.strip("_"))
        self._outputs = [
            mtf.Tensor(self, mtf.convert_to_shape(shape), dtype, index=i) for i, (shape, dtype) in enumerate(outputs)
        ]
        self._function, self._on_tpu, self._on_gpu, self._fuse = function, on_tpu or function, on_gpu or function, fuse
        self._whole, self._starts, self._linear_in, self._constants = whole, starts, linear_in, constants

    def lower(self, lowering: mtf.Lowering) -> None:
        mesh_impl = lowering.mesh_impl(self)
        dims = list(dict.fromkeys(dim for tensor in self.inputs + self.outputs for dim in tensor.shape))
        axis_of = dict(zip(dims, mesh_impl.tensor_layout(mtf.Shape(dims)), strict=True))  # refuses two on one axis
        split = {dim: axis for dim, axis in axis_of.items() if axis is not None}
        gathered = {dim: axis for dim, axis in split.items() if dim in self._whole}

        arguments, owed = [], []
        for tensor in self.inputs:
            slices = lowering.tensors[tensor]
            if (
                tensor is self._linear_in
                and has_pending_allreduce(slices)
                and not {*slices.mesh_axes} & {*split.values()}
            ):
                slices, owed = slices.laid_out_input, slices.mesh_axes
            for dim in filter(gathered.__contains__, tensor.shape):
                slices = mesh_impl.allconcat(slices, gathered[dim], tensor.shape.dims.index(dim))
            arguments.append(slices)
        arguments += [slice_start(mesh_impl, dim) for dim in self._starts]
        results = mesh_impl.slicewise(functools.partial(self._call, mesh_impl), *arguments)

        for tensor, slices in zip(self.outputs, results if isinstance(results, tuple) else [results], strict=True):
            for dim in filter(gathered.__contains__, tensor.shape):
                slices = mesh_impl.allsplit(slices, gathered[dim], tensor.shape.dims.index(dim))
            lacked = [axis for dim, axis in split.items() if dim not in gathered and dim not in tensor.shape.dims]
            summed = sorted([*lacked, *owed])
            lowering.set_tensor_lowering(tensor, mtf.LazyAllreduceSum(mesh_impl, slices, summed) if summed else slices)

    def _call(self, mesh_impl: mtf.MeshImpl, *arguments: Any) -> Any:
        slices = [tf.convert_to_tensor(argument) for argument in arguments]
        platform, function = getattr(mesh_impl, "platform", None), self._function
        if is_tpu(mesh_impl):
            function = self._on_tpu
        elif platform == "gpu":
            function = self._on_gpu
        if self._fuse and platform:  # XLA inlines the calls
            return _called(function, slices, self._constants, xla=False)
        if self._fuse and not (is_tpu(mesh_impl) or getattr(mesh_impl, "compiles_whole_step", False)):
            return fused(function, *slices, **self._constants)
        return function(*slices, **self._constants)


def kernel(
    function: SliceFunction,
    inputs: Sequence[mtf.Tensor],
    outputs: Sequence[Output],
    *,
    whole: Sequence[mtf.Dimension] = (),
    starts: Sequence[mtf.Dimension] = (),
    on_tpu: SliceFunction | None = None,
    on_gpu: SliceFunction | None = None,
    fuse: bool = True,
    linear_in: mtf.Tensor | None = None,
    flops: int = 0,
    **constants: Any,
) -> list[mtf.Tensor]:
    """Run `function(*input slices, *slice starts, **constants)` on each processor. No gradient flows through it.

    As in an einsum, an output is summed over the split dimensions that it lacks.

    Args:
        whole: dimensions that `function` must see entire. A layout that splits one costs a gather.
        starts: dimensions for which it is told where its slice starts.
        on_tpu, on_gpu: the same result, computed in a way that suits a TPU, or XLA's compiler for GPUs.
        linear_in: an input whose all-reduce may as well come after `function`.
        flops: of the matmuls in `function`, on all processors together.
    """
    operation = _Kernel(function, inputs, outputs, whole, starts, on_tpu, on_gpu, fuse, linear_in, constants)
    operation.flops = flops
    return operation.outputs


def like(tensor: mtf.Tensor) -> Output:
    return tensor.shape, tensor.dtype


Gradient = Callable[[mtf.Tensor], Sequence[mtf.Tensor | None]]


class _WithGradient(mtf.Operation):
    def __init__(self, value: mtf.Tensor, inputs: Sequence[mtf.Tensor], gradient: Gradient) -> None:
        super().__init__([value, *inputs], name="with_gradient")
        self._outputs = [mtf.Tensor(self, value.shape, value.dtype)]
        self._gradient = gradient

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[mtf.Tensor | None]:
        return [None, *self._gradient(grad_ys[0])]

    def lower(self, lowering: mtf.Lowering) -> None:
        lowering.set_tensor_lowering(self.outputs[0], lowering.tensors[self.inputs[0]])


def with_gradient(value: mtf.Tensor, inputs: Sequence[mtf.Tensor], gradient: Gradient) -> mtf.Tensor:
    """`value`, whose gradients with respect to `inputs` are `gradient(dy)`."""
    return _WithGradient(value, inputs, gradient).outputs[0]


def cast(x: mtf.Tensor, dtype: tf.DType) -> mtf.Tensor:
    """Unlike `mtf.cast`, it lets the all-reduce of a gradient wait, and so happen in float32."""
    if x.dtype == dtype:
        return x
    if hasattr(x.operation, "rounded"):  # a split weight
        return x.operation.rounded(dtype)
    (y,) = kernel(_cast, [x], [(x.shape, dtype)], fuse=False, dtype=dtype)
    return with_gradient(y, [x], lambda dy: cast_gradient(dy, x))


def cast_gradient(dy: mtf.Tensor, x: mtf.Tensor) -> list[mtf.Tensor]:
    return kernel(_cast, [dy], [like(x)], fuse=False, linear_in=dy, dtype=x.dtype)


def _cast(x: tf.Tensor, *, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(x, dtype)


def axes_in(part: mtf.Tensor, tensor: mtf.Tensor) -> tuple[int, ...]:
    """The axis of `tensor` that each axis of `part` lines up with."""
    return tuple(tensor.shape.dims.index(dim) for dim in part.shape)


def aligned(part: tf.Tensor, axes: tuple[int, ...], rank: int) -> tf.Tensor:
    """A slice of `part`, shaped to broadcast along the other axes."""
    sizes = dict(zip(axes, part.shape.as_list(), strict=True))
    if list(axes) != sorted(axes):
        part = tf.transpose(part, sorted(range(len(axes)), key=axes.__getitem__))
    return tf.reshape(wide(part) if part.dtype.is_floating else part, [sizes.get(axis, 1) for axis in range(rank)])


def wide(x: tf.Tensor) -> tf.Tensor:
    """Kernels compute in float32, whatever type the activations are stored in."""
    return tf.cast(x, tf.float32)


def sum_in_order(first: tf.Tensor, *others: tf.Tensor) -> tf.Tensor:
    """AddN starts from whichever input it may overwrite, which can depend on timing. A new one always may be."""
    return tf.add_n([first + others[0], *others[1:]]) if others else first
