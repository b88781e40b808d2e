"""ModernBERT: pre-norm blocks with rotary positions, GeGLU, and local attention in most of them."""

from collections.abc import Mapping
from typing import Any

from mtf_bert.config.architecture import layer_specs
from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.presets import MODERN_BLOCK
from mtf_bert.config.variable_names import TRANSFORM, WORDS
from mtf_bert.families.family import Family, read_key, their_activation
from mtf_bert.families.naming import ATTENTION, FEEDFORWARD
from mtf_bert.messages import UserError, warn
from mtf_bert.storage.structured import typed

_BIASES = ("attention_bias", "mlp_bias", "norm_bias", "classifier_bias")
_LAYER_TYPES = {"global": "full_attention", "local": "sliding_attention"}
_THETAS = {"global": "rope_theta", "local": "local_rope_theta"}
_FILE = "the config"


def _theta(keys: Mapping[str, Any], kind: str, default: float) -> float | None:
    """Returns the rotary base of one kind of attention. None, in local attention, stands for the global one."""
    by_kind = typed(keys, "rope_parameters", dict, _FILE) or {}
    if by_kind.keys() - _LAYER_TYPES.values():
        raise UserError(f"rope_parameters must give its values under {' and '.join(_LAYER_TYPES.values())}.")
    rope = (typed(by_kind, _LAYER_TYPES[kind], dict, _FILE) or {}) | (typed(keys, "rope_scaling", dict, _FILE) or {})
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        raise UserError("this ModernBERT scales its rotary positions, which mtf-bert can't represent.")
    holder, key = (rope, "rope_theta") if rope.get("rope_theta") is not None else (keys, f"{kind}_rope_theta")
    return None if kind == "local" and holder.get(key, default) is None else read_key(holder, key, default, above=1)


def _pattern(keys: Mapping[str, Any], blocks: int) -> list[str]:
    """Returns the kinds of attention, as a short list that repeats if there is one."""
    every = min(read_key(keys, "global_attn_every_n_layers", 3, at_least=1), 1024)
    usual = ["global", *["local"] * (every - 1)]
    kinds = {theirs: ours for ours, theirs in _LAYER_TYPES.items()}
    listed = [kinds[each] for each in read_key(keys, "layer_types", (), choices=tuple(kinds))]
    if 0 < len(listed) < blocks:
        raise UserError(f"layer_types lists {len(listed)} layers, but num_hidden_layers is {blocks}. List each one.")
    return usual if all(kind == usual[block % every] for block, kind in enumerate(listed)) else listed


class ModernBert(Family):
    model_type, class_name, prefix = "modernbert", "ModernBert", "model."
    word_bias, decoder = "decoder.bias", "decoder"
    implied, head_layers = MODERN_BLOCK, {"ForQuestionAnswering": "classifier"}
    free = (
        *_THETAS.values(),
        "attention_pattern",
        "attention_window",
        "use_bias",
        "norm_type",
        "pooling",
        "transform_activation",
    )
    renamed = {
        "hidden_activation": "hidden_act",
        "norm_eps": "layer_norm_eps",
        "embedding_dropout": "hidden_dropout_prob",
        "attention_dropout": "attention_probs_dropout_prob",
        "mlp_dropout": "feedforward_intermediate_dropout_prob",
        "classifier_activation": "transform_activation",
    }
    other_keys = (
        *_BIASES,
        *("classifier_pooling", "decoder_bias", "global_attn_every_n_layers", "global_rope_theta", "layer_types"),
        *("local_attention", "rope_parameters", "rope_scaling", "sliding_window"),
        *("deterministic_flash_attn", "initializer_cutoff_factor", "reference_compile", "repad_logits_with_grad"),
        *("sparse_pred_ignore_index", "sparse_prediction"),
    )
    tables = {WORDS: "embeddings.tok_embeddings.weight"}
    encoder = {
        "bert/embeddings/layer_norm": "embeddings.norm",
        ATTENTION + "layer_norm": "layers.{}.attn_norm",
        **{ATTENTION + name: "layers.{}.attn.Wqkv" for name in ("query", "key", "value")},
        ATTENTION + "output": "layers.{}.attn.Wo",
        FEEDFORWARD + "layer_norm": "layers.{}.mlp_norm",
        **{FEEDFORWARD + name: "layers.{}.mlp.Wi" for name in ("intermediate", "gate")},
        FEEDFORWARD + "output": "layers.{}.mlp.Wo",
        "bert/layer_norm": "final_norm",
    }
    outside = {TRANSFORM + "dense": "head.dense", TRANSFORM + "layer_norm": "head.norm"}

    def claims(self, config: BertConfig, has_discriminator: bool) -> bool:
        return config.position_signal == "rotary"

    def to_config(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        """Reads the keys of `transformers` 5, or else those of 4."""
        use_bias, *others = {read_key(keys, key, False) for key in _BIASES}
        if others:
            raise UserError(f"mtf-bert builds ModernBERT only with one value for all of {', '.join(_BIASES)}.")
        base = BertConfig.preset("modern_base", vocab_size=50368)
        own = base.in_googles_spelling() | {"layer_norm_eps": 1e-5, "transform_activation": "gelu"}
        own |= super().to_config({**keys, "position_embedding_type": None})  # `transformers` never reads that key
        pattern = _pattern(keys, read_key(keys, "num_hidden_layers", base.num_blocks))
        window = base.attention_window
        if "local" in pattern:
            window = read_key(keys, "local_attention", 128, at_least=2) // 2
            window = read_key(keys, "sliding_window", window, at_least=1)
        pooling = read_key(keys, "classifier_pooling", "cls", choices=("cls", "mean"))
        return own | {
            **{key: _theta(keys, kind, getattr(base, key)) for kind, key in _THETAS.items()},
            "use_bias": use_bias,
            "norm_type": "layer_norm",
            "attention_pattern": pattern,
            "attention_window": window,
            "pooling": "mean" if pooling == "mean" else "first",
        }

    def to_keys(self, config: BertConfig) -> dict[str, Any]:
        """Writes the keys of both `transformers` 4 and 5."""
        thetas = {"global": config.rope_theta, "local": config.local_rope_theta or config.rope_theta}
        kinds = ["local" if layer.is_local else "global" for layer in layer_specs(config) if layer.kind == "attention"]
        every = [*kinds[1:], "global"].index("global") + 1
        if any((kind == "global") != (block % every == 0) for block, kind in enumerate(kinds)):
            warn("only `transformers` 5 and later reads this model's attention_pattern. Version 4 would misread it.")
        keys = super().to_keys(config)
        return keys | {
            **dict.fromkeys(_BIASES, config.use_bias),
            **{f"{kind}_rope_theta": theta for kind, theta in thetas.items()},
            "rope_parameters": {_LAYER_TYPES[k]: {"rope_type": "default", "rope_theta": x} for k, x in thetas.items()},
            "layer_types": [_LAYER_TYPES[kind] for kind in kinds],
            "global_attn_every_n_layers": every,
            "local_attention": 2 * config.attention_window,
            "mlp_dropout": config.feedforward_intermediate_dropout_prob,
            "classifier_dropout": config.layer_output_dropout_prob,
            "classifier_activation": their_activation(config.transform_activation or keys["hidden_activation"]),
            "classifier_pooling": "mean" if config.pooling == "mean" else "cls",
            **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id")),
        }

    def refused(self, config: BertConfig) -> list[str]:
        return super().refused(config) + ([] if config.subtracts_mean else ["norm_type"])
