"""DeBERTa-v2, whose class v3's weights use too: disentangled attention, and no table of positions."""

from collections.abc import Mapping
from typing import Any

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.foreign_keys import require_values
from mtf_bert.config.variable_names import DISTANCES, POOLER, TRANSFORM
from mtf_bert.families.family import BERT_ENCODER, Family, read_key, their_activation
from mtf_bert.families.naming import ATTENTION
from mtf_bert.families.stored import Stored, renamed
from mtf_bert.messages import UserError

# Every released model has these, though none is the default of its class.
_REQUIRED = {
    "relative_attention": True,
    "share_att_key": True,
    "position_biased_input": False,
    "norm_rel_ebd": "layer_norm",
    "pos_att_type": ["c2p", "p2c"],
}
_CONVOLUTION, _THEIR_CONVOLUTION = "bert/encoder/block_{}/convolution/", "encoder.conv.conv"


class DebertaV2(Family):
    has_next_sentence = False
    model_type, class_name, prefix = "deberta-v2", "DebertaV2", "deberta."
    implied = {"position_signal": "disentangled"}
    free = ("position_buckets", "farthest_distance", "convolution_size", "convolution_activation", "pooler_activation")
    renamed = {
        "conv_kernel_size": "convolution_size",
        "conv_act": "convolution_activation",
        "pooler_hidden_act": "pooler_activation",
    }
    defaults = {"type_vocab_size": 0, "num_attention_heads": 24, "layer_norm_eps": 1e-7, "pooler_activation": "gelu"}
    other_keys = (
        *_REQUIRED,
        *("attention_head_size", "cls_dropout", "conv_groups", "embedding_size", "legacy", "max_relative_positions"),
        *("pooler_dropout", "pooler_hidden_size"),
    )
    tables = {**Family.tables, DISTANCES: "encoder.rel_embeddings.weight"}
    encoder = {
        **{ours: theirs for ours, theirs in BERT_ENCODER.items() if ours != POOLER},
        **{ATTENTION + x: f"encoder.layer.{{}}.attention.self.{x}_proj" for x in ("query", "key", "value")},
        "bert/encoder/layer_norm": "encoder.LayerNorm",
        _CONVOLUTION + "output": _THEIR_CONVOLUTION,
        _CONVOLUTION + "layer_norm": "encoder.conv.LayerNorm",
    }
    outside = {
        POOLER: "pooler.dense",
        **{x: Family.outside[x] for x in (TRANSFORM + "dense", TRANSFORM + "layer_norm")},
    }

    def claims(self, config: BertConfig, has_discriminator: bool) -> bool:
        return config.position_signal == "disentangled"

    def to_config(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        terms = keys.get("pos_att_type")
        terms = terms.lower().split("|") if isinstance(terms, str) else terms
        given = {**keys, "pos_att_type": sorted(str(x).strip() for x in terms) if isinstance(terms, list) else terms}
        for key, value in _REQUIRED.items():
            if given.get(key) != value:
                raise UserError(f"mtf-bert builds DeBERTa only with {key} at {value}, as the released models have.")
        if read_key(keys, "position_buckets", -1) < 1:
            raise UserError("mtf-bert builds DeBERTa only with position_buckets, as the released models have.")
        width = read_key(keys, "hidden_size", 1536)
        head_size = width // read_key(keys, "num_attention_heads", 24, at_least=1)
        require_values(
            keys, {"embedding_size": width, "conv_groups": 1, "attention_head_size": head_size}, "the config"
        )
        farthest = read_key(keys, "max_relative_positions", -1)
        farthest = farthest if farthest > 0 else read_key(keys, "max_position_embeddings", 512)
        return super().to_config(keys) | {"farthest_distance": farthest}

    def to_keys(self, config: BertConfig) -> dict[str, Any]:
        keys = super().to_keys(config) | _REQUIRED
        keys |= {"position_buckets": config.position_buckets, "max_relative_positions": config.farthest_distance}
        keys |= {
            "conv_kernel_size": config.convolution_size,
            "conv_act": their_activation(config.convolution_activation),
        }
        return keys | {"pooler_hidden_act": their_activation(config.pooler_activation), "legacy": True}

    def refused(self, config: BertConfig) -> list[str]:
        return [key for key in super().refused(config) if key != "type_vocab_size"]

    def as_named(self, stored: dict[str, Stored], keys: Mapping[str, Any]) -> dict[str, Stored]:
        if keys.get("legacy") is False:
            stored = renamed(stored, r"^lm_predictions\.lm_head\.bias", self.word_bias)
            stored = renamed(stored, r"^lm_predictions\.lm_head\.", "cls.predictions.transform.")
        return stored | {name: _as_matrix(each) for name, each in stored.items() if len(each.shape) == 3}

    def as_stored(self, named: dict[str, Stored], config: BertConfig) -> dict[str, Stored]:
        width, taps = config.d_model, config.convolution_size
        if not (name := next((name for name in named if name.endswith(f"{_THEIR_CONVOLUTION}.weight")), None)):
            return named
        return named | {
            name: named[name].changed(
                (width, width, taps), lambda x: x.reshape(width, taps, width).swapaxes(1, 2).copy()
            )
        }


def _as_matrix(kernel: Stored) -> Stored:
    outputs, inputs, taps = kernel.shape
    return kernel.changed((outputs, taps * inputs), lambda x: x.swapaxes(1, 2).reshape(outputs, -1))
