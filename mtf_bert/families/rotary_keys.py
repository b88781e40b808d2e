"""The keys of config.json that describe rotary positions, in the forms of `transformers` 4 and 5."""

import math
from collections.abc import Mapping
from typing import Any

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.foreign_keys import NEEDS_A_LAYER, refuse_other_keys, require_values
from mtf_bert.families.family import read_key
from mtf_bert.messages import UserError, quote
from mtf_bert.storage.structured import typed

THEIR_KEYS = ("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor")
OUR_KEYS = (
    *("rope_theta", "rope_type", "rope_factor", "rope_original_length"),
    *("rope_low_turns", "rope_high_turns", "rope_amplitude"),
)
_LENGTH, _FILE = "original_max_position_embeddings", "the config"
_TURNS = {"llama3": ("low_freq_factor", "high_freq_factor"), "yarn": ("beta_slow", "beta_fast")}
_ONLY_VALUES = {"partial_rotary_factor": 1.0, "truncate": True}
_KNOWN = ("rope_type", "type", "rope_theta", "factor", "attention_factor", _LENGTH, *_ONLY_VALUES)


def read_rotary(keys: Mapping[str, Any], usual_theta: float, head_size: int) -> dict[str, Any]:
    rope = typed(keys, "rope_scaling", dict, _FILE) or typed(keys, "rope_parameters", dict, _FILE) or {}
    kind = str(rope.get("rope_type") or rope.get("type") or "default")
    require_values({**keys, **rope}, _ONLY_VALUES, _FILE)
    theta = read_key(rope, "rope_theta", read_key(keys, "rope_theta", usual_theta, above=1), above=1)
    factor = read_key(rope, "factor", 1.0, at_least=1)
    if kind not in ("default", "linear", "dynamic", "ntk", *_TURNS):
        raise UserError(
            f"its rotary positions are scaled by {quote(kind)}, which mtf-bert does not have. "
            f"It has linear, dynamic, llama3 and yarn. {NEEDS_A_LAYER}"
        )
    if kind != "default" and rope.get("factor") is None:
        raise UserError(f"its rotary positions are scaled by {kind}, with no factor. Add one to its rope_parameters.")
    refuse_other_keys(rope, (*_KNOWN, *_TURNS.get(kind, ())), "its rope_parameters")
    if kind == "ntk":  # GTE's own, which is a longer base and a little linear scaling
        return {"rope_theta": theta * factor, "rope_type": "linear", "rope_factor": factor ** (2 / head_size)}
    ours = {"rope_theta": theta, "rope_type": kind, "rope_factor": factor}
    if kind in _TURNS:
        low, high = _TURNS[kind]
        ours["rope_original_length"] = read_key(rope, _LENGTH, read_key(keys, "max_position_embeddings", 8192))
        ours |= {"rope_low_turns": read_key(rope, low, 1.0), "rope_high_turns": read_key(rope, high, 32.0)}
    if kind == "yarn":
        ours["rope_amplitude"] = read_key(rope, "attention_factor", 1 + 0.1 * math.log(factor))
    return ours


def rotary_keys(config: BertConfig) -> dict[str, Any]:
    kind = config.rope_type
    scaling: dict[str, Any] = {"rope_type": kind}
    if kind != "default":
        scaling["factor"] = config.rope_factor
    if kind in _TURNS:
        scaling[_LENGTH] = config.rope_original_length
        scaling |= zip(_TURNS[kind], (config.rope_low_turns, config.rope_high_turns), strict=True)
    if kind == "yarn":
        scaling["attention_factor"] = config.rope_amplitude
    keys = {"rope_theta": config.rope_theta, "rope_parameters": scaling | {"rope_theta": config.rope_theta}}
    return keys if kind == "default" else keys | {"rope_scaling": scaling}
