"""An ONNX export gives what its model gives, through the same methods and without TensorFlow."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mtf_bert import UserError, load
from mtf_bert.cli.main import mtf_bert
from mtf_bert.config.heads import Head
from mtf_bert.config.mesh import LayoutSettings
from mtf_bert.config.variable_names import WORDS
from mtf_bert.families.stored import Stored
from mtf_bert.serving.encoder import Encoder
from mtf_bert.serving.engine import MeshEngine
from mtf_bert.tokenization.vocabulary import Vocabulary
from tests.support.models import DEBERTA, MODERN, QWEN, TOKENS, random_source, write_model

onnx, onnxruntime = map(pytest.importorskip, ("onnx", "onnxruntime"))

from mtf_bert.export.onnx_model import write_onnx  # noqa: E402

TEXTS = ["the cat sat on the mat , the cat sat", "mat", "", "on the [PAD] mat", "mat"]
HEADS = {
    "topic": Head("classification", ("a", "b", "c")),
    "words": Head("multilabel", ("a", "b")),
    "amount": Head("regression", ("score",)),
    "entities": Head("tagging", ("O", "B-x", "I-x")),
    "answers": Head("squad", ("start", "end"), 0.0),
}
MODELS = {
    "modernbert": MODERN | {"num_blocks": 2, "pooling": "first"},
    "bert": {},
    "modernbert_mean": MODERN,
    "deberta": DEBERTA | {"convolution_size": 3},
    "qwen": QWEN,
    "roberta": {"position_offset": 1, "type_vocab_size": 1},
    "mpnet": {"position_signal": "both", "position_offset": 1, "type_vocab_size": 0},
    "distilbert": {"type_vocab_size": 0, "pooler_activation": "relu"},
    "electra": {"embedding_size": 4, "pooler_activation": "gelu", "hidden_act": "gelu_tanh"},
    "megatron": {"residual_structure": "direct", "normalize_embeddings": False, "tie_word_embeddings": False},
    "rms_norm": {"use_bias": False, "block_layers": "feedforward,attention", "hidden_act": "relu"},
}


def assert_close(found, expected):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        found, expected = [found[key] for key in expected], list(expected.values())
    if isinstance(expected, list):
        for each in zip(found, expected, strict=True):
            assert_close(*each)
    else:
        assert found == (pytest.approx(expected, abs=1e-4) if isinstance(expected, float | np.ndarray) else expected)


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * bool(n)) for n, x in enumerate(MODELS)])
def test_every_method_and_head_matches_the_model(name):
    source = random_source(HEADS, **MODELS[name])
    Path("out").mkdir()
    write_onnx(source, "out", int8=False)
    pairs, masked = (
        [("the cat", text) for text in TEXTS[:2] if source.config.type_vocab_size != 1],
        ["the [MASK] sat [MASK]"],
    )
    with load("out") as exported, Encoder(source, MeshEngine(source, LayoutSettings()), None) as model:
        for path in Path("out").glob("*.onnx"):
            onnx.checker.check_model(path, full_check=True)
            assert {node.domain for node in onnx.load(path, load_external_data=False).graph.node} == {""}
        shutil.rmtree("out")
        for call in (
            lambda m: vars(m.encode(TEXTS)),
            lambda m: m.embed(TEXTS),
            lambda m: m.fill_mask(masked, 2),
            lambda m: m.rerank("the cat", TEXTS[:4], "amount") if pairs else [],
            *(lambda m, head=head: m.predict(pairs if head == "answers" else TEXTS, head) for head in HEADS),
        ):
            assert_close(call(exported), call(model))
    with pytest.raises(UserError, match="closed"):
        exported.embed(TEXTS)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx")
    write_model(folder / "model", {"topic": HEADS["topic"]}, num_blocks=2)
    assert mtf_bert(["export", str(folder / "model"), str(folder / "export"), "--to", "onnx"]) == 0
    return folder


def test_plain_onnx_runtime_opens_it_with_the_usual_names(classifier):
    tokenizer = pytest.importorskip("tokenizers").Tokenizer.from_file(str(classifier / "export/tokenizer.json"))
    ids = np.array([tokenizer.encode(TEXTS[0]).ids])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    (logits,) = onnxruntime.InferenceSession(classifier / "export/model.onnx").run(["logits"], inputs)
    (expected,) = load(classifier / "export").predict(TEXTS[:1])
    assert_allclose(np.exp(logits[0]) / np.exp(logits).sum(), list(expected["probabilities"].values()), atol=1e-6)


def test_a_batch_on_each_core_gives_the_same_results(classifier, monkeypatch):
    monkeypatch.setattr("mtf_bert.serving.onnx_engine.cores", lambda: 2)
    texts = [" ".join(np.random.default_rng(n).choice(["the", "cat", "sat", "mat"], n % 40)) for n in range(400)]
    with load(classifier / "export") as model:
        assert_close(model.predict(texts), [model.predict([text])[0] for text in texts])


def test_commands_run_it_without_tensorflow(classifier):
    program = (
        "import sys; from mtf_bert.cli.main import mtf_bert\n"
        "codes = [mtf_bert([name, sys.argv[1], '--input', 'texts.txt']) for name in ('predict', 'embed')]\n"
        "assert codes == [0, 0] and 'tensorflow' not in sys.modules"
    )
    Path("texts.txt").write_text("the cat\n")
    done = subprocess.run(
        [sys.executable, "-c", program, classifier / "export"], capture_output=True, text=True, check=True
    )
    assert [next(iter(json.loads(line))) for line in done.stdout.splitlines()] == ["label", "embedding"]


def test_int8_is_compared_on_the_users_texts(classifier, capsys):
    Path("texts.txt").write_text("\n".join(TEXTS))
    assert (
        mtf_bert(["export", str(classifier / "model"), "small", "--to=onnx", "--int8", "--check_file=texts.txt"]) == 0
    )
    out, err = capsys.readouterr()
    exact, found = (
        [list(x["probabilities"].values()) for x in load(each).predict(TEXTS)]
        for each in (classifier / "export", "small")
    )
    assert 1e-5 < np.abs(np.subtract(exact, found)).max() < 0.05
    assert "on 5 texts, the export differs" in out and "too few to show what int8 costs" in err


@pytest.mark.parametrize("is_tied", [True, False])
def test_int8_rounds_each_word_by_its_own_scale(is_tied):
    vocabulary = Vocabulary.of([*TOKENS, *(f"w{number}" for number in range(4000))])
    source = random_source(vocabulary=vocabulary, d_model=32, tie_word_embeddings=is_tied)
    table = source.tensors()[WORDS].read()
    table[-1] *= 1000  # one scale for the whole table would round all other words to nothing
    source.tensors()[WORDS] = Stored(table.shape, table.copy)
    states, logits, ids = [], [], np.array([[2, 10, 11, 4, 3]])
    for folder, int8 in (("exact", False), ("small", True)):
        Path(folder).mkdir()
        write_onnx(source, folder, int8)
        states.append(load(folder).encode(TEXTS[0]).sequence_output.ravel())
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0, "position": [[3]]}
        logits.append(onnxruntime.InferenceSession(f"{folder}/fill_mask.onnx").run(None, inputs)[0].ravel()[:-1])
    assert np.corrcoef(states)[0, 1] > 0.99 and np.corrcoef(logits)[0, 1] > 0.99
    assert Path("small/model.onnx_data").stat().st_size < 0.35 * Path("exact/model.onnx_data").stat().st_size


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("embed export --mesh_shape all:2", "Leave out --mesh_shape"),
        ("convert export other --to google", "can only be run"),
        ("export model other --int8", "Add --to onnx"),
        ("fill-mask export [MASK]", "has no fill_mask graph"),
    ],
)
def test_what_an_export_cannot_do_is_refused(classifier, monkeypatch, capsys, words, message):
    monkeypatch.chdir(classifier)
    assert mtf_bert(words.split()) == 1 and message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["model.onnx_data", "vocab.txt"])
def test_a_cut_or_missing_file_is_refused(classifier, name):
    path = Path(shutil.copytree(classifier / "export", "cut"), name)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match=f"{name} .*Copy it again"):
        load("cut")
    path.unlink()
    with pytest.raises(UserError, match=name):
        load("cut")


@pytest.mark.slow
@pytest.mark.parametrize("int8", [False, True])
def test_openvino_opens_it(int8):
    openvino = pytest.importorskip("openvino")
    Path("out").mkdir()
    write_onnx(random_source({"topic": HEADS["topic"]}, **MODELS["modernbert"]), "out", int8)
    inputs = {
        "input_ids": np.array([[2, 10, 11, 3], [2, 12, 3, 0]]),
        "attention_mask": np.array([[1] * 4, [1, 1, 1, 0]]),
    }
    found = openvino.Core().compile_model("out/model.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(inputs)[0]
    assert_allclose(found, onnxruntime.InferenceSession("out/model.onnx").run(None, inputs)[0], atol=1e-4)
