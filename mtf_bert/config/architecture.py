"""A config's layers and their weights, listed once. The model, shapes, planner and export walk this list."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from mtf_bert.config.bert_config import BertConfig

Dim = tuple[str, int]


class Dense(NamedTuple):
    """A kernel that contracts `inputs` into `outputs`."""

    inputs: tuple[Dim, ...]
    outputs: tuple[Dim, ...]
    has_bias: bool


class LayerSpec(NamedTuple):
    """One residual branch of a block."""

    scope: str
    """Its variables' names start with this, after the model's own scope."""
    kind: str
    dense: dict[str, Dense]
    """Its kernels by name, in the order of their use."""
    norm_before: bool
    """Whether the branch's input is normalized."""
    norm_after: bool
    """Whether the residual sum is."""
    is_local: bool = False
    """Whether its attention sees only `attention_window` tokens on each side."""
    rope_theta: float | None = None


def _kernels(config: "BertConfig", kind: str) -> dict[str, Dense]:
    hidden, has_bias = (("hidden", config.d_model),), config.use_bias
    if kind == "moe":
        experts, inner = (
            (("experts", config.moe_num_experts),),
            (("expert_intermediate", config.moe_intermediate_size),),
        )
        return {
            "router": Dense(hidden, (("expert_choices", config.moe_num_experts),), False),
            "intermediate": Dense(experts + hidden, inner, False),
            "output": Dense(experts + inner, hidden, False),
        }
    heads = (("num_heads", config.attention_num_heads), ("attention_head", config.head_size))
    wide = heads if kind == "attention" else (("intermediate", config.feedforward_intermediate_size),)
    names = ("query", "key", "value") if kind == "attention" else ("intermediate", *["gate"] * config.gated_feedforward)
    return dict.fromkeys(names, Dense(hidden, wide, has_bias)) | {"output": Dense(wide, hidden, has_bias)}


def blocks(config: "BertConfig") -> list[list[LayerSpec]]:
    """Returns each block's layers. Within a block, a repeated kind is numbered."""
    kinds, is_pre_norm = config.block_layers, config.residual_structure == "direct"
    names = [f"{kind}_{n}" if (n := kinds[:place].count(kind)) else kind for place, kind in enumerate(kinds)]
    kernels = {kind: _kernels(config, kind) for kind in kinds}

    def layer(block: int, place: int) -> LayerSpec:
        kind, has_norm = kinds[place], bool(block or place or config.normalize_first_layer)
        scope = f"encoder/block_{block}/{names[place]}"
        spec = LayerSpec(scope, kind, kernels[kind], is_pre_norm and has_norm, not is_pre_norm)
        if kind != "attention":
            return spec
        is_local = config.attention_pattern[block % len(config.attention_pattern)] == "local"
        theta = (is_local and config.local_rope_theta) or config.rope_theta
        return spec._replace(is_local=is_local, rope_theta=theta if config.position_signal == "rotary" else None)

    return [[layer(block, place) for place in range(len(kinds))] for block in range(config.num_blocks)]


def layer_specs(config: "BertConfig") -> list[LayerSpec]:
    return [layer for block in blocks(config) for layer in block]


def tables(config: "BertConfig") -> dict[str, Dim]:
    """Returns the embedding tables whose rows are added, by name, each with the dimension of its rows."""
    positions = config.position_offset + config.max_position_embeddings
    rows = {
        "word_embeddings": ("vocab", config.vocab_size),
        "token_type_embeddings": ("token_type_vocab", config.type_vocab_size),
        "position_embeddings": ("max_position_embeddings", positions * config.has_position_table),
    }
    return {name: dim for name, dim in rows.items() if dim[1]}
