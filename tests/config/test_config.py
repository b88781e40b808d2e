import json
from pathlib import Path

import pytest

from mtf_bert import BertConfig, UserError
from mtf_bert.config.declare import make_settings
from mtf_bert.config.presets import PRESETS
from mtf_bert.objectives.registry import ALL_PRETRAIN_SETTINGS
from mtf_bert.plain.weights import check_size

GOOGLE = {
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "intermediate_size": 96,
    "vocab_size": 99,
}


def test_three_spellings_give_one_config():
    upstream = BertConfig(99, 64, num_blocks=3, attention_num_heads=4, feedforward_intermediate_size=96)
    google = GOOGLE | {"directionality": "bidi", "pooler_type": "first_token_transform"}
    hugging_face = GOOGLE | {
        "model_type": "bert",
        "architectures": ["BertModel"],
        "_name_or_path": "x",
        "dtype": "float32",
    }
    assert BertConfig.from_dict(google) == BertConfig.from_dict(hugging_face) == upstream
    assert BertConfig.from_dict(json.loads(upstream.to_json_string())) == upstream
    assert (upstream.hidden_size, upstream.head_size) == (64, 16)
    assert BertConfig(hidden_act="gelu_new").feedforward_intermediate_act == "gelu_tanh"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"hiden_size": 8}, "Did you mean 'hidden_size'"),
        ({"hidden_size": 100}, "100 does not divide into 12 heads"),
        ({"hidden_size": 24, "d_model": 48}, "same setting"),
        ({"num_hidden_layers": 1.5}, "whole number"),
        ({"num_hidden_layers": True}, "whole number"),
        ({"hidden_dropout_prob": 1}, "below 1"),
        ({"hidden_act": "mish"}, "one of gelu"),
        ({"model_type": "roberta"}, "roberta"),
        ({"position_embedding_type": "relative_key"}, "relative_key"),
        ({"hidden_size": 786432, "num_hidden_layers": 1000}, "past the limit"),
        ({"vocab_size": 1 << 24, "embedding_size": 1 << 20}, "past the limit"),
        ({"block_layers": ["attention"] * 17}, "raise num_blocks"),
    ],
)
def test_bad_configs(keys, message):
    with pytest.raises(UserError, match=message):
        check_size(BertConfig(**keys), "config.json")


def test_presets_are_valid():
    assert {BertConfig.preset(name).head_size for name in PRESETS} == {16, 32, 64}
    assert BertConfig.preset("base") == BertConfig(type_vocab_size=2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_files_as_windows_saves_them(encoding):
    Path("c.json").write_text(json.dumps(GOOGLE, indent=1), encoding, newline="\r\n")
    assert BertConfig.from_json_file("c.json") == BertConfig(**GOOGLE)


def test_flags_win_over_yaml():
    Path("run.yaml").write_text(
        "learning-rate: 1e-4\nseed: 010\nnum_train_steps: 5\nnext_sentence: no\nlayout: ~\ncorpus: [a, b]"
    )
    settings = make_settings(ALL_PRETRAIN_SETTINGS, {"config": "run.yaml", "num_train_steps": "7"})
    assert (settings.learning_rate, settings.seed, settings.num_train_steps) == (1e-4, 10, 7)
    assert (settings.next_sentence, settings.layout, len(settings.corpus)) == (False, None, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sed: 1", "Did you mean 'seed'"),
        ("seed: 1\nseed: 2", "twice"),
        ("seed: !!python/object/apply:os.getpid []", "whole number"),
        ("seed: " + "[" * 5000, "nested"),
        ("- seed", "names and values"),
        ("a: b: c", "line 1"),
        ("learning_rate: nan", "a number"),
    ],
)
def test_bad_yaml(text, message):
    Path("run.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        make_settings(ALL_PRETRAIN_SETTINGS, {"config": "run.yaml"})
