"""Nomic's BERT: rotary positions and SwiGLU, with no biases in a block's dense layers."""

from collections.abc import Mapping
from typing import Any

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.foreign_keys import require_values
from mtf_bert.config.variable_names import POOLER, TRANSFORM
from mtf_bert.families.naming import ATTENTION, FEEDFORWARD
from mtf_bert.families.rotary_family import ROTARY_BLOCK, RotaryFamily
from mtf_bert.families.stored import Stored, renamed

# Older configs have only GPT-2's names.
_OLDER_KEYS = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "layer_norm_epsilon": "layer_norm_eps",
    "resid_pdrop": "hidden_dropout_prob",
    "attn_pdrop": "attention_probs_dropout_prob",
    "max_trained_positions": "max_position_embeddings",
    "rotary_emb_base": "rope_theta",
}
_OFF = """
    causal mlp_fc1_bias mlp_fc2_bias parallel_block prenorm qkv_proj_bias rotary_emb_interleaved
    scale_attn_by_inverse_layer_idx use_rms_norm
""".split()  # noqa: SIM905
_UNSET = ("moe_every_n_layers", "num_experts", "rotary_emb_scale_base")
_HARMLESS = """
    dense_seq_output embd_pdrop fused_bias_fc fused_dropout_add_ln n_positions pad_vocab_size_multiple
    parallel_block_tied_norm reorder_and_upcast_attn summary_activation summary_first_dropout summary_proj_to_labels
    summary_type summary_use_proj use_flash_attn use_xentropy
""".split()  # noqa: SIM905


class NomicBert(RotaryFamily):
    model_type, class_name, prefix, usual_theta = "nomic_bert", "NomicBert", "nomic_bert.", 1000.0
    implied, renamed = ROTARY_BLOCK | {"block_biases": "none"}, {"head_dim": "attention_head_size"}
    defaults = {
        "vocab_size": 30528,
        "hidden_act": "silu",
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
        "max_position_embeddings": 2048,
    }
    only_values = dict.fromkeys(_OFF, False) | {
        "activation_function": "swiglu",
        "rotary_emb_fraction": 1.0,
        "scale_attn_weights": True,
    }
    other_keys = (*_OLDER_KEYS, *_HARMLESS, *_UNSET, "rotary_scaling_factor")
    encoder = {
        "bert/embeddings/layer_norm": "emb_ln",
        **{ATTENTION + name: "encoder.layers.{}.attn.Wqkv" for name in ("query", "key", "value")},
        ATTENTION + "output": "encoder.layers.{}.attn.out_proj",
        ATTENTION + "layer_norm": "encoder.layers.{}.norm1",
        FEEDFORWARD + "gate": "encoder.layers.{}.mlp.fc11",
        FEEDFORWARD + "intermediate": "encoder.layers.{}.mlp.fc12",
        FEEDFORWARD + "output": "encoder.layers.{}.mlp.fc2",
        FEEDFORWARD + "layer_norm": "encoder.layers.{}.norm2",
        POOLER: "pooler.dense",
    }
    outside = {TRANSFORM + name: f"cls.predictions.transform.{name}" for name in ("dense", "layer_norm")}

    def to_config(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        require_values(keys, dict.fromkeys(_UNSET, 0), "the config")
        older = {name: keys[key] for key, name in _OLDER_KEYS.items() if keys.get(key) is not None}
        if keys.get("rotary_scaling_factor") and not keys.get("rope_parameters"):
            older["rope_scaling"] = {"rope_type": "dynamic", "factor": keys["rotary_scaling_factor"]}
        return super().to_config(older | dict(keys))

    def to_keys(self, config: BertConfig) -> dict[str, Any]:
        """Text Embeddings Inference reads the older keys."""
        keys = super().to_keys(config)
        keys |= {key: keys[name] for key, name in _OLDER_KEYS.items()}
        if config.rope_type == "dynamic":
            keys["rotary_scaling_factor"] = config.rope_factor
        return keys | self.only_values | {"n_positions": config.max_position_embeddings, "head_dim": config.head_size}

    def refused(self, config: BertConfig) -> list[str]:
        """Its older keys can only say SwiGLU."""
        is_silu = config.feedforward_intermediate_act == "silu"
        return super().refused(config) + ([] if is_silu else ["feedforward_intermediate_act"])

    def as_named(self, stored: dict[str, Stored], keys: Mapping[str, Any]) -> dict[str, Stored]:
        return renamed(stored, r"^bert\.", self.prefix)
