"""From hidden states to one vector for each text."""

import functools

from mtf_bert import ops
from mtf_bert.compat import mtf, tf
from mtf_bert.config.embedder import NORM_EPSILON, PAST_ANY_LENGTH, SMALLEST_SQUARE, Embedder, VectorLayer
from mtf_bert.config.weight_record import Role
from mtf_bert.model.bert_model import BertModel, layers_of, pooled
from mtf_bert.model.layers import Layers

WIDTH = "width"


def _pooled(states: mtf.Tensor, ranks: mtf.Tensor, mode: str) -> mtf.Tensor:
    seq = states.shape.dims[1]
    is_pooled, shape = mtf.sign(ranks), ranks.shape - seq + states.shape.dims[-1]
    if mode == "max":
        return mtf.reduce_max(states + (1.0 - is_pooled) * ops.MASKED, output_shape=shape)
    if mode in ("cls", "lasttoken"):
        order = ranks if mode == "lasttoken" else PAST_ANY_LENGTH - ranks
        shares = mtf.to_float(mtf.equal(order, mtf.reduce_max(order * is_pooled, reduced_dim=seq))) * is_pooled
    else:
        weights = ranks if mode == "weightedmean" else is_pooled
        total = mtf.maximum(mtf.reduce_sum(weights, reduced_dim=seq), 1.0)
        shares = weights / (mtf.sqrt(total) if mode == "mean_sqrt_len_tokens" else total)
    return mtf.einsum([shares, states], shape)


def normalized(x: mtf.Tensor) -> mtf.Tensor:
    """Scales each vector, along the last dimension, to a length of 1."""
    return x * mtf.rsqrt(mtf.maximum(mtf.reduce_sum(x * x, reduced_dim=x.shape.dims[-1]), SMALLEST_SQUARE))


def _apply(layers: Layers, x: mtf.Tensor, scope: str, layer: VectorLayer) -> mtf.Tensor:
    if layer.kind == "normalize":
        return normalized(x)
    scope = layers.heads_scope + scope
    if layer.kind == "layer_norm":
        scale = layers.scale(f"{scope}/layer_norm/scale", x.shape.dims[-1:])
        bias = layers.bias(f"{scope}/layer_norm/bias", x.shape.dims[-1:], Role.NORM)
        return ops.layer_norm(x, scale, bias, NORM_EPSILON, True)
    x, width = mtf.rename_dimension(x, WIDTH, f"{WIDTH}_in"), mtf.Dimension(WIDTH, layer.width)
    *others, inputs = x.shape.dims
    x = mtf.einsum([x, layers.kernel(scope, [inputs], [width])], [*others, width])
    if layer.has_bias:
        x = ops.add_bias(x, layers.bias(f"{scope}/bias", [width]))
    return ops.activation(x, layer.activation)


def text_vectors(model: BertModel, embedder: Embedder, ranks: mtf.Tensor) -> mtf.Tensor:
    """Returns float32 vectors, before any last normalizing.

    `ranks` has each token's place in its text, from 1, or 0 where it is not pooled. Its shape is [batch, sequence], or
    [batch, texts, sequence] where texts share a row.
    """
    ranks = mtf.to_float(ranks)
    parts = [
        _pooled(ops.cast(model.get_sequence_output(), tf.float32), ranks, mode)
        if mode == "max"  # on packed rows, it would need a copy of a row's states for each of its texts
        else pooled(model, ranks, functools.partial(_pooled, mode=mode))
        for mode in embedder.pooling
    ]
    parts = [mtf.rename_dimension(each, model.model_dim.name, WIDTH) for each in parts]
    x = mtf.concat(parts, WIDTH) if parts[1:] else parts[0]
    for scope, layer in embedder.inner_layers.items():
        x = _apply(layers_of(model), x, scope, layer)
    return x
