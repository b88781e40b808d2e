"""What the families with rotary positions and a gated feed-forward layer have in common."""

from collections.abc import Mapping
from typing import Any

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.foreign_keys import require_values
from mtf_bert.families import rotary_keys
from mtf_bert.families.family import Family
from mtf_bert.families.naming import ATTENTION, FEEDFORWARD

ROTARY_BLOCK = {"position_signal": "rotary", "gated_feedforward": True}
LLAMAS_LAYERS = {
    **{ATTENTION + x: f"layers.{{}}.self_attn.{x[0]}_proj" for x in ("query", "key", "value", "output")},
    FEEDFORWARD + "intermediate": "layers.{}.mlp.gate_proj",
    FEEDFORWARD + "gate": "layers.{}.mlp.up_proj",
    FEEDFORWARD + "output": "layers.{}.mlp.down_proj",
}


class RotaryFamily(Family):
    has_next_sentence = False
    lacked_heads = ("ForQuestionAnswering",)
    modules = LLAMAS_LAYERS
    usual_theta = 10_000.0
    only_values: Mapping[str, Any] = {}
    """Its keys that would describe another model at any other value."""

    def to_config(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        require_values(keys, self.only_values, "the config")
        ours = super().to_config(
            {key: x for key, x in keys.items() if key not in (*self.only_values, *rotary_keys.OUR_KEYS)}
        )
        return ours | rotary_keys.read_rotary(
            keys, self.usual_theta, BertConfig.from_dict(ours, "the config").head_size
        )

    def knows(self, key: str) -> bool:
        return super().knows(key) or key in (*self.only_values, *rotary_keys.THEIR_KEYS)

    def to_keys(self, config: BertConfig) -> dict[str, Any]:
        return super().to_keys(config) | rotary_keys.rotary_keys(config)

    def refused(self, config: BertConfig) -> list[str]:
        refused = [key for key in super().refused(config) if key not in rotary_keys.OUR_KEYS]
        return [*refused, "rope_amplitude"] if config.rope_amplitude != 1 and config.rope_type != "yarn" else refused
