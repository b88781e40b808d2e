"""A family's config.json is read as `transformers` reads it, or is refused under the name of its own key."""

import pytest

from mtf_bert import BertConfig, UserError
from mtf_bert.families.registry import config_of, read_config
from mtf_bert.weights.finding import open_source
from tests.support.models import MODERN, change_json, write_model

GLOBAL, LOCAL = "full_attention", "sliding_attention"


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
