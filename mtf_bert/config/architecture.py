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
    names = ("query", "key", "value") if kind == "attention" else ("intermediate",)
    return dict.fromkeys(names, Dense(hidden, wide, has_bias)) | {"output": Dense(wide, hidden, has_bias)}


def blocks(config: "BertConfig") -> list[list[LayerSpec]]:
    """Returns each block's layers. Within a block, a repeated kind is numbered."""
    kinds, is_pre_norm = config.block_layers, config.residual_structure == "direct"
    names = [f"{kind}_{n}" if (n := kinds[:place].count(kind)) else kind for place, kind in enumerate(kinds)]
    kernels = {kind: _kernels(config, kind) for kind in kinds}

    def layer(block: int, place: int) -> LayerSpec:
        kind = kinds[place]
        return LayerSpec(f"encoder/block_{block}/{names[place]}", kind, kernels[kind], is_pre_norm, not is_pre_norm)

    return [[layer(block, place) for place in range(len(kinds))] for block in range(config.num_blocks)]


def layer_specs(config: "BertConfig") -> list[LayerSpec]:
    return [layer for block in blocks(config) for layer in block]


def tables(config: "BertConfig") -> dict[str, Dim]:
    """Returns the embedding tables whose rows are added, by name, each with the dimension of its rows."""
    rows = {
        "word_embeddings": ("vocab", config.vocab_size),
        "token_type_embeddings": ("token_type_vocab", config.type_vocab_size),
        "position_embeddings": ("max_position_embeddings", config.max_position_embeddings * config.has_position_table),
    }
    return {name: dim for name, dim in rows.items() if dim[1]}
