"""The position-wise feed-forward layer."""

from mtf_bert import ops
from mtf_bert.compat import mtf
from mtf_bert.config.architecture import LayerSpec
from mtf_bert.model.layers import Layers


def feedforward(layers: Layers, x: mtf.Tensor, spec: LayerSpec) -> mtf.Tensor:
    """Widens to `intermediate`, activates, and projects back. Splitting `intermediate` costs one all-reduce."""
    dims = layers.dims
    wide = layers.dense(x, [dims.hidden], [dims.intermediate], "intermediate")
    if "gate" in spec.dense:
        gate = layers.dense(x, [dims.hidden], [dims.intermediate], "gate")
        wide = ops.gated(wide, gate, layers.config.feedforward_intermediate_act)
    else:
        wide = layers.activate(wide)
    wide = layers.dropout(wide, "intermediate", layers.config.feedforward_intermediate_dropout_prob)
    return layers.dense(wide, [dims.intermediate], [dims.hidden], "output")
