"""DistilBERT, which has no token types. Our pooler is the first layer of its classifier."""

from collections.abc import Mapping
from typing import Any

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.variable_names import POOLER, TRANSFORM
from mtf_bert.families.family import Family
from mtf_bert.families.naming import ATTENTION, FEEDFORWARD


class DistilBert(Family):
    model_type, class_name, prefix = "distilbert", "DistilBert", "distilbert."
    word_bias, decoder = "vocab_projector.bias", "vocab_projector"
    implied = {"pooler_activation": "relu", "type_vocab_size": 0, "layer_norm_eps": 1e-12}
    renamed = {
        "dim": "hidden_size",
        "n_layers": "num_hidden_layers",
        "n_heads": "num_attention_heads",
        "hidden_dim": "intermediate_size",
        "activation": "hidden_act",
        "dropout": "hidden_dropout_prob",
        "attention_dropout": "attention_probs_dropout_prob",
    }
    other_keys = ("qa_dropout", "seq_classif_dropout", "sinusoidal_pos_embds", "tie_weights_")
    encoder = {
        "bert/embeddings/layer_norm": "embeddings.LayerNorm",
        **{ATTENTION + name: f"transformer.layer.{{}}.attention.{name[0]}_lin" for name in ("query", "key", "value")},
        ATTENTION + "output": "transformer.layer.{}.attention.out_lin",
        ATTENTION + "layer_norm": "transformer.layer.{}.sa_layer_norm",
        FEEDFORWARD + "intermediate": "transformer.layer.{}.ffn.lin1",
        FEEDFORWARD + "output": "transformer.layer.{}.ffn.lin2",
        FEEDFORWARD + "layer_norm": "transformer.layer.{}.output_layer_norm",
    }
    outside = {
        POOLER: "pre_classifier",
        TRANSFORM + "dense": "vocab_transform",
        TRANSFORM + "layer_norm": "vocab_layer_norm",
    }

    def claims(self, config: BertConfig, has_discriminator: bool) -> bool:
        return not config.type_vocab_size

    def to_config(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        """As in `transformers`, BERT's names for three of its sizes overrule its own."""
        sizes = {key: keys.get(self.renamed[key]) for key in ("dim", "n_layers", "n_heads")}
        return super().to_config({**keys, **{key: size for key, size in sizes.items() if size is not None}})
