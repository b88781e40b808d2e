"""Fast mtf operations under plain names. Each has its own gradient, and lowers on any mesh implementation."""

from mtf_bert.ops.activations import activation, gelu
from mtf_bert.ops.bias import add_bias
from mtf_bert.ops.dropout import RandomStream, dropout
from mtf_bert.ops.layer_norm import layer_norm
from mtf_bert.ops.lookup import check_ids, lookup
from mtf_bert.ops.softmax import MASKED, argmax, cross_entropy, softmax

__all__ = [
    "MASKED",
    "RandomStream",
    "activation",
    "add_bias",
    "argmax",
    "check_ids",
    "cross_entropy",
    "dropout",
    "gelu",
    "layer_norm",
    "lookup",
    "softmax",
]
