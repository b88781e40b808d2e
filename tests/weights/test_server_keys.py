"""A converted folder has each key that Text Embeddings Inference has no default for.

The lists are the required fields of its structs, in router/src/lib.rs and backends/candle/src/models.
"""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from mtf_bert.config.embedder import Embedder
from mtf_bert.config.heads import Head
from mtf_bert.families.rotary_family import ROTARY_BLOCK
from mtf_bert.weights.finding import open_source
from mtf_bert.weights.hugging_face.write_model import write_hugging_face
from tests.support.models import DEBERTA, MODERN, QWEN, random_source, write_model

ROUTER = "architectures model_type max_position_embeddings pad_token_id vocab_size"
SIZES = "hidden_size num_hidden_layers num_attention_heads intermediate_size initializer_range"
BERT = f"{SIZES} hidden_act hidden_dropout_prob layer_norm_eps"
MODERN_BERT = f"""
    {SIZES} hidden_activation initializer_cutoff_factor norm_eps norm_bias eos_token_id bos_token_id cls_token_id
    sep_token_id global_rope_theta attention_bias attention_dropout global_attn_every_n_layers local_attention
    local_rope_theta classifier_activation
"""
NOMIC = """
    prenorm rotary_emb_fraction qkv_proj_bias rotary_emb_base rotary_emb_interleaved mlp_fc1_bias mlp_fc2_bias n_embd
    n_head n_inner n_layer n_positions activation_function type_vocab_size layer_norm_epsilon
"""
LLAMA = f"{SIZES} num_key_value_heads hidden_act rms_norm_eps rope_theta"
FAMILIES = {
    "bert": ({}, f"{BERT} type_vocab_size"),
    "roberta": ({"position_offset": 1, "type_vocab_size": 1}, f"{BERT} type_vocab_size"),
    "distilbert": ({"type_vocab_size": 0, "pooler_activation": "relu"}, "dim n_layers n_heads hidden_dim activation"),
    "mpnet": (
        {"position_signal": "both", "position_offset": 2, "type_vocab_size": 0},
        f"{BERT} attention_probs_dropout_prob relative_attention_num_buckets",
    ),
    "modernbert": (MODERN, MODERN_BERT),
    "deberta-v2": (
        DEBERTA,
        f"{BERT} type_vocab_size relative_attention max_relative_positions position_biased_input pos_att_type",
    ),
    "gte": (
        ROTARY_BLOCK | {"block_biases": "not_widening", "family": "gte"},
        f"{BERT} type_vocab_size layer_norm_type position_embedding_type rope_theta",
    ),
    "nomic_bert": (ROTARY_BLOCK | {"block_biases": "none", "hidden_act": "silu", "family": "nomic_bert"}, NOMIC),
    "llama": (QWEN | {"family": "llama", "normalize_queries_keys": False}, LLAMA),
    "qwen3": (QWEN, f"{LLAMA} attention_bias use_sliding_window eos_token_id"),
}


def missing(file, names):
    keys = json.loads(Path(file).read_text())
    return [name for name in names.split() if keys.get(name) is None]


@pytest.mark.parametrize("family", FAMILIES)
def test_an_embedder(family):
    changes, required = FAMILIES[family]
    source = replace(random_source(**changes), embedder=Embedder())
    write_hugging_face(source, ".")
    assert open_source(".").config.position_signal == source.config.position_signal
    assert json.loads(Path("config.json").read_text())["model_type"] == family
    assert not missing("config.json", f"{ROUTER} {required}")
    assert not missing("1_Pooling/config.json", "pooling_mode_cls_token pooling_mode_mean_tokens")
    assert not missing("sentence_bert_config.json", "max_seq_length")


def test_a_modernbert_classifier_counts_its_labels():
    write_model("model", {"topic": Head("classification", ("a", "b", "c"))}, **MODERN)
    assert not missing("model/config.json", "id2label label2id")
    assert json.loads(Path("model/config.json").read_text())["num_labels"] == 3
