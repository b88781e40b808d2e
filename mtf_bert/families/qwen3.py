"""Qwen3 as an encoder: Llama's block, with normalized queries and keys."""

from collections.abc import Mapping
from typing import Any

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.families.family import read_key
from mtf_bert.families.llama import Llama
from mtf_bert.families.naming import ATTENTION


class Qwen3(Llama):
    model_type, class_name = "qwen3", "Qwen3"
    implied = Llama.implied | {"normalize_queries_keys": True}
    defaults = {**Llama.defaults, "attention_head_size": 128, "max_position_embeddings": 32768}
    only_values = {**Llama.only_values, "use_sliding_window": False}
    other_keys = (*Llama.other_keys, "layer_types", "max_window_layers", "sliding_window")
    encoder = Llama.encoder | {
        f"{ATTENTION}{x}/layer_norm": f"layers.{{}}.self_attn.{x[0]}_norm" for x in ("query", "key")
    }

    def to_config(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        read_key(keys, "layer_types", (), choices=("full_attention",))
        return super().to_config(keys)

    def to_keys(self, config: BertConfig) -> dict[str, Any]:
        return super().to_keys(config) | {"use_sliding_window": False}
