"""Which model variants a foreign format can hold."""

from typing import Any

from mtf_bert.config.bert import BertConfig
from mtf_bert.messages import UserError

_PLAIN_BERT = {
    "position_signal": "embedding",
    "block_layers": ("attention", "feedforward"),
    "residual_structure": "original",
    "use_bias": True,
    "embedding_size": None,
    "normalize_embeddings": True,
    "pooler_activation": "tanh",
}


def refuse_unless(format_name: str, config: BertConfig, **differences: Any) -> None:
    """The config must be plain BERT, but for the format's own `differences`."""
    required = {"type_vocab_size": config.type_vocab_size or "at least 1", **_PLAIN_BERT, **differences}
    refused = [f"{key} = {getattr(config, key)}" for key, value in required.items() if getattr(config, key) != value]
    if config.head_size * config.attention_num_heads != config.d_model:
        refused.append(f"attention_head_size = {config.head_size}")
    if refused:
        raise UserError(f"{format_name} can't hold a model with {', '.join(refused)}. `mtf-bert export` can.")
