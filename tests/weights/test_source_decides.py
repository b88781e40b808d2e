"""A source's own tokenizer, trained length and tied weights decide, wherever it goes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

from mtf_bert import UserError, finetune, load, pretrain
from mtf_bert.commands.shipping import convert
from mtf_bert.config.heads import Head
from mtf_bert.data.tfrecord import read_examples
from mtf_bert.weights.finding import open_source
from tests.support.models import TOKENS, change_json, write_model

MARKED, IDS = "the [unused1] cat", [2, 10, 5, 11, 3]
HEADS = {"classification": Head("classification", ("a", "b"))}


def ids_of(name, text=MARKED):
    return open_source(name).vocabulary.tokenizer().encode(text).ids


DECLARATIONS = [
    ("tokenizer_config.json", {"extra_special_tokens": ["[unused1]"]}),
    ("tokenizer_config.json", {"additional_special_tokens": ["[unused1]"]}),
    ("tokenizer_config.json", {"added_tokens_decoder": {"5": {"content": "[unused1]", "special": True}}}),
    ("special_tokens_map.json", {"additional_special_tokens": [{"content": "[unused1]"}]}),
    ("tokenizer.json", {"added_tokens": [{"id": 5, "content": "[unused1]", "special": True}]}),
]


@pytest.mark.parametrize(("file", "keys"), DECLARATIONS)
def test_a_marker_token_stays_one_token_through_every_format(file, keys):
    write_model("model")
    assert ids_of("model") == [2, 10, 6, 8, 9, 7, 11, 3] and open_source("model").vocabulary.own is None
    change_json(f"model/{file}", **keys)
    convert("model", "google", to="google")
    convert("google", "face", to="huggingface")
    assert ids_of("model") == ids_of("google") == ids_of("face") == IDS


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [{"extra_special_tokens": ["[unused1]"]}, {"tokenize_chinese_chars": False}, {"do_lower_case": False}]
)
def test_transformers_gives_the_same_ids_before_and_after_convert(keys):
    peer, text = pytest.importorskip("transformers").AutoTokenizer, "The [unused1] cat北京 [MASK]"
    change_json(f"{write_model('model')}/tokenizer_config.json", **keys)
    convert("model", "face", to="huggingface")
    assert (
        ids_of("model", text) == peer.from_pretrained("model").encode(text) == peer.from_pretrained("face").encode(text)
    )


def test_a_run_and_its_records_keep_the_sources_tokenizer():
    change_json(f"{write_model('model')}/tokenizer_config.json", extra_special_tokens=["[unused1]"])
    Path("text.txt").write_text(f"{MARKED} [MASK]\n\n" * 20)
    settings = {"corpus": "text.txt", "output_dir": "run", "train_batch_size": 2, "pack": False, "mode": "train"}
    settings["held_out_fraction"] = 0
    pretrain(init_checkpoint="model", vocab_file="model/vocab.txt", num_train_steps=1, next_sentence=False, **settings)
    shutil.rmtree("model")
    assert ids_of("run") == IDS and json.loads(Path("run/run.json").read_text())["format_version"] == 4
    assert next(read_examples(str(min(Path("run/records").glob("train*.tfrecord")))))["token_ids"] == [
        *IDS[1:-1],
        6,
        1,
        7,
    ]
    assert pretrain(num_train_steps=2, **settings).step == 2


def test_a_blank_line_in_a_sources_vocabulary_takes_an_id():
    Path(write_model("model"), "tokenizer.json").unlink()
    Path("model/vocab.txt").write_text("\n".join([TOKENS[0], "", *TOKENS[1:-1]]))
    assert ids_of("model", "the cat") == [3, 11, 12, 4]
    assert load("model", vocab_file="model/vocab.txt").encode("cat").input_ids.tolist() == [[3, 12, 4]]


def test_a_tied_table_that_is_stored_only_as_the_decoders():
    shutil.copytree(write_model("model"), "decoder")
    tensors = load_file("model/model.safetensors")
    tensors["cls.predictions.decoder.weight"] = tensors.pop("bert.embeddings.word_embeddings.weight")
    tensors["cls.predictions.decoder.bias"] = tensors.pop("cls.predictions.bias")
    save_file(tensors, "decoder/model.safetensors")
    convert("decoder", "face", to="huggingface")
    written = load_file("face/model.safetensors")
    for name, values in load_file("model/model.safetensors").items():
        assert_array_equal(written[name], values)


def test_the_trained_length_survives_convert():
    Path("train.csv").write_text("text,label\n" + "the cat sat on the mat on the mat,a\ncat,b\n" * 4)
    source = write_model("model", HEADS)
    run = finetune(
        init_checkpoint=source, train_file="train.csv", max_seq_length=8, num_train_steps=1, output_dir="run"
    )
    convert(run.output_dir, "google", to="google")
    convert("google", "face", to="huggingface")
    assert json.loads(Path("face/tokenizer_config.json").read_text())["model_max_length"] == 8
    long, cut = "the cat sat on the mat on the mat", "the cat sat on the mat"
    expected = load("run").predict(cut)[0]["score"]
    assert_allclose(load("face").predict(long)[0]["score"], expected, atol=1e-6)
    scored = finetune(init_checkpoint="face", predict_file="train.csv", output_dir="scored")
    assert_allclose(scored.predictions[0]["score"], expected, atol=1e-6)


def test_a_loaded_model_stands_alone():
    expected = load(write_model("first", HEADS)).predict("the cat")
    replaced, removed = load(write_model("replaced", HEADS)), load(write_model("removed", HEADS))
    replaced.encode("the cat")
    Path("replaced/model.safetensors").write_bytes(
        Path(write_model("other", HEADS, 1), "model.safetensors").read_bytes()
    )
    shutil.rmtree("removed")
    assert replaced.predict("the cat") == removed.predict("the cat") == expected != load("other").predict("the cat")


def test_sizes_that_an_axis_does_not_divide(inputs):
    with pytest.raises(UserError, match=r"max_seq_length is 64, which does not divide.*63 or 66"):
        load(write_model("model"), "s:3", "seq:s")
    with pytest.raises(UserError, match="the generator's hidden size is 10, which does not divide"):
        pretrain(**inputs, objective="electra", generator_hidden_size=0.3, mesh_shape="h:4", layout="hidden:h")


@pytest.mark.parametrize("file", ["tokenizer_config.json", "special_tokens_map.json"])
@pytest.mark.parametrize("has_rules", [True, False])
def test_renamed_special_tokens(file, has_rules):
    write_model("model")
    if not has_rules:
        Path("model/tokenizer.json").unlink()
        Path("model/vocab.txt").write_text("\n".join(["<pad>", "<unk>", "<s>", "</s>", "<mask>", *TOKENS[5:]]))
        change_json(f"model/{file}", sep_token="</s>")
    change_json(f"model/{file}", cls_token="[unused1]", unk_token="mat", mask_token={"content": "on"})
    convert("model", "face", to="huggingface")
    for name in ("model", "face"):
        assert ids_of(name, "cat dog") == [5, 11, 14, 3] and open_source(name).vocabulary.mask_id == 13


def test_a_decoder_that_differs_from_the_table_is_kept():
    tensors = load_file(f"{write_model('model')}/model.safetensors")
    own = {"weight": 0 * tensors["bert.embeddings.word_embeddings.weight"], "bias": np.eye(15, dtype="f")[12]}
    save_file(tensors | {f"cls.predictions.decoder.{name}": x for name, x in own.items()}, "model/model.safetensors")
    convert("model", "face", to="huggingface")
    assert load("face").fill_mask("[MASK]", 1) == [[[{"token": "sat", "score": pytest.approx(np.e / (np.e + 14))}]]]
