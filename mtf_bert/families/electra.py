"""ELECTRA, whose embeddings may be narrow. Our pooler is the first layer of its classifier."""

from typing import Any

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.shapes import POOLER
from mtf_bert.families.family import BERT_ENCODER, Family
from mtf_bert.families.naming import TRANSFORM


class Electra(Family):
    model_type, class_name, prefix, word_bias = "electra", "Electra", "electra.", "generator_lm_head.bias"
    implied, free, classifier = {"pooler_activation": "gelu"}, ("embedding_size",), "classifier.out_proj"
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
