"""Llama as an encoder: pre-norm with RMS, SwiGLU, grouped keys and values, and causal attention unless it says not."""

from collections.abc import Mapping
from typing import Any

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.variable_names import WORDS
from mtf_bert.families.family import read_key
from mtf_bert.families.naming import ATTENTION, FEEDFORWARD
from mtf_bert.families.rotary_family import LLAMAS_LAYERS, ROTARY_BLOCK, RotaryFamily
from mtf_bert.messages import UserError

LLAMA_BLOCK = ROTARY_BLOCK | {
    "residual_structure": "direct",
    "normalize_embeddings": False,
    "use_bias": False,
    "type_vocab_size": 0,
}
_TAGGER = "ForTokenClassification"
_TWO_WAY = "use_bidirectional_attention"  # Text Embeddings Inference reads this, and `transformers` is_causal


class LlamaShaped(RotaryFamily):
    """Has Llama's block and names. Its head over the vocabulary is not read."""

    prefix, word_bias, decoder = "model.", "", ""
    outside: Mapping[str, str] = {}
    renamed = {
        "rms_norm_eps": "layer_norm_eps",
        "attention_dropout": "attention_probs_dropout_prob",
        "head_dim": "attention_head_size",
    }
    defaults: Mapping[str, Any] = {
        "hidden_act": "silu",
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
        "layer_norm_eps": 1e-6,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
    }
    only_values: Mapping[str, Any] = {"attention_bias": False, "mlp_bias": False, "rope_interleaved": False}
    tables = {WORDS: "embed_tokens.weight"}
    encoder = {
        ATTENTION + "layer_norm": "layers.{}.input_layernorm",
        FEEDFORWARD + "layer_norm": "layers.{}.post_attention_layernorm",
        **LLAMAS_LAYERS,
        "bert/layer_norm": "norm",
    }

    def to_keys(self, config: BertConfig) -> dict[str, Any]:
        sizes = {"num_key_value_heads": config.key_value_heads, "head_dim": config.head_size}
        return super().to_keys(config) | sizes | {"attention_bias": False}


class Llama(LlamaShaped):
    model_type, class_name = "llama", "Llama"
    implied = LLAMA_BLOCK | {"use_pooler": False, "pooling": "last"}
    free = ("num_key_value_heads", "causal_attention", "head_bias", "pooling_skips_id")
    other_keys: tuple[str, ...] = ("is_llama_config", "pretraining_tp", "token_classification_bias", _TWO_WAY)
    head_layers = dict.fromkeys(("ForSequenceClassification", _TAGGER), "score")

    def to_config(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        """Of its heads, only one over tokens has a bias."""
        is_tagger = _TAGGER in str(keys.get("architectures"))
        padding, is_causal = read_key(keys, "pad_token_id", -1), read_key(keys, "is_causal", True)
        if read_key(keys, _TWO_WAY, not is_causal) == is_causal:
            raise UserError(f"{_TWO_WAY} and is_causal disagree. For attention both ways, set is_causal to false.")
        return super().to_config({**keys, "is_causal": None}) | {
            "causal_attention": is_causal,
            "head_bias": is_tagger and read_key(keys, "token_classification_bias", True),
            "pooling_skips_id": padding if padding >= 0 else None,
        }

    def to_keys(self, config: BertConfig) -> dict[str, Any]:
        keys = {"token_classification_bias": config.heads_have_bias, "pad_token_id": config.pooling_skips_id}
        return (
            super().to_keys(config) | keys | ({} if config.causal_attention else {"is_causal": False, _TWO_WAY: True})
        )

    def holds_head(self, ending: str, config: BertConfig) -> bool:
        return ending == _TAGGER or (super().holds_head(ending, config) and not config.heads_have_bias)
