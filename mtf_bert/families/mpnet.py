"""MPNet: RoBERTa without token types, and with one table of T5's biases by distance for all its layers."""

from collections.abc import Mapping
from typing import Any

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.derived import DISTANCE_BUCKETS
from mtf_bert.config.variable_names import RELATIVE_BIAS
from mtf_bert.families.family import read_key
from mtf_bert.families.naming import ATTENTION
from mtf_bert.families.roberta import Roberta
from mtf_bert.messages import UserError


class MPNet(Roberta):
    model_type, class_name, prefix = "mpnet", "MPNet", "mpnet."
    implied = {"position_signal": "both", "type_vocab_size": 0, "position_offset": 2}
    other_keys = ("relative_attention_num_buckets",)
    tables = {**Roberta.tables, RELATIVE_BIAS: "encoder.relative_attention_bias.weight"}
    encoder = {
        **Roberta.encoder,
        **{ATTENTION + x: f"encoder.layer.{{}}.attention.attn.{x[0]}" for x in ("query", "key", "value", "output")},
        ATTENTION + "layer_norm": "encoder.layer.{}.attention.LayerNorm",
    }

    def claims(self, config: BertConfig, has_discriminator: bool) -> bool:
        return config.position_signal == "both"

    def to_config(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        if read_key(keys, "relative_attention_num_buckets", DISTANCE_BUCKETS) != DISTANCE_BUCKETS:
            raise UserError(f"mtf-bert builds MPNet only with a relative_attention_num_buckets of {DISTANCE_BUCKETS}.")
        return super().to_config({**keys, "pad_token_id": 1})  # which `transformers` takes it to be, whatever it is
