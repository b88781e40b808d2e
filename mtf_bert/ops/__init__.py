"""Fast mtf operations under plain names. Each has its own gradient, and lowers on any mesh implementation."""

from mtf_bert.ops.activations import activation, gated
from mtf_bert.ops.bias import add_bias
from mtf_bert.ops.kernel import cast
from mtf_bert.ops.layer_norm import layer_norm
from mtf_bert.ops.lookup import check_ids, lookup, put
from mtf_bert.ops.random import RandomStream, dropout, sample
from mtf_bert.ops.softmax import MASKED, argmax, binary_cross_entropy, cross_entropy, padding_bias, softmax

__all__ = [
    "MASKED",
    "RandomStream",
    "activation",
    "add_bias",
    "argmax",
    "binary_cross_entropy",
    "cast",
    "check_ids",
    "cross_entropy",
    "dropout",
    "gated",
    "layer_norm",
    "lookup",
    "padding_bias",
    "put",
    "sample",
    "softmax",
]
