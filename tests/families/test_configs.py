"""A family's config.json is read as `transformers` reads it, or is refused under the name of its own key."""

import pytest

from mtf_bert import BertConfig, UserError
from mtf_bert.config.heads import Head
from mtf_bert.families.registry import config_of, read_config
from mtf_bert.weights.finding import open_source
from tests.support.models import MODERN, add_modules, change_json, write_model

GLOBAL, LOCAL = "full_attention", "sliding_attention"
RELEASED_DEBERTA = {"relative_attention": True, "share_att_key": True, "position_biased_input": False}
RELEASED_DEBERTA |= {"norm_rel_ebd": "layer_norm", "pos_att_type": "p2c|c2p", "position_buckets": 256}


def read(model_type, **keys):
    return config_of({"model_type": model_type, **keys}, "mine.json")[1]


@pytest.mark.parametrize(
    ("keys", "changes"),
    [
        ({"position_embedding_type": "sans_pos"}, {}),  # as mmBERT has it
        ({"global_attn_every_n_layers": 3.0, "local_attention": "128", "norm_bias": "false"}, {}),
        ({"rope_scaling": {"rope_type": "default"}}, {}),
        ({"layer_types": [GLOBAL, LOCAL, LOCAL] * 7 + [GLOBAL]}, {}),
        ({"global_attn_every_n_layers": 1, "local_attention": -1}, {"attention_pattern": "global"}),
        ({"local_rope_theta": None}, {"local_rope_theta": None}),
        ({"rope_parameters": {LOCAL: {"rope_theta": 9}}, "local_rope_theta": 5}, {"local_rope_theta": 9}),
        ({"classifier_activation": "gelu_new"}, {"transform_activation": "gelu_tanh"}),
    ],
)
def test_modernberts_spellings(keys, changes):
    expected = BertConfig.preset("modern_base", vocab_size=50368, **changes)
    assert read("modernbert", classifier_pooling="mean", **keys) == expected


@pytest.mark.parametrize(
    ("model_type", "keys", "message"),
    [
        ("modernbert", {"classifier_pooling": "max"}, "classifier_pooling must be one of cls, mean"),
        ("modernbert", {"local_attention": 0}, "local_attention must be at least 2"),
        ("modernbert", {"global_attn_every_n_layers": -3}, "global_attn_every_n_layers must be at least 1"),
        ("modernbert", {"layer_types": [LOCAL, GLOBAL]}, "layer_types lists 2 layers"),
        ("modernbert", {"layer_types": ["chunked_attention"] * 22}, "layer_types must be one of full_attention"),
        ("modernbert", {"global_rope_theta": 0}, "global_rope_theta must be above 1"),
        ("modernbert", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 9}}, "rope_parameters must give"),
        ("modernbert", {"rope_parameters": {GLOBAL: {"type": "linear", "factor": 2}}}, "this ModernBERT scales"),
        ("modernbert", {"rope_scaling": {"rope_type": "yarn"}}, "this ModernBERT scales"),
        ("modernbert", {"classifier_activation": "mish"}, "classifier_activation must be one of"),
        ("modernbert", {"attention_dropout": "n/a"}, "attention_dropout must be a number"),
        ("qwen3", {"rope_scaling": {"rope_type": "yarn"}}, "its rotary positions are scaled by yarn, with no factor"),
        ("qwen3", {"attention_bias": True}, "the config: attention_bias is True.* needs a new layer"),
        ("deberta-v2", RELEASED_DEBERTA | {"conv_groups": 2}, "the config: conv_groups is 2"),
        ("distilbert", {"n_layers": 0}, "n_layers must be at least 1"),
        ("roberta", {"pad_token_id": -1}, "pad_token_id must be at least 0"),
        ("roberta", {"max_position_embeddings": 0}, "max_position_embeddings must be above 2"),
    ],
)
def test_an_error_names_the_file_and_its_own_key(model_type, keys, message):
    with pytest.raises(UserError, match=rf"^mine\.json: {message}"):
        read(model_type, **keys)


def test_bert_config_says_how_to_read_another_familys_file():
    change_json("config.json", model_type="roberta")
    with pytest.raises(UserError, match="as bert_config_file"):
        BertConfig.from_json_file("config.json")
    assert read_config("config.json")[0].position_offset == 2


@pytest.mark.parametrize("changes", [MODERN, {"position_offset": 2}, {}], ids=["modernbert", "roberta", "bert"])
def test_a_config_with_fewer_layers_than_the_weights(changes):
    write_model("face", num_blocks=3, **changes)
    change_json("face/config.json", num_hidden_layers=2)
    with pytest.raises(UserError, match=r"holds .*layers?\.2\..*only 2 layers"):
        open_source("face")


def test_activations_beside_the_blocks_are_read_as_transformers_has_them():
    assert read("deberta-v2", **RELEASED_DEBERTA, pooler_hidden_act="gelu_new").pooler_activation == "gelu_tanh"
    assert read("gte", hidden_act="relu").transform_activation == "gelu"


def test_no_path_in_a_config_is_carried_into_a_converted_model():
    change_json(f"{write_model('model')}/config.json", name_or_path="mine/m", cache_dir="/home/me", top_k=3)
    carried = open_source("model").carried_keys
    assert carried["top_k"] == 3 and not carried.keys() & {"name_or_path", "cache_dir"}


def test_an_embedder_that_names_a_tagger_of_one_label_is_an_embedder():
    source = open_source(add_modules(write_model("model", {"sparse": Head("tagging", ("LABEL_0",))}), "Pooling"))
    assert source.embedder and not source.heads
