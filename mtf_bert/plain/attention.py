"""Multi-head self-attention, as in `model/attention.py`."""

from mtf_bert.config.architecture import LayerSpec
from mtf_bert.config.weight_record import Dim, Dims, Weight
from mtf_bert.plain.layers import PlainLayers
from mtf_bert.plain.operations import Tensor


def _heads(layers: PlainLayers) -> Dims:
    return (("num_heads", layers.config.attention_num_heads), ("attention_head", layers.config.head_size))


def _project(layers: PlainLayers, x: Tensor, name: str, spec: LayerSpec, at: Dim | None = None) -> Tensor:
    y = layers.dense(x, (layers.hidden,), _heads(layers), name)
    if spec.rope_theta and name != "value":
        y = layers.ops.rotate(y, spec.rope_theta, at)
    return y


def project_keys_values(layers: PlainLayers, x: Tensor, spec: LayerSpec) -> tuple[Tensor, Tensor]:
    x = layers.ops.for_keys(x)
    return _project(layers, x, "key", spec), _project(layers, x, "value", spec)


def attend(
    layers: PlainLayers,
    x: Tensor,
    keys_values: tuple[Tensor, Tensor],
    spec: LayerSpec,
    table: Weight | None,
    at: Dim | None,
) -> Tensor:
    """Attends from `x`, which holds all the tokens, or those `at` a few positions."""
    attended = layers.ops.attend(_project(layers, x, "query", spec, at), *keys_values, spec, table, at)
    return layers.dense(attended, _heads(layers), (layers.hidden,), "output")
