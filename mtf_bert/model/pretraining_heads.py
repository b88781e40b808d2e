"""The pooler and the pre-training heads."""

from mtf_bert import ops
from mtf_bert.compat import mtf, tf
from mtf_bert.config.weight_record import Part
from mtf_bert.model.layers import Layers
from mtf_bert.ops.variables import logical_size

CLASSES = mtf.Dimension("class", 2)


def pool(layers: Layers, states: mtf.Tensor, scope: str = "pooler") -> mtf.Tensor:
    hidden = [layers.dims.hidden]
    return ops.activation(
        layers.at(Part.POOLER).dense(states, hidden, hidden, scope, has_bias=layers.config.heads_have_bias),
        layers.config.pooler_activation,
    )


def transform(layers: Layers, x: mtf.Tensor) -> mtf.Tensor:
    """The masked-LM head's dense layer, activation and norm."""
    config, dims = layers.config, layers.dims
    with tf.variable_scope(f"{layers.heads_scope}cls/predictions/transform"):
        x = layers.dense(x, [dims.hidden], [dims.embedding], "dense")
        return layers.normalize(ops.activation(x, config.transform_activation or config.feedforward_intermediate_act))


def masked_lm_logits(layers: Layers, x: mtf.Tensor, table: mtf.Tensor) -> mtf.Tensor:
    """Scores of each token for the states `x`, through the word embedding `table`."""
    dims = layers.dims
    x = transform(layers, x)
    with tf.variable_scope(f"{layers.heads_scope}cls/predictions"):
        if not layers.config.tie_word_embeddings:
            table = layers.table("decoder", dims.vocab)
        bias = layers.bias("output_bias", [dims.vocab])
        if logical_size(dims.vocab) < dims.vocab.size:
            bias += ops.padding_bias(x.mesh, dims.vocab)
        return ops.add_bias(mtf.einsum([x, ops.cast(table, x.dtype)], x.shape - dims.embedding + dims.vocab), bias)


def replaced_token_logits(layers: Layers, sequence: mtf.Tensor) -> mtf.Tensor:
    """ELECTRA's discriminator: for each token, the log-odds that the generator replaced it."""
    hidden, one = [layers.dims.hidden], mtf.Dimension("replaced", 1)
    with tf.variable_scope(f"{layers.heads_scope}discriminator"):
        x = layers.activate(layers.dense(sequence, hidden, hidden, "dense"))
        return mtf.reduce_sum(mtf.to_float(layers.dense(x, hidden, [one], "prediction")), reduced_dim=one)


def next_sentence_logits(layers: Layers, pooled: mtf.Tensor) -> mtf.Tensor:
    """Class 0 means that the second segment follows the first, as in released weights."""
    return layers.dense(pooled, [layers.dims.hidden], [CLASSES], f"{layers.heads_scope}cls/seq_relationship")
