"""What each release wrote and offered still works. `make.py` made the folders here, with that release's code."""

import json
import shutil
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from mtf_bert import UserError, distill, finetune, load, pretrain
from mtf_bert.cli.main import mtf_bert
from mtf_bert.data.manifest import RecordFolder
from mtf_bert.data.tfrecord import read_examples
from mtf_bert.tasks.coreference.reader import read_coref
from tests.released import served
from tests.support.processes import needs_jax
from tests.support.samples import logged

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/expected.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name, autouse=True)
def expected(request, _in_a_scratch_folder):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def close_to(value):
    if isinstance(value, dict):
        return {key: close_to(each) for key, each in value.items()}
    if isinstance(value, list):
        return [close_to(each) for each in value]
    return pytest.approx(value, abs=1e-5) if isinstance(value, float) else value


def with_keys_of(old, new):
    """Leaves out the keys that predictions have gained since."""
    if isinstance(old, dict):
        return {key: with_keys_of(each, new[key]) for key, each in old.items()}
    return [with_keys_of(*pair) for pair in zip(old, new, strict=True)] if isinstance(old, list) else new


def test_records_hold_the_words_of_their_corpus():
    folder = RecordFolder("records")
    tokens = folder.vocabulary().tokens
    paths = [path for part in folder.parts for path in folder.records(part).paths]
    ids = (n for path in paths for each in read_examples(path) for n in each["token_ids"] + each.get("guest_ids", []))
    stored = " ".join(tokens[n] for n in ids if tokens[n] not in ("[CLS]", "[SEP]"))
    assert sorted(stored.replace(" ##", "").split()) == sorted(
        Path("corpus.txt").read_text().replace(".", " .").split()
    )


def test_runs_and_exports_predict_as_they_did(expected):
    with load("pretraining") as model:
        assert model.fill_mask(expected["masked"], 3) == close_to(expected["fill_mask"])
        assert_allclose(model.encode(expected["masked"]).pooled_output, expected["pooled_output"], atol=1e-5)
    with load("finetuning") as model:
        for head, inputs in expected["inputs"].items():
            then = expected["predictions"][head]
            assert with_keys_of(then, model.predict(inputs, head)) == close_to(then)
    with load("google") as model:
        assert model.predict(expected["inputs"]["topic"]) == close_to(expected["predictions"]["topic"])


def test_a_saved_model_serves_as_it_did_and_as_a_new_export_does(expected):
    if "saved_model" not in expected:
        pytest.skip("this release kept no SavedModel")
    assert served.outputs("saved_model") == close_to(expected["saved_model"])
    assert mtf_bert(["export", "finetuning", "again"]) == 0
    again = served.outputs("again")  # which may have more signatures
    assert {name: again[name] for name in expected["saved_model"]} == close_to(expected["saved_model"])


def test_an_onnx_export_predicts_as_its_run_did(expected):
    if not Path("onnx").exists():
        pytest.skip("this release had no ONNX export")
    pytest.importorskip("onnxruntime")
    with load("onnx") as model:
        for head, inputs in expected["inputs"].items():
            then = expected["predictions"][head]
            assert with_keys_of(then, model.predict(inputs, head)) == close_to(then)


def test_a_tokenizer_and_a_pooling_come_back(expected):
    if "embeddings" not in expected:
        pytest.skip("this release had no embeddings")
    with load("embedding") as model:
        assert_allclose(
            model.embed(expected["inputs"]["topic"], prompt_name="query"), expected["embeddings"], atol=1e-5
        )
    folder = RecordFolder("bpe_records")
    first = next(iter(read_examples(folder.records("train").paths[0])))
    assert (
        folder.vocabulary().tokenizer().decode(first["token_ids"]).split()[0].rstrip(".")
        in Path("corpus.txt").read_text()
    )


def test_adapters_students_and_heads_over_vectors_predict_as_they_did(expected):
    if "topics" not in expected:
        pytest.skip("this release had none")
    for name, then in expected["topics"].items():
        with load(name) as model:
            assert model.predict(expected["inputs"]["topic"]) == close_to(then)


@pytest.mark.slow
def test_a_cluster_ranker_links_as_it_did(expected):
    if "clusters" not in expected:
        pytest.skip("this release kept no cluster ranker")
    with load("coreference") as model:
        found = model.predict(read_coref("stories.conll"), cluster_ranking=True)
    assert json.loads(json.dumps(found)) == close_to(expected["clusters"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "job"),
    [
        ("pretraining", pretrain),
        ("finetuning", finetune),
        ("mixture", pretrain),
        ("lora", finetune),
        ("student", distill),
    ],
)
@pytest.mark.parametrize("where", [{}, pytest.param({"platform": "cpu", "process_count": 2}, marks=needs_jax)], ids=str)
def test_a_run_resumes_as_it_did(expected, name, job, where):
    if name not in expected:
        pytest.skip("this release had no such run")
    losses, metrics = expected[name]["losses"], expected[name]["metrics"]
    run = job(output_dir=name, num_train_steps=len(losses), **where)
    assert_allclose(logged(run), losses, atol=1e-4, rtol=0)
    assert {key: run.metrics[key] for key in metrics} == pytest.approx(metrics, abs=1e-4)


@pytest.mark.parametrize(
    ("description", "use"),
    [
        ("pretraining/run.json", lambda: pretrain(output_dir="pretraining", num_train_steps=8)),
        ("finetuning/run.json", lambda: load("finetuning")),
        ("records/manifest.json", lambda: pretrain(input_train_files="records")),
        ("google/mtf_bert.json", lambda: load("google")),
    ],
    ids=["resume", "load", "records", "export"],
)
def test_a_later_format_is_refused_and_left_alone(description, use):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    Path(description).write_text(json.dumps(json.loads(Path(description).read_text()) | {"format_version": 99}))
    before = contents()
    with pytest.raises(UserError, match=f"{description} has format version 99.*Upgrade"):
        use()
    assert contents() == before
