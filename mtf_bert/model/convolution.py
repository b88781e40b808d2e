"""The convolution over the embeddings that DeBERTa-v2 adds to its first block's result."""

from mtf_bert import ops
from mtf_bert.compat import mtf
from mtf_bert.model.layers import Layers


def convolution(layers: Layers, x: mtf.Tensor, mask: mtf.Tensor, example_ids: mtf.Tensor | None) -> mtf.Tensor:
    """Padding, and the other examples of a packed row, count as zeros."""
    dims, reach = layers.dims, layers.config.convolution_size // 2
    owners = mtf.to_int32(mask) * (mtf.to_int32(example_ids) + 1 if example_ids else 1)

    def neighbour(offset: int) -> mtf.Tensor:
        is_own = mtf.equal(mtf.shift(owners, -offset, dims.seq, False), owners)
        return mtf.shift(x, -offset, dims.seq, False) * mtf.cast(is_own, x.dtype)

    around = mtf.stack([neighbour(offset) if offset else x for offset in range(-reach, reach + 1)], "taps", 2)
    y = layers.dense(around, around.shape.dims[2:], [dims.hidden], "output")
    return ops.activation(y, layers.config.convolution_activation)
