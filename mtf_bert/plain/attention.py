"""Multi-head self-attention, as in `model/attention.py` and `model/disentangled.py`."""

from mtf_bert.config.architecture import LayerSpec
from mtf_bert.config.weight_record import Dim, Weight
from mtf_bert.plain.layers import PlainLayers
from mtf_bert.plain.operations import Positions, Tensor


def _project(layers: PlainLayers, x: Tensor, name: str, spec: LayerSpec, at: Dim | None = None) -> Tensor:
    ops, config, width = layers.ops, layers.config, ("attention_head", layers.config.head_size)
    heads = ("num_heads", config.attention_num_heads) if name == "query" else ops.key_value_heads(config)
    y = layers.dense(x, (layers.hidden,), (heads, width), name, config.block_has_bias())
    if config.normalize_queries_keys and name != "value":
        y = layers.within(name).normalize(y, width)
    if spec.rotary and name != "value":
        y = ops.rotate(y, spec.rotary, at)
    return y if heads[1] == config.attention_num_heads else ops.repeat_heads(y, config.attention_num_heads)


def project_keys_values(layers: PlainLayers, x: Tensor, spec: LayerSpec) -> tuple[Tensor, Tensor]:
    x = layers.ops.for_keys(x)
    return _project(layers, x, "key", spec), _project(layers, x, "value", spec)


def attend(
    layers: PlainLayers,
    x: Tensor,
    keys_values: tuple[Tensor, Tensor],
    spec: LayerSpec,
    at: Dim | None,
    table: Weight | None,
    distance_vectors: Tensor | None,
) -> Tensor:
    """Attends from `x`, which holds all the tokens, or those `at` a few positions."""
    config, positions = layers.config, Positions(at, table)
    if distance_vectors is not None:
        vectors = layers.ops.dropout(distance_vectors, config.layer_output_dropout_prob)
        positions = Positions(distances=tuple(_project(layers, vectors, name, spec) for name in ("query", "key")))
    attended = layers.ops.attend(_project(layers, x, "query", spec, at), *keys_values, spec, positions)
    heads = (("num_heads", config.attention_num_heads), ("attention_head", config.head_size))
    return layers.dense(attended, heads, (layers.hidden,), "output", config.block_has_bias())
