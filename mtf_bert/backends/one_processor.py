"""A mesh that is lowered for one processor. All run that one program, and each is told its number."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from mtf_bert.backends.collectives import add_before_reducing
from mtf_bert.backends.products import compiled_cpu_einsum
from mtf_bert.backends.slices import slicing_of
from mtf_bert.compat import mtf, stablehlo, tf
from mtf_bert.compat.internals import has_pending_allreduce
from mtf_bert.config.target import Target
from mtf_bert.xla.tuning import BUCKET_BYTES

_LARGEST_16_BIT_GROUP = 8  # each addition rounds, so a longer sum is made in float32


class VariableSlice:
    """A variable's slice is an argument of the program, and what is assigned to it is a result."""

    def __init__(self, variable: mtf.Variable, mesh_impl: "OneProcessorMeshImpl") -> None:
        self.variable = variable
        self.argument = tf.placeholder(variable.slice_dtype, mesh_impl.slice_shape(variable.shape))
        self.result: tf.Tensor | None = None
        self.laid_out_tensor = mesh_impl.LaidOutTensor([self.argument])
        self.slicing = slicing_of(variable, mesh_impl)

    def assign_to_slices(self, assign_fn: Callable[..., Any], values: list[tf.Tensor]) -> tf.Operation:
        if assign_fn is not mtf.assign_slice:
            raise NotImplementedError("a compiled program can replace a variable's value, and not add to it")
        self.result = tf.cast(values[0], self.argument.dtype)
        return self.result.op


class OneProcessorMeshImpl(mtf.MeshImpl):
    """Unlike `SimdMeshImpl`, it needs no TPU, has a real operation for each collective, and sums integers exactly."""

    LaidOutTensor = mtf.simd_mesh_impl.SimdMeshImpl.LaidOutTensor
    compiles_whole_step = True

    def __init__(self, shape: Any, layout: Any, target: Target) -> None:
        super().__init__(shape, layout)
        self.target, self.platform = target, target.platform
        self.processor = tf.placeholder(tf.int32, [], "processor")
        self.checks: list[str] = []
        self.fault = tf.constant([-1, 0])
        """The index of the first of the `checks` that fails, and the value that fails it."""
        self._groups = functools.cache(lambda *axes: mtf.processor_groups(self.shape, list(axes)))
        self._draws, self._turn = 0, 0

    def LaidOutVariable(self, variable: mtf.Variable, _: Any) -> VariableSlice:
        return VariableSlice(variable, self)

    def slicewise(self, fn: Callable[..., Any], *inputs: Any) -> Any:
        if owed := add_before_reducing(self, fn, inputs):
            return owed
        laid_out = mtf.convert_args_to_laid_out_tensors(inputs)
        result = fn(*(x.one_slice if isinstance(x, self.LaidOutTensor) else x for x in laid_out))
        if isinstance(result, tuple):
            return tuple(self.LaidOutTensor([x]) for x in result)
        return self.LaidOutTensor([result])

    def einsum(self, equation: str, *slices: tf.Tensor) -> tf.Tensor:
        return (compiled_cpu_einsum if self.platform == "cpu" else tf.einsum)(equation, *slices)

    def laid_out_pnum(self) -> Any:
        return self.LaidOutTensor([self.processor])

    def laid_out_pcoord(self, mesh_axis: int) -> Any:
        sizes = self.shape.to_integer_list
        return self.LaidOutTensor([self.processor // math.prod(sizes[mesh_axis + 1 :]) % sizes[mesh_axis]])

    def import_tf_tensor(self, x: mtf.Tensor, tf_x: tf.Tensor) -> Any:
        slices = self.LaidOutTensor([tf_x])
        for axis, mesh_axis in enumerate(self.tensor_layout(x)):
            slices = slices if mesh_axis is None else self.allsplit(slices, mesh_axis, axis)
        return slices

    def export_to_tf_tensor(self, x: mtf.Tensor, laid_out_x: Any) -> tf.Tensor:
        for axis, mesh_axis in enumerate(self.tensor_layout(x)):
            laid_out_x = laid_out_x if mesh_axis is None else self.allconcat(laid_out_x, mesh_axis, axis)
        return laid_out_x.one_slice

    def random(self, shape: mtf.Shape, tf_fn: Callable[..., tf.Tensor], kwargs: dict[str, Any]) -> Any:
        """Serves mtf's own random operations, in users' tasks. Processors that hold the same slice draw alike."""
        self._draws += 1
        draw = tf.random.stateless_normal if "normal" in tf_fn.__name__ else tf.random.stateless_uniform
        step, part = tf.train.get_global_step(), self.laid_out_slice_num(shape).one_slice
        place = (self._turn * self.size + part) * 65537 + self._draws
        seed = tf.stack([(tf.get_default_graph().seed or 0) + (0 if step is None else 65537 * step), place])
        options = {name: value for name, value in kwargs.items() if name != "seed"}
        return self.LaidOutTensor([draw(self.slice_shape(shape), seed, **options)])

    def _exchanged(self, x: Any, mesh_axes: Sequence[int], collective: Callable[[tf.Tensor, Any], tf.Tensor]) -> Any:
        x, groups = x.to_laid_out_tensor(), self._groups(*mesh_axes)
        return self.LaidOutTensor([collective(x.one_slice, groups)]) if groups[0][1:] else x

    def _summed(self, x: Any, mesh_axes: Sequence[int], collective: Callable[[tf.Tensor, Any], tf.Tensor]) -> Any:
        def exchange(value: tf.Tensor, groups: Any) -> tf.Tensor:
            is_widened = value.dtype in (tf.bfloat16, tf.float16) and len(groups[0]) > _LARGEST_16_BIT_GROUP
            return tf.cast(collective(tf.cast(value, tf.float32) if is_widened else value, groups), value.dtype)

        return self._exchanged(x, mesh_axes, exchange)

    def allreduce(self, x: Any, mesh_axes: Sequence[int], reduction_fn_string: str) -> Any:
        return self._summed(
            x, mesh_axes, lambda value, groups: stablehlo.all_reduce(value, groups, reduction_fn_string)
        )

    def allreduce_together(self, tensors: Sequence[Any]) -> list[Any]:
        """Makes the pending all-reduces of `tensors` in buckets, from the last, as the backward pass finishes them."""
        results, buckets, full = list(tensors), dict[Any, list[int]](), []
        for index, x in reversed(list(enumerate(tensors))):
            if has_pending_allreduce(x) and self._groups(*x.mesh_axes)[0][1:]:
                kind = (*sorted(x.mesh_axes), x.laid_out_input.to_laid_out_tensor().one_slice.dtype)
                bucket = buckets.setdefault(kind, [])
                if bucket and 4 * sum(math.prod(tensors[n].slice_shape) for n in (*bucket, index)) > BUCKET_BYTES:
                    full.append(bucket)
                    bucket = buckets[kind] = []
                bucket.append(index)
        for bucket in (*full, *buckets.values()):
            parts = [tensors[n].laid_out_input.to_laid_out_tensor().one_slice for n in bucket]
            flat = self.LaidOutTensor([tf.concat([tf.reshape(part, [-1]) for part in parts], 0)])
            total = self.allreduce(flat, tensors[bucket[0]].mesh_axes, "SUM").one_slice
            sums = tf.split(total, [part.shape.num_elements() for part in parts])
            for index, part, summed in zip(bucket, parts, sums, strict=True):
                results[index] = self.LaidOutTensor([tf.reshape(summed, part.shape)])
        return results

    def allsplit(self, x: Any, mesh_axis: int, split_axis: int, which: Any = None) -> Any:
        """An all-reduce that is followed by a split along the same axis is a reduce-scatter, at half the traffic."""
        if which is not None or not (has_pending_allreduce(x) and mesh_axis in x.mesh_axes):
            return super().allsplit(x, mesh_axis, split_axis, which)
        scatter = functools.partial(stablehlo.reduce_scatter, axis=split_axis)
        scattered = self._summed(x.laid_out_input, [mesh_axis], scatter)
        others = [axis for axis in x.mesh_axes if axis != mesh_axis]
        return mtf.LazyAllreduceSum(self, scattered, others) if others else scattered

    def allconcat(self, x: Any, mesh_axis: int, concat_axis: int) -> Any:
        def gather(value: tf.Tensor, groups: Any) -> tf.Tensor:
            shape = value.shape.as_list()
            shape[concat_axis] *= len(groups[0])
            return stablehlo.collective("all_gather", value, shape, all_gather_dim=concat_axis, replica_groups=groups)

        return self._exchanged(x, [mesh_axis], gather)

    def alltoall(self, x: Any, mesh_axis: int, split_axis: int, concat_axis: int) -> Any:
        def exchange(value: tf.Tensor, groups: Any) -> tf.Tensor:
            shape, count = value.shape.as_list(), len(groups[0])
            shape[split_axis] //= count
            shape[concat_axis] *= count
            axes = {"split_dimension": split_axis, "concat_dimension": concat_axis}
            return stablehlo.collective("all_to_all", value, shape, **axes, split_count=count, replica_groups=groups)

        return self._exchanged(x, [mesh_axis], exchange)

    def receive(self, x: Any, mesh_axis: int, source_pcoord: Sequence[int | None]) -> Any:
        if list(source_pcoord) == list(range(len(source_pcoord))):
            return x
        value, sources = x.to_laid_out_tensor().one_slice, list(enumerate(source_pcoord))
        pairs = [
            [each[source], each[to]] for each in self._groups(mesh_axis) for to, source in sources if source is not None
        ]
        if not pairs:
            return self.LaidOutTensor([tf.zeros_like(value)])
        shape = value.shape.as_list()
        return self.LaidOutTensor([stablehlo.collective("collective_permute", value, shape, source_target_pairs=pairs)])

    def require(self, condition: tf.Tensor, value: tf.Tensor, message: str) -> None:
        """Unless `condition` holds, the host raises `message` with `value` in its braces."""
        self.fault = tf.where_v2(condition | (self.fault[0] >= 0), self.fault, tf.stack([len(self.checks), value]))
        self.checks.append(message)

    def repeat(self, count: int, body: Callable[[Any, list[Any]], list[Any]], start: list[Any]) -> list[Any]:
        """Makes a loop that also carries the fault, since the body may check its inputs."""

        def with_fault(turn: tf.Tensor, values: list[tf.Tensor]) -> list[tf.Tensor]:
            self._turn, self.fault = turn, values[-1]
            return [*body(turn, values[:-1]), self.fault]

        *ends, self.fault = stablehlo.repeat(count, with_fault, [*start, self.fault])
        self._turn = 0
        return ends
