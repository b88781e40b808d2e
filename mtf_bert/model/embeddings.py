"""From ids to the first hidden states."""

from dataclasses import replace
from typing import NamedTuple

from mtf_bert import ops
from mtf_bert.compat import mtf, tf
from mtf_bert.model.layers import Layers
from mtf_bert.ops.kernel import kernel, like
from mtf_bert.ops.variables import logical_size


class Embeddings(NamedTuple):
    table: mtf.Tensor
    words: mtf.Tensor
    output: mtf.Tensor


def _without_padding(ids: tf.Tensor, positions: tf.Tensor, *, offset: int) -> tf.Tensor:
    is_padding = tf.cast(tf.equal(ids, offset - 1), tf.int32)
    before = tf.cumsum(is_padding, 1, exclusive=True)
    starts = tf.maximum(tf.range(ids.shape.as_list()[1]) - positions, 0)  # of each token's example, in a packed row
    return tf.where_v2(is_padding > 0, -1, positions - before + tf.gather(before, starts, batch_dims=1)) + offset


def _counted_positions(layers: Layers, input_ids: mtf.Tensor) -> mtf.Tensor:
    """RoBERTa counts only the tokens that are not its padding token, wherever that stands."""
    positions, offset = mtf.broadcast(layers.positions, input_ids.shape), layers.config.position_offset
    inputs = [input_ids, positions]
    return kernel(_without_padding, inputs, [like(positions)], whole=[layers.dims.seq], offset=offset)[0]


def embed(
    layers: Layers, input_ids: mtf.Tensor, token_type_ids: mtf.Tensor | None, tables_of: str | None
) -> Embeddings:
    """`tables_of` is the scope of another model whose tables this one shares."""
    dims, config, mesh = layers.dims, layers.config, input_ids.mesh
    owner = replace(layers, place=layers.place._replace(encoder=tables_of)) if tables_of else layers

    def rows(name: str, dim: mtf.Dimension, ids: mtf.Tensor, what: str, limit: str) -> tuple[mtf.Tensor, mtf.Tensor]:
        scope = tf.VariableScope(False, f"{tables_of}/embeddings") if tables_of else tf.get_variable_scope()
        with tf.variable_scope(scope, auxiliary_name_scope=False):
            table = owner.table(name, dim)
        ids = layers.gathered(ops.check_ids(ids, logical_size(dim), what, limit), dim)
        return table, layers.scattered(ops.lookup(table, ids, dim))

    table, words = rows("word_embeddings", dims.vocab, input_ids, "a token id", "vocab_size")
    total = words
    if config.type_vocab_size:
        if token_type_ids is None:
            token_type_ids = mtf.zeros(mesh, [dims.seq], tf.int32)
        _, types = rows("token_type_embeddings", dims.token_types, token_type_ids, "a token type", "type_vocab_size")
        total = ops.add_bias(total, types)
    if config.has_position_table:
        positions = _counted_positions(layers, input_ids) if config.position_offset else layers.positions
        _, places = rows("position_embeddings", dims.positions, positions, "a position", "max_position_embeddings")
        total = ops.add_bias(total, places)
    output = ops.cast(layers.normalize(total) if config.normalize_embeddings else total, layers.dtype)
    output = layers.dropout(output, "output")
    if dims.embedding != dims.hidden:
        output = layers.dense(output, [dims.embedding], [dims.hidden], "projection")
    return Embeddings(table, words, output)
