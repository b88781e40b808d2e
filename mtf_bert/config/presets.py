"""Named model sizes."""

from typing import Any


def _sized(blocks: int, width: int, heads: int, **other: Any) -> dict[str, Any]:
    return {
        "num_blocks": blocks,
        "d_model": width,
        "attention_num_heads": heads,
        "feedforward_intermediate_size": 4 * width,
        "type_vocab_size": 2,
        **other,
    }


# Past BERT-large, training is stable only with layer norm before each layer, as in Megatron's BERT.
_PRE_NORM = {"residual_structure": "direct", "normalize_embeddings": False}

MODERN_BLOCK = {
    "position_signal": "rotary",
    "residual_structure": "direct",
    "normalize_first_layer": False,
    "gated_feedforward": True,
    "head_transform": True,
    "type_vocab_size": 0,
}


def _modern(blocks: int, width: int, heads: int, intermediate: int) -> dict[str, Any]:
    """Returns a model with ModernBERT's block and its settings."""
    attention = {"attention_pattern": "global,local,local", "rope_theta": 160_000, "local_rope_theta": 10_000}
    norms = {"use_bias": False, "norm_type": "layer_norm", "layer_norm_eps": 1e-5}
    others = {"layer_output_dropout_prob": 0, "attention_probs_dropout_prob": 0, "max_position_embeddings": 8192}
    own = {"feedforward_intermediate_size": intermediate, "pooling": "mean"}
    return _sized(blocks, width, heads) | MODERN_BLOCK | attention | norms | others | own


PRESETS = {
    "starter": _sized(2, 128, 8),  # BERT-Tiny with heads enough for a mesh of eight
    "tiny": _sized(2, 128, 2),
    "fast_small": _sized(2, 128, 4, layer_output_dropout_prob=0, attention_probs_dropout_prob=0),
    "mini": _sized(4, 256, 4),
    "small": _sized(4, 512, 8),
    "medium": _sized(8, 512, 8),
    "base": _sized(12, 768, 12),
    "large": _sized(24, 1024, 16),
    "electra_small": _sized(12, 256, 4, embedding_size=128, pooler_activation="gelu"),
    "1b": _sized(24, 2048, 32, **_PRE_NORM),
    "4b": _sized(48, 2560, 40, **_PRE_NORM),
    "5b": _sized(24, 4096, 64, **_PRE_NORM),
    "modern_tiny": _modern(2, 128, 2, 256),
    "modern_mini": _modern(4, 256, 4, 384),
    "modern_small": _modern(10, 512, 8, 768),
    "modern_base": _modern(22, 768, 12, 1152),
    "modern_large": _modern(28, 1024, 16, 2624),
    "modern_1b": _modern(28, 1792, 28, 3840),
    "modern_5b": _modern(34, 3584, 56, 8960),
}
