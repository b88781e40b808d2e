"""The layers that read an encoder's states, as in `model/pretraining_heads.py` and `model/pooling.py`."""

from mtf_bert.config.embedder import NORM_EPSILON, Embedder
from mtf_bert.config.variable_names import DECODER, TRANSFORM, WORD_BIAS, head_scope
from mtf_bert.config.weight_record import Place, Role, Weight
from mtf_bert.plain.encoder import PlainEncoder
from mtf_bert.plain.layers import PlainLayers
from mtf_bert.plain.operations import Operations, Tensor


def _transform(layers: PlainLayers, x: Tensor) -> Tensor:
    config, layers = layers.config, layers.within(TRANSFORM.rstrip("/"))
    x = layers.dense(x, (layers.hidden,), (layers.embedding,), "dense")
    x = layers.ops.activate(x, config.transform_activation or config.feedforward_intermediate_act)
    return layers.normalize(x, layers.embedding)


def masked_lm_logits(encoder: PlainEncoder, x: Tensor) -> Tensor:
    layers, table = encoder.heads, encoder.word_table
    if not layers.config.tie_word_embeddings:
        table = layers.weight(DECODER, Role.TABLE, table.dims)
    return layers.ops.word_logits(_transform(layers, x), table, layers.weight(WORD_BIAS, Role.BIAS, table.dims[:1]))


def next_sentence_logits(encoder: PlainEncoder) -> Tensor:
    return encoder.heads.dense(encoder.pooled, (encoder.heads.hidden,), (("class", 2),), "cls/seq_relationship")


def replaced_token_logits(encoder: PlainEncoder) -> Tensor:
    layers, hidden = encoder.heads, (encoder.heads.hidden,)
    x = layers.activate(layers.dense(encoder.states, hidden, hidden, "discriminator/dense"))
    return layers.dense(x, hidden, (("replaced", 1),), "discriminator/prediction")


def head_logits(encoder: PlainEncoder, x: Tensor, outputs: int, name: str) -> Tensor:
    """Computes what `Context.head` does."""
    layers, width = encoder.heads, encoder.heads.hidden
    if layers.config.head_transform:
        x, width = _transform(layers, x), layers.embedding
    return layers.dense(x, (width,), ((f"{name}_labels", outputs),), head_scope(name), layers.config.heads_have_bias)


def vector_layers(ops: Operations, x: Tensor, embedder: Embedder, hidden_size: int) -> Tensor:
    """Applies the layers that follow an embedder's pooling, but for any last normalizing."""
    width = len(embedder.pooling) * hidden_size
    for scope, layer in embedder.inner_layers.items():
        if layer.kind == "dense":
            inputs, outputs, width = (("width_in", width),), (("width", layer.width),), layer.width
            bias = Weight(f"{scope}/bias", Role.BIAS, Place(), outputs) if layer.has_bias else None
            x = ops.dense(x, Weight(f"{scope}/kernel", Role.MATRIX, Place(), outputs, inputs), bias)
            x = ops.activate(x, layer.activation)
        elif layer.kind == "layer_norm":
            scale = Weight(f"{scope}/layer_norm/scale", Role.NORM, Place(), (("width", width),))
            x = ops.normalize(x, scale, scale._replace(name=f"{scope}/layer_norm/bias"), NORM_EPSILON, True)
        else:
            x = ops.unit(x)
    return x
