"""ELECTRA, whose embeddings may be narrow. Our pooler is the first layer of its classifier."""

from typing import Any

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.variable_names import POOLER, TRANSFORM
from mtf_bert.families.family import BERT_ENCODER, TWO_LAYER_CLASSIFIER, Family


class ElectraFamily(Family):
    model_type, class_name, prefix = "electra", "Electra", "electra."
    word_bias, decoder = "generator_lm_head.bias", "generator_lm_head"
    implied, free, head_layers = {"pooler_activation": "gelu"}, ("embedding_size",), TWO_LAYER_CLASSIFIER
    other_keys = ("summary_activation", "summary_last_dropout", "summary_type", "summary_use_proj")
    defaults = {"num_attention_heads": 4}
    encoder = BERT_ENCODER | {"bert/embeddings/projection": "embeddings_project"}
    outside = {
        POOLER: "classifier.dense",
        TRANSFORM + "dense": "generator_predictions.dense",
        TRANSFORM + "layer_norm": "generator_predictions.LayerNorm",
        "discriminator/dense": "discriminator_predictions.dense",
        "discriminator/prediction": "discriminator_predictions.dense_prediction",
    }

    def claims(self, config: BertConfig, has_discriminator: bool) -> bool:
        return bool(config.embedding_size or config.pooler_activation == "gelu" or has_discriminator)

    def to_keys(self, config: BertConfig) -> dict[str, Any]:
        return super().to_keys(config) | {"embedding_size": config.embedding_size or config.d_model}
