"""A config's layers, in order. The model and its plain form both walk this list."""

from typing import NamedTuple

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.positions import Rotary


class LayerSpec(NamedTuple):
    """One residual branch of a block."""

    scope: str
    """The start of its variables' names, after the encoder's own scope."""
    block: int
    kind: str
    norm_before: bool
    """Whether the branch's input is normalized."""
    norm_after: bool
    """Whether the residual sum is."""
    is_local: bool = False
    """Whether its attention sees only `attention_window` tokens on each side."""
    rotary: Rotary | None = None


def blocks(config: BertConfig) -> list[list[LayerSpec]]:
    """Returns each block's layers."""
    scopes, is_pre_norm = config.layer_scopes(), config.residual_structure == "direct"

    def layer(block: int, place: int) -> LayerSpec:
        (name, kind), has_norm = scopes[place], bool(block or place or config.normalize_first_layer)
        spec = LayerSpec(f"encoder/block_{block}/{name}", block, kind, is_pre_norm and has_norm, not is_pre_norm)
        if kind != "attention":
            return spec
        is_local = config.attention_pattern[block % len(config.attention_pattern)] == "local"
        theta = config.local_rope_theta if is_local and config.local_rope_theta else config.rope_theta
        return spec._replace(
            is_local=is_local, rotary=Rotary.of(config, theta) if config.position_signal == "rotary" else None
        )

    listed = [[layer(block, place) for place in range(len(scopes))] for block in range(config.num_blocks)]
    if config.convolution_size:
        listed[0].append(LayerSpec("encoder/block_0/convolution", 0, "convolution", False, True))
    return listed


def last_layers(config: BertConfig) -> list[LayerSpec]:
    """Returns the layers at the end that can run at a few positions alone, since no other token's result is read."""
    last = blocks(config)[-1]
    cut = max((place for place, spec in enumerate(last) if spec.kind == "attention"), default=0)
    if config.position_signal == "disentangled":  # its attention takes only whole rows of queries
        cut += 1
    return [] if any(spec.kind in ("moe", "convolution") for spec in last[cut:]) else last[cut:]


def layer_specs(config: BertConfig) -> list[LayerSpec]:
    return [layer for block in blocks(config) for layer in block]
