"""Other tools open an ONNX export as it is, and give the results of the model on a mesh.

`make test-tools` installs Optimum and transformers.js in the virtual environment. $MTF_BERT_TOOLS names another place.
"""

import functools
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from mtf_bert import load
from mtf_bert.config.embedder import NORMALIZE, Embedder, VectorLayer
from mtf_bert.config.heads import Head
from mtf_bert.families.stored import Stored
from mtf_bert.plain.weights import embedder_weights
from mtf_bert.weights.finding import open_source
from mtf_bert.weights.hugging_face.write_model import write_hugging_face
from tests.support.models import MODERN, random_source
from tests.support.tokenizers import byte_level

pytest.importorskip("onnxruntime")

from mtf_bert.export.onnx_model import write_onnx

TOOLS, PROGRAMS = Path(os.environ.get("MTF_BERT_TOOLS", sys.prefix)), Path(__file__).parent / "tools"
QUERY = "the cat sat"
TEXTS = ["The cat sat on the mat, in Oslo.", "mat", "Bergen is wet, and what a dull, slow film this is!"]
TOO_LONG = "the cat sat on the mat " * 100
MEAN = Embedder(layers=(NORMALIZE,))


def with_dense_layer():
    embedder = Embedder(("cls",), (VectorLayer("dense", 6, "tanh"), NORMALIZE), include_prompt=False)
    source, draw = random_source(), np.random.default_rng(1)
    for name, weight in embedder_weights(embedder, source.config.d_model).items():
        source.tensors()[name] = Stored(weight.shape, draw.normal(0, 0.5, weight.shape).astype(np.float32).copy)
    return replace(source, embedder=embedder)


SMALL = {
    "bert": lambda: replace(random_source(), embedder=MEAN),
    "modernbert": lambda: replace(random_source(vocabulary=byte_level(), **MODERN), embedder=MEAN),
    "dense": with_dense_layer,
    "pairs": lambda: random_source({"score": Head("reranking", ("score",), is_pair=True)}),
    "roberta": lambda: random_source(
        {"topic": Head("classification", ("a", "b", "c"))}, 0, byte_level(), position_offset=1, type_vocab_size=1
    ),
}
MINI_LM, MS_MARCO = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
SST_2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
KINDS = {"pairs": "reranker", MS_MARCO: "reranker", "roberta": "classifier", SST_2: "classifier"}


def our_results(model, kind, texts):
    if kind == "embedder":
        return model.embed(texts)
    if kind == "reranker":
        return [each["score"] for each in sorted(model.rerank(QUERY, texts), key=lambda each: each["index"])]
    return [[score for _, score in sorted(each["probabilities"].items())] for each in model.predict(texts)]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Gives a model's job for a tool, and our own results of it."""

    @functools.cache
    def export(name):
        source, folder, kind = name, str(tmp_path_factory.mktemp("onnx")), KINDS.get(name, "embedder")
        if name in SMALL:
            write_hugging_face(SMALL[name](), source := str(tmp_path_factory.mktemp("model")))
        write_onnx(open_source(source), folder, False)
        job = {"folder": folder, "kind": kind, "texts": [*TEXTS, TOO_LONG], "query": QUERY}
        with load(source) as model:
            return job, our_results(model, kind, job["texts"])

    return export


def assert_same(found, expected):
    assert np.shape(found) == np.shape(expected)
    difference = np.abs(np.subtract(found, expected)).max()
    print(f"The largest difference is {difference:.1e}.")
    assert difference < 1e-4


def results_of(command, job, **options):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "ORT_DISABLE_TELEMETRY": "1"}
    done = subprocess.run([*command, json.dumps(job)], capture_output=True, text=True, env=offline, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    "name", ["dense", "pairs", *(pytest.param(x, marks=pytest.mark.slow) for x in ("modernbert", MINI_LM, MS_MARCO))]
)
def test_fastembed(name, exported):
    fastembed = pytest.importorskip("fastembed", reason="needs fastembed, from the dev extra")
    from fastembed.common.model_description import ModelSource, PoolingType
    from fastembed.rerank.cross_encoder import TextCrossEncoder

    job, expected = exported(name)
    label = f"ours/{Path(name).name}"
    where = {"sources": ModelSource(hf=label), "model_file": "model.onnx", "additional_files": ["model.onnx_data"]}
    local = {"specific_model_path": job["folder"], "cache_dir": "cache", "local_files_only": True}
    if job["kind"] == "embedder":
        fastembed.TextEmbedding.add_custom_model(label, PoolingType.DISABLED, False, dim=expected.shape[1], **where)
        found = fastembed.TextEmbedding(label, **local).embed(job["texts"])
    else:
        TextCrossEncoder.add_custom_model(label, **where)
        found = TextCrossEncoder(label, **local).rerank(QUERY, job["texts"])
    assert_same(list(found), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tool", "name"),
    [
        *(("optimum", name) for name in ("modernbert", "roberta", MINI_LM, MS_MARCO, SST_2)),
        *(("sentence-transformers", name) for name in ("dense", "modernbert", MINI_LM, MS_MARCO)),
    ],
)
def test_optimum_and_sentence_transformers(tool, name, exported):
    if not (python := TOOLS / "optimum/bin/python").exists():
        pytest.skip("needs Optimum, which `make test-tools` installs")
    job, expected = exported(name)
    assert_same(results_of([python, PROGRAMS / "with_optimum.py", tool], job), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "modernbert", "roberta", MINI_LM, MS_MARCO, SST_2])
def test_transformers_js(name, exported):
    if not (shutil.which("node") and (TOOLS / "javascript/node_modules").exists()):
        pytest.skip("needs Node.js and transformers.js, which `make test-tools` installs")
    job, expected = exported(name)
    command = ["node", "--input-type=module", "--eval", (PROGRAMS / "with_transformers_js.mjs").read_text()]
    found = results_of(command, job | {"texts": TEXTS}, cwd=TOOLS / "javascript")
    assert_same(found, expected[: len(TEXTS)])  # it would cut the closing token off a text that is too long
