"""Folders of sentence-transformers: their modules in, on every engine, and out again."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import save_file

from mtf_bert import UserError, load
from mtf_bert.cli.main import mtf_bert
from mtf_bert.compat import tf2
from mtf_bert.config.embedder import POOLINGS
from mtf_bert.plain.weights import embedder_weights
from mtf_bert.weights.finding import open_source
from tests.support.models import change_json, write_model

TEXTS = ["the cat sat", "", "on the mat " * 9, "cat", "the cat sat"]
DRAW = np.random.default_rng(0)
KERNEL, BIAS, SCALE, SHIFT = (DRAW.normal(0, 0.3, shape).astype(np.float32) for shape in ((5, 48), 5, 5, 5))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has every pooling and every layer, and leaves its prompt out of the pooling."""
    folder = write_model(tmp_path_factory.mktemp("modules") / "model")
    kinds = ["Transformer", "Pooling", "Dense", "Dropout", "LayerNorm", "Normalize"]
    listed = [
        {"idx": n, "name": str(n), "path": f"{n}_{x}" * bool(n), "type": f"sentence_transformers.models.{x}"}
        for n, x in enumerate(kinds)
    ]
    for each in listed[1:]:
        (folder / each["path"]).mkdir()
    (folder / "modules.json").write_text(json.dumps(listed))
    change_json(folder / "sentence_bert_config.json", max_seq_length=16)
    change_json(folder / "config_sentence_transformers.json", prompts={"ask": "sat on "}, default_prompt_name="ask")
    change_json(
        folder / "1_Pooling/config.json", embedding_dimension=8, pooling_mode=POOLINGS[::-1], include_prompt=False
    )
    change_json(
        folder / "2_Dense/config.json",
        in_features=48,
        out_features=5,
        activation_function="torch.nn.modules.activation.Tanh",
    )
    change_json(folder / "3_Dropout/config.json", dropout=0.5)
    change_json(folder / "4_LayerNorm/config.json", dimension=5)
    save_file({"linear.weight": KERNEL, "linear.bias": BIAS}, folder / "2_Dense/model.safetensors")
    save_file({"norm.weight": SCALE, "norm.bias": SHIFT}, folder / "4_LayerNorm/model.safetensors")
    return folder


@pytest.fixture(scope="module")
def encoded(folder):
    with load(folder, max_seq_length=16) as model:
        return model.encode(["sat on " + text for text in TEXTS])


@pytest.fixture(scope="module")
def unscaled(encoded):
    def vector(states, length):
        x, ranks = states[3:length], np.arange(4, length + 1)
        pooled = [x[-1], ranks @ x / ranks.sum(), x.sum(0) / len(x) ** 0.5, x.mean(0), x.max(0), x[0]]
        y = np.tanh(KERNEL @ np.concatenate(pooled) + BIAS)
        return (y - y.mean()) / np.sqrt(y.var() + 1e-5) * SCALE + SHIFT

    return np.array(list(map(vector, encoded.sequence_output, encoded.input_mask.sum(1))))


def units(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def test_every_module_on_a_mesh(folder, unscaled, capsys):
    with load(folder, "b:2,m:2") as model:
        assert_allclose(model.embed(TEXTS), units(unscaled), atol=1e-5)
        assert_allclose(model.embed(TEXTS, "sat on ", normalize=False), unscaled, atol=1e-5)
        assert_allclose(model.embed(TEXTS, prompt_name="ask", dimensions=2), units(unscaled[:, :2]), atol=1e-5)
        assert model.embed([]).shape == (0, 5)
        for options, message in (({"prompt_name": "as"}, "Did you mean 'ask'"), ({"dimensions": 6}, "have 5")):
            with pytest.raises(UserError, match=message):
                model.embed(TEXTS, **options)
        with pytest.raises(UserError, match="is no reranker"):
            model.rerank("cat", TEXTS)
        model.encode([])
    assert "`embed`, not pooled_output" in capsys.readouterr().err


def test_exports_embed(folder, encoded, unscaled):
    pytest.importorskip("onnxruntime")
    assert mtf_bert(["export", str(folder), "saved"]) == mtf_bert(["export", str(folder), "onnx", "--to=onnx"]) == 0
    assert_allclose(load("onnx").embed(TEXTS), units(unscaled), atol=1e-5)
    inputs = {"input_ids": encoded.input_ids, "input_mask": encoded.input_mask, "segment_ids": 0 * encoded.input_ids}
    signatures = tf2.saved_model.load("saved").signatures
    assert_allclose(
        signatures["embed"](**inputs, prompt_length=np.full(5, 3, np.int32))["embedding"], units(unscaled), atol=1e-5
    )
    assert "pooled_output" in signatures["serving_default"](**inputs)


def test_convert_keeps_the_modules(folder):
    assert mtf_bert(["convert", str(folder), "again", "--to=huggingface"]) == 0
    before, after = open_source(str(folder)), open_source("again")
    assert after.embedder == before.embedder
    for name in embedder_weights(before.embedder, 8):
        assert np.array_equal(after.tensors()[name].read(), before.tensors()[name].read())


def test_the_older_form_of_pooling(folder):
    shutil.copytree(folder, "older")
    Path("older/modules.json").write_text(json.dumps(json.loads((folder / "modules.json").read_text())[:2]))
    Path("older/1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true, "pooling_mode_cls_token": true}')
    expected = replace(open_source(str(folder)).embedder, pooling=("cls", "mean"), layers=(), include_prompt=True)
    assert open_source("older").embedder == expected


def test_a_plain_encoder_streams_its_means_to_npy(monkeypatch):
    write_model("plain")
    monkeypatch.setattr("mtf_bert.commands.streams.MOST_INPUTS", 2)
    Path("texts.txt").write_text("\n".join(TEXTS))
    assert mtf_bert(["embed", "plain", "--input", "texts.txt", "--output", "out/vectors.npy"]) == 0
    states = load("plain").encode(TEXTS)
    assert_allclose(
        np.load("out/vectors.npy"), states.sequence_output.sum(1) / states.input_mask.sum(1)[:, None], atol=1e-5
    )


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("modules.json", "models.LayerNorm", "models.CNN", "the module 'CNN'"),
        ("modules.json", "sentence_transformers.models.Pooling", "mine.Pooling", "the module 'mine.Pooling'"),
        ("modules.json", "2_Dense", "../other", "no folder beside it"),
        ("1_Pooling/config.json", "weightedmean", "attention", "the pooling 'attention'"),
        ("2_Dense/config.json", "Tanh", "SiLU", "the activation 'SiLU'"),
        ("2_Dense/config.json", '"in_features"', '"use_residual": true, "in_features"', "use_residual"),
        ("2_Dense/config.json", '"out_features": 5', '"out_features": 4', r"no linear.weight of shape [4, 48]"),
    ],
)
def test_a_module_that_we_lack_is_refused_by_name_and_the_encoder_still_opens(folder, capsys, file, old, new, message):
    path = Path(shutil.copytree(folder, "odd"), file)
    path.write_text(path.read_text().replace(old, new))
    assert mtf_bert(["embed", "odd"]) == 1 and message in capsys.readouterr().err
    assert open_source("odd").tensors()


@pytest.mark.slow
def test_sentence_transformers_reads_both_folders_as_we_do(folder, unscaled):
    peer = pytest.importorskip("sentence_transformers").SentenceTransformer
    assert mtf_bert(["convert", str(folder), "again", "--to=huggingface"]) == 0
    for each in (str(folder), "again"):
        assert_allclose(peer(each).encode(TEXTS), units(unscaled), atol=1e-5)
