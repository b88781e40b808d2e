"""RoBERTa and its twins: BERT's blocks, with positions that start after the id of the padding token."""

from collections.abc import Mapping
from typing import Any

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.variable_names import TRANSFORM
from mtf_bert.families.family import TWO_LAYER_CLASSIFIER, Family, read_key


class Roberta(Family):
    model_type, class_name, prefix = "roberta", "Roberta", "roberta."
    word_bias, decoder = "lm_head.bias", "lm_head.decoder"
    outside = {TRANSFORM + "dense": "lm_head.dense", TRANSFORM + "layer_norm": "lm_head.layer_norm"}
    head_layers, classifier_pooler = TWO_LAYER_CLASSIFIER, "classifier.dense"
    free = ("position_offset", "transform_activation")

    def claims(self, config: BertConfig, has_discriminator: bool) -> bool:
        return config.position_offset > 0

    def to_config(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        """Its max_position_embeddings counts the rows of the table, and ours the tokens that fit."""
        offset = read_key(keys, "pad_token_id", 1, at_least=0) + 1
        rows = read_key(keys, "max_position_embeddings", 512, above=offset)
        own = {"position_offset": offset, "max_position_embeddings": rows - offset}
        return super().to_config(keys) | own | {"transform_activation": "gelu"}

    def to_keys(self, config: BertConfig) -> dict[str, Any]:
        rows = config.position_offset + config.max_position_embeddings
        return super().to_keys(config) | {"max_position_embeddings": rows, "pad_token_id": config.position_offset - 1}

    def refused(self, config: BertConfig) -> list[str]:
        is_gelu = (config.transform_activation or config.feedforward_intermediate_act) == "gelu"
        refused = super().refused(config)
        if not config.position_offset:
            refused.append("position_offset")
        if not is_gelu:
            refused.append("transform_activation")
        return refused


class XlmRoberta(Roberta):
    model_type, class_name = "xlm-roberta", "XLMRoberta"


class Camembert(Roberta):
    model_type, class_name = "camembert", "Camembert"
