"""A converted folder has each key that Text Embeddings Inference has no default for.

The lists are the required fields of its structs, in router/src/lib.rs and backends/candle/src/models.
"""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from mtf_bert.config.embedder import Embedder
from mtf_bert.config.heads import Head
from mtf_bert.weights.hugging_face.write_model import write_hugging_face
from tests.support.models import MODERN, random_source, write_model

ROUTER = "architectures model_type max_position_embeddings pad_token_id vocab_size"
SIZES = "hidden_size num_hidden_layers num_attention_heads intermediate_size initializer_range"
BERT = f"{SIZES} hidden_act hidden_dropout_prob layer_norm_eps"
MODERN_BERT = f"""
    {SIZES} hidden_activation initializer_cutoff_factor norm_eps norm_bias eos_token_id bos_token_id cls_token_id
    sep_token_id global_rope_theta attention_bias attention_dropout global_attn_every_n_layers local_attention
    local_rope_theta classifier_activation
"""
FAMILIES = {
    "bert": ({}, f"{BERT} type_vocab_size"),
    "roberta": ({"position_offset": 1, "type_vocab_size": 1}, f"{BERT} type_vocab_size"),
    "distilbert": ({"type_vocab_size": 0, "pooler_activation": "relu"}, "dim n_layers n_heads hidden_dim activation"),
    "mpnet": (
        {"position_signal": "both", "position_offset": 2, "type_vocab_size": 0},
        f"{BERT} attention_probs_dropout_prob relative_attention_num_buckets",
    ),
    "modernbert": (MODERN, MODERN_BERT),
}


def missing(file, names):
    keys = json.loads(Path(file).read_text())
    return [name for name in names.split() if keys.get(name) is None]


@pytest.mark.parametrize("family", FAMILIES)
def test_an_embedder(family):
    changes, required = FAMILIES[family]
    write_hugging_face(replace(random_source(**changes), embedder=Embedder()), ".")
    assert json.loads(Path("config.json").read_text())["model_type"] == family
    assert not missing("config.json", f"{ROUTER} {required}")
    assert not missing("1_Pooling/config.json", "pooling_mode_cls_token pooling_mode_mean_tokens")
    assert not missing("sentence_bert_config.json", "max_seq_length")


def test_a_modernbert_classifier_counts_its_labels():
    write_model("model", {"topic": Head("classification", ("a", "b", "c"))}, **MODERN)
    assert not missing("model/config.json", "id2label label2id")
    assert json.loads(Path("model/config.json").read_text())["num_labels"] == 3
