"""EuroBERT: Llama's block with attention both ways. Our pooler is the first layer of its classifier."""

from collections.abc import Mapping
from typing import Any

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.variable_names import POOLER
from mtf_bert.families.family import read_key
from mtf_bert.families.llama import LLAMA_BLOCK, LlamaShaped

_POOLINGS = {"bos": "first", "mean": "mean", "late": "late"}


class EuroBert(LlamaShaped):
    model_type, class_name = "eurobert", "EuroBert"
    implied = LLAMA_BLOCK | {"head_bias": True, "pooler_activation": "gelu"}
    free, outside = ("num_key_value_heads", "pooling"), {POOLER: "dense"}
    defaults = {
        **LlamaShaped.defaults,
        "layer_norm_eps": 1e-5,
        "num_attention_heads": 12,
        "max_position_embeddings": 8192,
    }
    other_keys = (
        *("bos_token", "eos_token", "mask_token", "pad_token"),
        *("classifier_pooling", "clf_pooling", "hidden_dropout", "pretraining_tp"),
    )

    def to_config(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        older = read_key(keys, "clf_pooling", "late", choices=tuple(_POOLINGS))
        pooling = read_key(keys, "classifier_pooling", older, choices=tuple(_POOLINGS))
        return super().to_config(keys) | {"pooling": _POOLINGS[pooling]}

    def to_keys(self, config: BertConfig) -> dict[str, Any]:
        pooling = next(theirs for theirs, ours in _POOLINGS.items() if ours == config.pooling)
        tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))  # its own defaults may not exist
        return super().to_keys(config) | tokens | {"classifier_pooling": pooling}

    def refused(self, config: BertConfig) -> list[str]:
        return super().refused(config) + ([] if config.pooling in _POOLINGS.values() else ["pooling"])
