"""Multi-head self-attention, and the biases that tell it where to look."""

import math

from mtf_bert import ops
from mtf_bert.compat import mtf, tf
from mtf_bert.model.layers import Layers
from mtf_bert.ops.variables import variable

_FARTHEST_BUCKET = 128


def attention(layers: Layers, x: mtf.Tensor, biases: list[mtf.Tensor]) -> mtf.Tensor:
    """Splitting `num_heads` costs one all-reduce, of the output."""
    dims = layers.dims
    heads = [dims.num_heads, dims.attention_head]

    def project(source: mtf.Tensor, length: mtf.Dimension, name: str) -> mtf.Tensor:
        return layers.dense(
            source, [dims.hidden], heads, name, [dims.batch, dims.num_heads, length, dims.attention_head]
        )

    memory = mtf.replace_dimensions(x, dims.seq, dims.memory_seq)
    queries = project(x, dims.seq, "query")
    keys = project(memory, dims.memory_seq, "key")
    values = project(memory, dims.memory_seq, "value")
    scores = mtf.einsum([queries, keys], [dims.batch, dims.num_heads, dims.seq, dims.memory_seq])
    weights = ops.softmax(scores, dims.memory_seq, *biases, scale=dims.attention_head.size**-0.5)
    weights = layers.dropout(weights, layers.config.attention_probs_dropout_prob)
    return layers.dense(mtf.einsum([weights, values], queries.shape), heads, [dims.hidden], "output")


def attention_biases(
    layers: Layers, mesh: mtf.Mesh, input_mask: mtf.Tensor | None, example_ids: mtf.Tensor | None
) -> list[mtf.Tensor]:
    """Hide padding and, in a packed row, the other examples; add the relative position signal."""
    dims = layers.dims

    def as_memory(x: mtf.Tensor) -> mtf.Tensor:
        return mtf.replace_dimensions(x, dims.seq, dims.memory_seq)

    visible = [] if input_mask is None else [as_memory(input_mask)]
    if example_ids is not None:
        visible.append(mtf.equal(example_ids, as_memory(example_ids), [dims.batch, dims.seq, dims.memory_seq]))
    biases = [(1.0 - mtf.to_float(each)) * ops.MASKED for each in visible]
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
