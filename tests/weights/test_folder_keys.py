"""Each key of a model's folder is followed, harmless or named, and `convert` carries it back."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

from mtf_bert import Pretrained, UserError, load
from mtf_bert.commands.shipping import convert
from mtf_bert.config.heads import Head
from mtf_bert.weights.finding import open_source
from tests.support.models import MODERN, add_modules, change_json, remove_keys, write_model

SCORE = {"regression": Head("regression", ("score",))}
CLASSES = {"classification": Head("classification", ("a", "b", "c"))}
CONFIG, TOKENIZER = "model/config.json", "model/tokenizer_config.json"
ENCODER, OPTIONS = "model/sentence_bert_config.json", "model/config_sentence_transformers.json"
LONG = "the cat sat on the mat on the cat"


def and_converted():
    convert("model", "converted", to="huggingface")
    return "model", "converted"


def served(folder):
    """Loads a folder through its ONNX form, which needs no graph of TensorFlow."""
    pytest.importorskip("onnxruntime")
    from mtf_bert.export.onnx_model import write_onnx

    Path(f"{folder}_onnx").mkdir()
    write_onnx(open_source(folder), f"{folder}_onnx", False)
    return load(f"{folder}_onnx")


def scores(model, pairs):
    return [each["score"] for each in model.predict(pairs)]


def cross_encoder(**options):
    add_modules(write_model("model", SCORE), model_type="CrossEncoder", **options)
    change_json(ENCODER, transformer_task="sequence-classification")


def modular_reranker(**changes):
    add_modules(write_model("model", **changes), "Pooling", "Dense", model_type="CrossEncoder")
    dense = {"in_features": 8, "out_features": 1, "activation_function": "torch.nn.modules.linear.Identity"}
    change_json("model/2_Dense/config.json", **dense, module_output_name="scores")
    kernel = np.arange(8, dtype=np.float32)[None] - 3
    save_file({"linear.weight": kernel, "linear.bias": np.ones(1, np.float32)}, "model/2_Dense/model.safetensors")
    return kernel[0]


def test_a_rerankers_prompt_and_activation():
    prompts = {"prompts": {"ask": "on the ", "other": "mat "}, "default_prompt_name": "ask"}
    cross_encoder(**prompts, activation_fn="torch.nn.modules.activation.Sigmoid")
    logits = np.array(scores(served(write_model("plain", SCORE)), [("on the cat", "sat"), ("on the cat", "mat")]))
    for model in map(served, and_converted()):
        assert_allclose(scores(model, [("cat", "sat"), ("cat", "mat")]), 1 / (1 + np.exp(-logits)), atol=1e-6)
        ranked = model.rerank("cat", ["sat", "mat"])
        assert_allclose([each["score"] for each in ranked], 1 / (1 + np.exp(np.sort(-logits))), atol=1e-6)


@pytest.mark.parametrize("changes", [{}, MODERN], ids=["bert", "modernbert"])
def test_a_reranker_of_pooling_and_dense_modules(changes):
    kernel, pairs = modular_reranker(**changes), [("the cat", "sat on"), ("mat", "cat")]
    states = served(write_model("plain", **changes)).encode(pairs)
    expected = states.sequence_output.sum(1) / states.input_mask.sum(1)[:, None] @ kernel + 1
    for model in (*map(served, and_converted()), load("model")):
        assert_allclose(scores(model, pairs), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"max_seq_length": 7, "query_length": 4, "document_length": 9}, (5, 2, 7)),
        ({"query_length": 4}, (9, 2, 9)),
        ({"query_length": 4, "processing_kwargs": {"text": {"max_length": 6}}}, (4, 4, 4)),
        ({"processing_kwargs": {"text": {"max_length": 6}, "common": {"max_length": 5}}}, (3, 3, 3)),
        ({"max_seq_length": 5, "processing_kwargs": {"text": {"truncation": False}}}, (9, 9, 9)),
        ({"max_seq_length": 9, "tokenizer_args": {"model_max_length": 6}}, (4, 4, 4)),
    ],
)
def test_the_lengths_of_texts_queries_and_documents(keys, words):
    add_modules(write_model("model"), "Pooling")
    change_json(ENCODER, **keys)
    expected = served(write_model("plain")).embed([" ".join(LONG.split()[:count]) for count in words])
    for model in map(served, and_converted()):
        found = [model.embed(LONG, prompt_name=name)[0] for name in (None, "query", "document")]
        assert_allclose(found, expected, atol=1e-5)


def test_an_empty_query_prompt_is_not_replaced_by_the_default():
    add_modules(write_model("model"), "Pooling", prompts={"query": "", "ask": "the "}, default_prompt_name="ask")
    expected = served(write_model("plain")).embed(["cat", "the cat"])
    for model in map(served, and_converted()):
        assert_allclose([*model.embed("cat", prompt_name="query"), *model.embed("cat")], expected, atol=1e-5)


def test_an_encoder_in_a_folder_of_its_own():
    Path("model").mkdir()
    add_modules("model", "Pooling")
    change_json(f"{write_model('model/0_Transformer')}/sentence_bert_config.json", max_seq_length=7)
    listed = Path("model/modules.json")
    listed.write_text(listed.read_text().replace('"path": ""', '"path": "0_Transformer"'))
    assert Pretrained("model").tokenizer.max_seq_length == 7


@pytest.mark.parametrize(
    ("file", "keys", "texts", "feature", "expected"),
    [
        (TOKENIZER, {"truncation_side": "left", "model_max_length": 5}, [LONG], "input_ids", [2, 13, 10, 11, 3]),
        (TOKENIZER, {"split_special_tokens": True}, ["[SEP]"], "input_ids", [2, 6, 1, 7, 3]),
        (TOKENIZER, {"model_input_names": ["input_ids", "attention_mask"]}, ["cat", "sat"], "segment_ids", [0] * 5),
        (TOKENIZER, {"padding_side": "left"}, ["cat", "sat"], "segment_ids", [0, 0, 0, 1, 1]),
        (
            ENCODER,
            {"max_seq_length": 8, "processing_kwargs": {"text": {"truncation": "only_second"}}},
            ["the cat sat on", LONG],
            "input_ids",
            [2, 10, 11, 12, 13, 3, 10, 3],
        ),
    ],
)
def test_how_a_tokenizer_is_used_survives_every_format(file, keys, texts, feature, expected):
    cross_encoder()
    change_json(file, **keys)
    convert("model", "google", to="google")
    for folder in (*and_converted(), "google"):
        assert Pretrained(folder).tokenizer.row(*texts)[feature] == expected


def test_the_side_that_only_tokenizer_json_names():
    cut = {"direction": "Left", "max_length": 512, "strategy": "LongestFirst", "stride": 0}
    change_json(f"{write_model('model')}/tokenizer.json", truncation=cut)
    assert Pretrained("model", max_seq_length=5).tokenizer.row(LONG)["input_ids"] == [2, 13, 10, 11, 3]


@pytest.mark.parametrize(
    ("keys", "labels"),
    [
        ({"num_labels": 3, "id2label": {"0": "x", "1": "y"}}, ("LABEL_0", "LABEL_1", "LABEL_2")),
        ({"num_labels": 2}, ("a", "b", "c")),
    ],
)
def test_num_labels_beside_an_id2label_of_another_size(keys, labels):
    write_model("model", CLASSES)
    change_json(CONFIG, **keys)
    for folder in and_converted():
        assert open_source(folder).head()[1].labels == labels


def test_sizes_under_their_other_names():
    change_json(f"{write_model('modern', num_blocks=2, **MODERN)}/config.json", sliding_window=5)
    assert open_source("modern").config.attention_window == 5
    write_model("model", type_vocab_size=0, pooler_activation="relu")
    change_json(CONFIG, num_attention_heads=4)
    assert [open_source(folder).config.attention_num_heads for folder in and_converted()] == [4, 4]


def test_a_decoder_without_a_bias():
    tensors = load_file(f"{write_model('model', **MODERN)}/model.safetensors")
    shutil.copytree("model", "zero")
    save_file(tensors | {"decoder.bias": 0 * tensors["decoder.bias"]}, "zero/model.safetensors")
    save_file({name: x for name, x in tensors.items() if name != "decoder.bias"}, "model/model.safetensors")
    change_json(CONFIG, decoder_bias=False)
    assert served("model").fill_mask("the [MASK]") == served("zero").fill_mask("the [MASK]")


@pytest.mark.parametrize("file", [CONFIG, TOKENIZER, OPTIONS, "model/2_Dense/config.json"])
def test_a_key_that_the_peers_ignore_too_is_named(file, capsys):
    modular_reranker()
    open_source("model")
    assert not capsys.readouterr().err
    change_json(file, novelty=3)
    assert open_source("model").heads and "novelty" in capsys.readouterr().err


def test_convert_keeps_the_keys_that_do_not_matter_here():
    write_model("model", CLASSES)
    keys = {"classifier_dropout": 0.3, "finetuning_task": "mine", "eos_token_id": 3}
    change_json(CONFIG, **keys, dtype="float16")
    and_converted()
    written = json.loads(Path("converted/config.json").read_text())
    assert written.items() >= keys.items() and "dtype" not in written


@pytest.mark.parametrize(
    ("file", "keys", "named"),
    [
        (CONFIG, {"is_causal": True}, "is_causal"),
        (CONFIG, {"per_layer_config": {"0": {"hidden_act": "relu"}}}, "per_layer_config"),
        (CONFIG, {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        (TOKENIZER, {"truncation_side": "middle"}, "truncation_side"),
        (ENCODER, {"query_expansion": {"strategy": "fixed", "length": 8}}, "query_expansion"),
        (ENCODER, {"transformer_task": "fill-mask"}, "fill-mask"),
        (ENCODER, {"modality_config": {"text": {"method": "forward", "method_output_name": "x"}}}, "modality_config"),
        (ENCODER, {"processing_kwargs": {"text": {"is_split_into_words": True}}}, "is_split_into_words"),
        (ENCODER, {"model_kwargs": {"variant": "other"}}, "variant"),
        (ENCODER, {"tokenizer_name_or_path": "other"}, "tokenizer_name_or_path"),
        (OPTIONS, {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("model/1_Pooling/config.json", {"novelty": 1}, "novelty"),
        ("model/2_Normalize/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
    ],
)
def test_an_embedder_that_we_cannot_match_is_refused_by_name(file, keys, named):
    add_modules(write_model("model"), "Pooling", "Normalize")
    change_json(file, **keys)
    with pytest.raises(UserError, match=named):
        open_source("model").required_embedder()


@pytest.mark.parametrize(
    ("file", "keys", "named"),
    [
        (OPTIONS, {"activation_fn": "torch.nn.modules.activation.SiLU"}, "SiLU"),
        (CONFIG, {"sbert_ce_default_activation_function": "mine.Sigmoid"}, "mine.Sigmoid"),
        (ENCODER, {"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special_tokens"),
    ],
)
def test_a_head_that_we_cannot_match_is_refused_by_name_and_its_encoder_still_opens(file, keys, named):
    cross_encoder()
    remove_keys(CONFIG, "sentence_transformers")
    change_json(file, **keys)
    source = open_source("model")
    with pytest.raises(UserError, match=named):
        source.head()


@pytest.mark.parametrize(("classes", "named"), [(["BertForMultipleChoice"], "MultipleChoice"), (None, "architectures")])
def test_a_head_of_another_class_is_not_said_to_be_absent(classes, named):
    write_model("model", SCORE)
    change_json(CONFIG, architectures=classes)
    with pytest.raises(UserError, match=named):
        open_source("model").head()


def test_a_list_of_tokens_that_other_code_reads():
    Path(write_model("model"), "tokenizer.json").unlink()
    change_json(TOKENIZER, tokenizer_class="KoBertTokenizer")
    with pytest.raises(UserError, match="KoBertTokenizer"):
        open_source("model")


@pytest.mark.parametrize("changes", [{}, MODERN], ids=["bert", "modernbert"])
def test_the_config_and_the_weights_must_have_as_many_blocks(changes):
    tensors = load_file(f"{write_model('model', num_blocks=3, **changes)}/model.safetensors")
    change_json(CONFIG, num_hidden_layers=4, layer_types=None)
    with pytest.raises(UserError, match="lacks bert/encoder/block_3"):
        convert("model", "converted", to="huggingface")
    change_json(CONFIG, num_hidden_layers=1)
    for left_out in ("nothing", ".1."):
        save_file({name: x for name, x in tensors.items() if left_out not in name}, "model/model.safetensors")
        with pytest.raises(UserError, match="has only 1 layers"):
            open_source("model")
