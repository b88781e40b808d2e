"""A placement mesh whose processors share what they have in common.

The stock mesh repeats each unsplit operation on every processor. Here processors on one device that would compute
the same slice hold the same tensor, so trying a layout on one machine costs about what one device does.
"""

from collections.abc import Callable, Hashable
from typing import Any

from mtf_bert.backends import collectives
from mtf_bert.backends.products import cpu_einsum
from mtf_bert.backends.slices import slicing_of
from mtf_bert.compat import mtf, tf, tf2
from mtf_bert.compat.internals import master_of, unset_variable

_Stock = mtf.placement_mesh_impl.PlacementMeshImpl


def _identity_of(value: Any) -> Hashable:
    return ("int", value) if isinstance(value, int) else id(value)


def _once_each(devices: list[str], function: Callable[..., Any], *columns: list[Any]) -> list[Any]:
    """Like `mtf.parallel`, but with one call for each distinct device and arguments."""
    results: dict[Hashable, Any] = {}
    keys = []
    for device, *arguments in zip(devices, *columns, strict=True):
        keys.append((device, *map(_identity_of, arguments)))
        if keys[-1] not in results:
            with tf.device(device):
                results[keys[-1]] = function(*arguments)
    return [results[key] for key in keys]


class _SharedVariable:
    """One TensorFlow variable for each distinct slice on each device."""

    def __init__(self, variable: mtf.Variable, mesh_impl: "SharedMeshImpl") -> None:
        self._variable, self._devices = variable, mesh_impl.devices
        self.slicing = slicing_of(variable, mesh_impl)
        self.is_master = self._master_will_do()
        if self.is_master:
            self.laid_out_tensor = mesh_impl.LaidOutTensor([master_of(variable)] * mesh_impl.size)
            mesh_impl.no_op = mesh_impl.no_op or tf.no_op()
            self.copy_master_to_slices = self.copy_slices_to_master = mesh_impl.no_op
            return

        def make_slice(_: int) -> tf.Variable:
            return unset_variable(tf.TensorShape(self.slicing.slice_shape), variable.slice_dtype, "slice")

        slices = _once_each(self._devices, make_slice, self.slicing.parts().tolist())
        self.laid_out_tensor = mesh_impl.LaidOutTensor(slices)
        if mesh_impl.copies_masters:
            self._add_copies(slices, mesh_impl)

    def _add_copies(self, slices: list[tf.Variable], mesh_impl: "SharedMeshImpl") -> None:
        variable = self._variable

        def read(each: tf.Variable) -> tf.Tensor:
            return tf.cast(tf.raw_ops.ReadVariableOp(resource=each.handle, dtype=each.dtype), variable.master_dtype)

        with tf.device(variable.master_device):
            parts = mesh_impl.make_slices(tf.convert_to_tensor(variable.get_master()), variable.shape)
        self.copy_master_to_slices = self.assign_to_slices(mtf.assign_slice, parts)
        values = _once_each(self._devices, read, slices)
        whole = mesh_impl.combine_slices(values, variable.shape, device=variable.master_device)
        self.copy_slices_to_master = variable.assign_to_master(whole)

    def _master_will_do(self) -> bool:
        variable = self._variable
        return (
            not isinstance(variable, mtf.StackedVariable)
            and variable.master_dtype == variable.slice_dtype
            and self.slicing.slice_shape == self.slicing.shape == variable.shape.to_integer_list
            and all(collectives.same_device(device, variable.master_device) for device in set(self._devices))
        )

    def assign_to_slices(self, assign_fn: Callable[..., Any], values: list[tf.Tensor]) -> tf.Operation:
        assignments = {}
        for device, target, value in zip(self._devices, self.laid_out_tensor.tensor_list, values, strict=True):
            if id(target) not in assignments:
                with tf.device(device):
                    if assign_fn is mtf.assign_slice:  # which would also read the new value back
                        assignments[id(target)] = target.assign(tf.cast(value, target.dtype), read_value=False)
                    else:
                        assignments[id(target)] = assign_fn(self._variable, target, value)
        first, *others = assignments.values()
        return first if isinstance(first, tf.Operation) and not others else tf.group(first, *others)


class SharedMeshImpl(_Stock):  # type: ignore[misc, valid-type]
    def __init__(self, shape: Any, layout: Any, devices: list[str], compiles_whole_step: bool = False) -> None:
        super().__init__(shape, layout, devices)
        self.compiles_whole_step = compiles_whole_step
        self.copies_masters = True
        """False where slices are loaded and saved by themselves, so that their masters never hold anything."""
        self._variables: dict[str, _SharedVariable] = {}
        self.no_op: tf.Operation | None = None  # one for all variables, since operations are slow to make

    def LaidOutVariable(self, variable: mtf.Variable, _: Any) -> _SharedVariable:
        """Graphs that are lowered on one mesh, as for several lengths, use the same slices."""
        if variable.name not in self._variables:
            self._variables[variable.name] = _SharedVariable(variable, self)
        return self._variables[variable.name]

    def slicewise(self, fn: Callable[..., Any], *inputs: Any) -> Any:
        if owed := collectives.add_before_reducing(self, fn, inputs):
            return owed

        def call(*arguments: Any) -> Any:
            # Reading here means once a step: a variable passed on would be read again at each use.
            return fn(*(tf.convert_to_tensor(x) if isinstance(x, tf2.Variable) else x for x in arguments))

        columns = [
            x.tensor_list if isinstance(x, self.LaidOutTensor) else [x] * self.size
            for x in mtf.convert_args_to_laid_out_tensors(inputs)
        ]
        results = _once_each(self.devices, call, *columns)
        if isinstance(results[0], tuple):
            return tuple(self.LaidOutTensor(list(column)) for column in zip(*results, strict=True))
        return self.LaidOutTensor(results)

    def einsum(self, equation: str, *slices: tf.Tensor) -> tf.Tensor:
        device = self.devices[0]
        return cpu_einsum(device, equation, *slices) if "CPU" in device else tf.einsum(equation, *slices)

    def laid_out_pcoord(self, mesh_axis: int) -> Any:
        """As Python numbers, so that processors with equal coordinates are seen to be equal."""
        return self.LaidOutTensor(
            [mtf.pnum_to_processor_coordinates(self.shape, pnum)[mesh_axis] for pnum in range(self.size)]
        )

    def make_slices(self, tf_tensor: tf.Tensor, tensor_shape: mtf.Shape) -> list[tf.Tensor]:
        slices = [tf_tensor] * self.size
        with tf.device(tf_tensor.device):
            for axis, mesh_axis in enumerate(self.tensor_layout(tensor_shape)):
                if mesh_axis is not None and (count := self.shape[mesh_axis].size) > 1:
                    parts = {id(x): tf.split(x, count, axis) for x in {id(x): x for x in slices}.values()}
                    places = self.laid_out_pcoord(mesh_axis).tensor_list
                    slices = [parts[id(x)][place] for x, place in zip(slices, places, strict=True)]
        return slices

    def random(self, shape: mtf.Shape, tf_fn: Callable[..., tf.Tensor], kwargs: dict[str, Any]) -> Any:
        """Processors that hold the same slice get the same draw."""
        begins = [tuple(self.slice_begin(shape, pnum)) for pnum in range(self.size)]
        drawn = {begin: tf_fn(self.slice_shape(shape), **kwargs) for begin in dict.fromkeys(begins)}
        return self.LaidOutTensor([drawn[begin] for begin in begins])

    def _collective_with_groups(self, x: Any, mesh_axes: list[int], collective: Callable[..., Any]) -> Any:
        done: dict[Hashable, list[tf.Tensor]] = {}

        def once(slices: list[tf.Tensor], devices: list[str]) -> list[tf.Tensor]:
            key = (*map(id, slices), *devices)
            if key not in done:
                done[key] = collective(slices, devices)
            return done[key]

        return super()._collective_with_groups(x, mesh_axes, once)

    def allreduce(self, x: Any, mesh_axes: list[int], reduction_fn_string: str) -> Any:
        return self._collective_with_groups(
            x, mesh_axes, lambda slices, devices: collectives.allreduce(slices, devices, reduction_fn_string)
        )

    def allconcat(self, x: Any, mesh_axis: int, concat_axis: int) -> Any:
        return self._collective_with_groups(
            x, [mesh_axis], lambda slices, devices: _once_each(devices, lambda: tf.concat(slices, concat_axis))
        )

    def alltoall(self, x: Any, mesh_axis: int, split_axis: int, concat_axis: int) -> Any:
        def exchange(slices: list[tf.Tensor], devices: list[str]) -> list[tf.Tensor]:
            return mtf.placement_mesh_impl.alltoall_pointtwise(slices, devices, split_axis, concat_axis)

        return self._collective_with_groups(x, [mesh_axis], exchange)
