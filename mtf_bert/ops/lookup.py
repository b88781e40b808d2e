"""Picking rows of a table: a real gather on CPUs and GPUs, a product with a one-hot on a TPU."""

import math
from typing import Any

from mtf_bert.compat import mtf, tf
from mtf_bert.ops.kernel import fused, is_tpu, kernel, like, wide, with_gradient

BAD_INPUT = "mtf-bert input error: "
"""Starts the message of a check in the graph that the user's data failed."""
BAD_INPUT_FIX = "Use the vocabulary and the config that the data was made for."


def _grouped(x: tf.Tensor, shared: int, middle: int) -> tf.Tensor:
    """As [shared axes, the next `middle` axes, all the rest]."""
    sizes = x.shape.as_list()
    groups = sizes[:shared], sizes[shared : shared + middle], sizes[shared + middle :]
    return tf.reshape(x, [math.prod(group) for group in groups])


def _flat_rows(ids: tf.Tensor, start: tf.Tensor, *, shared: int, rows: int) -> tf.Tensor:
    """Each id's row in the flattened table, or -1 where another processor holds it."""
    local = _grouped(ids, shared, ids.shape.rank)[..., 0] - start
    first_rows = tf.range(local.shape.as_list()[0])[:, None] * rows
    return tf.where_v2((local >= 0) & (local < rows), local + first_rows, -1)


def _picked_shape(table: tf.Tensor, ids: tf.Tensor, shared: int) -> list[int]:
    return ids.shape.as_list() + table.shape.as_list()[shared + 1 :]


def _lookup(table: tf.Tensor, ids: tf.Tensor, start: tf.Tensor, *, shared: int) -> tf.Tensor:
    rows = _flat_rows(ids, start, shared=shared, rows=table.shape.as_list()[shared])
    picked = tf.gather(_grouped(table, 0, shared + 1)[0], tf.maximum(rows, 0))
    picked = tf.where_v2(rows[..., None] >= 0, picked, tf.zeros([], table.dtype))
    return tf.reshape(picked, _picked_shape(table, ids, shared))


def _lookup_gradient(table: tf.Tensor, ids: tf.Tensor, dy: tf.Tensor, start: tf.Tensor, *, shared: int) -> tf.Tensor:
    sizes = table.shape.as_list()
    rows = fused(_flat_rows, ids, start, shared=shared, rows=sizes[shared])
    total = tf.unsorted_segment_sum(
        wide(_grouped(dy, shared, ids.shape.rank - shared)), rows, math.prod(sizes[: shared + 1])
    )
    return tf.cast(tf.reshape(total, sizes), table.dtype)


def _one_hot(table: tf.Tensor, ids: tf.Tensor, start: tf.Tensor, shared: int) -> tf.Tensor:
    local = _grouped(ids, shared, ids.shape.rank)[..., 0] - start
    return tf.one_hot(local, table.shape.as_list()[shared], dtype=table.dtype)


def _one_hot_lookup(table: tf.Tensor, ids: tf.Tensor, start: tf.Tensor, *, shared: int) -> tf.Tensor:
    picked = tf.matmul(_one_hot(table, ids, start, shared), _grouped(table, shared, 1))
    return tf.reshape(picked, _picked_shape(table, ids, shared))


def _one_hot_gradient(table: tf.Tensor, ids: tf.Tensor, dy: tf.Tensor, start: tf.Tensor, *, shared: int) -> tf.Tensor:
    dy = _grouped(dy, shared, ids.shape.rank - shared)
    return tf.reshape(tf.matmul(_one_hot(table, ids, start, shared), dy, transpose_a=True), table.shape.as_list())


def lookup(table: mtf.Tensor, ids: mtf.Tensor, dim: mtf.Dimension) -> mtf.Tensor:
    """`table[ids]` along `dim`. Dimensions before `dim`, such as the batch, must also lead `ids`, and are matched."""
    shared = table.shape.dims.index(dim)
    if ids.shape.dims[:shared] != table.shape.dims[:shared]:
        raise ValueError(f"{ids.shape} must start with the dimensions of {table.shape} that come before {dim.name}")
    ids = mtf.to_int32(ids)
    output = (ids.shape + table.shape.dims[shared + 1 :], table.dtype)
    on_tpu = _one_hot_lookup if table.dtype.is_floating else None  # a TPU's products round large integers
    (picked,) = kernel(_lookup, [table, ids], [output], starts=[dim], on_tpu=on_tpu, shared=shared)

    def gradient(dy: mtf.Tensor) -> list[mtf.Tensor]:
        # TensorFlow's own scatter is quicker than XLA's on a CPU.
        options: dict[str, Any] = {"on_tpu": _one_hot_gradient, "fuse": False, "linear_in": dy, "shared": shared}
        return kernel(_lookup_gradient, [table, ids, dy], [like(table)], starts=[dim], **options)

    return with_gradient(picked, [table], gradient)


def _put(row: tf.Tensor, positions: tf.Tensor, values: tf.Tensor, weights: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
    places = tf.range(row.shape.as_list()[1]) + start
    is_here = tf.equal(positions[..., None], places) & (weights[..., None] > 0)
    return tf.where_v2(tf.reduce_any(is_here, 1), tf.reduce_sum(tf.where_v2(is_here, values[..., None], 0), 1), row)


def put(ids: mtf.Tensor, positions: mtf.Tensor, values: mtf.Tensor, weights: mtf.Tensor) -> mtf.Tensor:
    """`ids`, of [batch, sequence], with `values` at those of the `positions` that have weight."""
    return kernel(_put, [ids, positions, values, weights], [like(ids)], starts=ids.shape.dims[1:])[0]


def _worst(ids: tf.Tensor, limit: int, allow_negative: bool) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the id that is likeliest to be out of range, and whether it is in range."""
    lowest, highest = tf.reduce_min(ids), tf.reduce_max(ids)
    worst = highest if allow_negative else tf.where_v2(lowest < 0, lowest, highest)
    return worst, worst < limit if allow_negative else (worst >= 0) & (worst < limit)


def _complaint(limit: int, what: str, limit_name: str) -> str:
    return f"{what} is {{}}, but {limit_name} is {limit}."


def require_below(ids: tf.Tensor, limit: int, what: str, limit_name: str, *, allow_negative: bool = False) -> tf.Tensor:
    """`ids`, or an error from the running graph that gives the worst of them and the limit."""
    worst, in_range = _worst(ids, limit, allow_negative)
    message = tf.strings.format(BAD_INPUT + _complaint(limit, what, limit_name), worst)
    with tf.control_dependencies([tf.raw_ops.Assert(condition=in_range, data=[message])]):
        return tf.identity(ids)


class _CheckIds(mtf.Operation):
    def __init__(self, ids: mtf.Tensor, limit: int, what: str, limit_name: str, allow_negative: bool) -> None:
        super().__init__([ids], name="check_ids")
        self._outputs = [mtf.Tensor(self, ids.shape, ids.dtype)]
        self._limit, self._names, self._allow_negative = limit, (what, limit_name), allow_negative

    def lower(self, lowering: mtf.Lowering) -> None:
        mesh_impl, slices = lowering.mesh_impl(self), lowering.tensors[self.inputs[0]]
        if hasattr(mesh_impl, "require"):  # XLA has no strings, so the program returns what failed
            worst, in_range = _worst(slices.to_laid_out_tensor().one_slice, self._limit, self._allow_negative)
            mesh_impl.require(in_range, worst, f"{_complaint(self._limit, *self._names)} {BAD_INPUT_FIX}")
        elif not is_tpu(mesh_impl):  # there, our input pipelines check on the host
            slices = mesh_impl.slicewise(
                lambda ids: require_below(ids, self._limit, *self._names, allow_negative=self._allow_negative), slices
            )
        lowering.set_tensor_lowering(self.outputs[0], slices)


def check_ids(ids: mtf.Tensor, limit: int, what: str, limit_name: str, *, allow_negative: bool = False) -> mtf.Tensor:
    """Guard a lookup, which would otherwise give zeros for an id that no processor holds."""
    return _CheckIds(mtf.to_int32(ids), limit, what, limit_name, allow_negative).outputs[0]
