"""GTE: rotary positions and GeGLU, with no bias where a feed-forward layer widens."""

from collections.abc import Mapping
from typing import Any

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.variable_names import POOLER, TRANSFORM
from mtf_bert.families.naming import ATTENTION, FEEDFORWARD
from mtf_bert.families.rotary_family import ROTARY_BLOCK, RotaryFamily
from mtf_bert.families.stored import Stored, renamed


class Gte(RotaryFamily):
    model_type, class_name, prefix, usual_theta = "gte", "Gte", "gte.", 160_000.0
    older_names = ("new",)
    word_bias, decoder = "lm_head.decoder.bias", "lm_head.decoder"
    implied = ROTARY_BLOCK | {"block_biases": "not_widening"}
    defaults = {
        "vocab_size": 250048,
        "type_vocab_size": 1,
        "attention_probs_dropout_prob": 0.0,
        "max_position_embeddings": 8192,
    }
    only_values = {
        "position_embedding_type": "rope",
        "layer_norm_type": "layer_norm",
        "pack_qkv": True,
        "logn_attention_scale": False,
    }
    other_keys = ("logn_attention_clip1", "unpad_inputs", "use_memory_efficient_attention")
    encoder = {
        "bert/embeddings/layer_norm": "embeddings.LayerNorm",
        **{ATTENTION + name: "encoder.layer.{}.attention.qkv_proj" for name in ("query", "key", "value")},
        ATTENTION + "output": "encoder.layer.{}.attention.o_proj",
        ATTENTION + "layer_norm": "encoder.layer.{}.attn_ln",
        **{FEEDFORWARD + name: "encoder.layer.{}.mlp.up_gate_proj" for name in ("gate", "intermediate")},
        FEEDFORWARD + "output": "encoder.layer.{}.mlp.down_proj",
        FEEDFORWARD + "layer_norm": "encoder.layer.{}.mlp_ln",
        POOLER: "pooler.dense",
    }
    outside = {TRANSFORM + "dense": "lm_head.dense", TRANSFORM + "layer_norm": "lm_head.norm"}

    def to_config(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        ours = super().to_config(keys)
        if keys.get("hidden_act", "gelu") != "gelu":  # its masked-LM head has GELU whatever its blocks have
            ours["transform_activation"] = "gelu"
        return ours | {"feedforward_intermediate_dropout_prob": ours.get("hidden_dropout_prob", 0.1)}

    def to_keys(self, config: BertConfig) -> dict[str, Any]:
        return super().to_keys(config) | self.only_values

    def refused(self, config: BertConfig) -> list[str]:
        refused = [key for key in super().refused(config) if key not in ("type_vocab_size", "transform_activation")]
        is_gelu = (config.transform_activation or config.feedforward_intermediate_act) == "gelu"
        return refused if is_gelu else [*refused, "transform_activation"]

    def as_named(self, stored: dict[str, Stored], keys: Mapping[str, Any]) -> dict[str, Stored]:
        return renamed(stored, r"^(gte\.)?new\.", self.prefix)
