"""Multi-head self-attention, and the biases that tell it where to look."""

import math
from typing import NamedTuple

from mtf_bert import ops
from mtf_bert.compat import mtf, tf
from mtf_bert.model.layers import Layers
from mtf_bert.ops.variables import variable

_FARTHEST_BUCKET = 128


class KeysValues(NamedTuple):
    keys: mtf.Tensor
    values: mtf.Tensor


def _project(layers: Layers, x: mtf.Tensor, name: str) -> mtf.Tensor:
    dims, (batch, length, _) = layers.dims, x.shape.dims
    order = [batch, dims.num_heads, length, dims.attention_head]
    return layers.dense(x, [dims.hidden], [dims.num_heads, dims.attention_head], name, order)


def project_keys_values(layers: Layers, x: mtf.Tensor) -> KeysValues:
    return KeysValues(*(_project(layers, layers.as_memory(x), name) for name in ("key", "value")))


def attend(layers: Layers, x: mtf.Tensor, projected: KeysValues, biases: list[mtf.Tensor]) -> mtf.Tensor:
    """Splitting `num_heads` costs one all-reduce, of the output."""
    dims, queries = layers.dims, _project(layers, x, "query")
    scores = mtf.einsum([queries, projected.keys], queries.shape - dims.attention_head + dims.memory_seq)
    weights = ops.softmax(scores, dims.memory_seq, *biases, scale=dims.attention_head.size**-0.5)
    weights = layers.dropout(weights, "weights", layers.config.attention_probs_dropout_prob)
    attended = mtf.einsum([weights, projected.values], queries.shape)
    return layers.dense(attended, [dims.num_heads, dims.attention_head], [dims.hidden], "output")


def attention_biases(layers: Layers, input_mask: mtf.Tensor, example_ids: mtf.Tensor | None) -> list[mtf.Tensor]:
    """Hide padding and, in a packed row, the other examples; add the relative position signal."""
    dims, mesh = layers.dims, input_mask.mesh
    visible = mtf.to_float(layers.as_memory(input_mask))
    if example_ids is not None:
        shape = [dims.batch, dims.seq, dims.memory_seq]
        visible = mtf.to_float(mtf.equal(example_ids, layers.as_memory(example_ids), shape)) * visible
    biases = [(1.0 - visible) * ops.MASKED]
    if layers.config.position_signal == "relative_attention_bias":
        table = variable(mesh, "relative_attention_bias", [dims.num_heads, dims.buckets], tf.zeros_initializer())
        buckets = distance_buckets(dims.seq.size, dims.buckets.size)
        buckets = mtf.import_tf_tensor(mesh, buckets, [dims.seq, dims.memory_seq])
        biases.append(ops.lookup(mtf.transpose(table, [dims.buckets, dims.num_heads]), buckets, dims.buckets))
    return biases


def distance_buckets(length: int | tf.Tensor, count: int) -> tf.Tensor:
    """T5's buckets: half for each direction; within each, half for exact distances and half on a log scale."""
    side, exact = count // 2, count // 4

    def bucket(offset: int) -> int:
        distance = abs(offset)
        if distance > exact:
            share = math.log2(distance / exact) / math.log2(_FARTHEST_BUCKET / exact)
            distance = min(exact + int(share * (side - exact)), side - 1)
        return distance + (side if offset > 0 else 0)

    offsets = tf.range(length)[None, :] - tf.range(length)[:, None]
    table = [bucket(offset) for offset in range(-_FARTHEST_BUCKET, _FARTHEST_BUCKET + 1)]
    return tf.gather(table, tf.clip_by_value(offsets, -_FARTHEST_BUCKET, _FARTHEST_BUCKET) + _FARTHEST_BUCKET)
