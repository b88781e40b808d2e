"""The pre-training heads. Each returns logits."""

from mtf_bert import ops
from mtf_bert.compat import mtf, tf
from mtf_bert.model.layers import Layers
from mtf_bert.ops.variables import logical_size, variable

CLASSES = mtf.Dimension("class", 2)


def masked_lm_logits(layers: Layers, sequence: mtf.Tensor, table: mtf.Tensor, positions: mtf.Tensor) -> mtf.Tensor:
    """Scores of each token at `positions` only, through the word embedding `table`."""
    dims = layers.dims
    x = ops.lookup(sequence, ops.check_ids(positions, dims.seq.size, "a masked position", "the length"), dims.seq)
    with tf.variable_scope("cls/predictions"):
        with tf.variable_scope("transform"):
            x = layers.normalize(layers.activate(layers.dense(x, [dims.hidden], [dims.embedding], "dense")))
        bias = variable(x.mesh, "output_bias", [dims.vocab], tf.zeros_initializer())
        if logical_size(dims.vocab) < dims.vocab.size:
            is_padding = mtf.greater_equal(mtf.range(x.mesh, dims.vocab, tf.int32), logical_size(dims.vocab))
            bias += mtf.to_float(is_padding) * ops.MASKED
        return ops.add_bias(mtf.einsum([x, mtf.cast(table, x.dtype)], positions.shape + dims.vocab), bias)


def next_sentence_logits(layers: Layers, pooled: mtf.Tensor) -> mtf.Tensor:
    """Class 0 means that the second segment follows the first, as in released weights."""
    return layers.dense(pooled, [layers.dims.hidden], [CLASSES], "cls/seq_relationship")
