"""The layers that work on each token by itself. `plain/feedforward.py` has their plain form."""

from mtf_bert import ops
from mtf_bert.compat import mtf
from mtf_bert.model.layers import Layers


def feedforward(layers: Layers, x: mtf.Tensor) -> mtf.Tensor:
    """Widens to `intermediate`, activates, and projects back. Splitting `intermediate` costs one all-reduce."""
    dims, widens_with_bias = layers.dims, layers.config.block_has_bias(is_widening=True)
    wide = layers.dense(x, [dims.hidden], [dims.intermediate], "intermediate", has_bias=widens_with_bias)
    if layers.config.gated_feedforward:
        gate = layers.dense(x, [dims.hidden], [dims.intermediate], "gate", has_bias=widens_with_bias)
        wide = ops.gated(wide, gate, layers.config.feedforward_intermediate_act)
    else:
        wide = layers.activate(wide)
    wide = layers.dropout(wide, "intermediate", layers.config.feedforward_intermediate_dropout_prob)
    return layers.dense(wide, [dims.intermediate], [dims.hidden], "output", has_bias=layers.config.block_has_bias())


FEEDFORWARDS = {"feedforward": feedforward}
"""By their kind in `BertConfig.block_layers`. Each gets all the tokens that `intermediate` is computed for."""
