"""Megatron's BERT, which normalizes before each layer."""

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.families.family import BERT_ENCODER, Family
from mtf_bert.families.naming import ATTENTION, FEEDFORWARD


class MegatronBert(Family):
    model_type, class_name = "megatron-bert", "MegatronBert"
    implied = {"residual_structure": "direct", "normalize_embeddings": False}
    defaults = {"num_attention_heads": 16}
    encoder = BERT_ENCODER | {
        ATTENTION + "layer_norm": "encoder.layer.{}.attention.ln",
        FEEDFORWARD + "layer_norm": "encoder.layer.{}.ln",
        "bert/layer_norm": "encoder.ln",
    }

    def claims(self, config: BertConfig, has_discriminator: bool) -> bool:
        return config.residual_structure == "direct"
