"""Damaged model folders, and the real hub client over a transport that never leaves the process."""

import hashlib
import io
import json
import os
import shutil
import time
import urllib.parse
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from mtf_bert import UserError, finetune
from mtf_bert.config.variable_names import WORDS
from mtf_bert.tokenization.vocabulary import SPECIAL_TOKENS
from mtf_bert.weights.finding import open_source
from mtf_bert.weights.hugging_face.finder import WEIGHTS_INDEX
from tests.support.models import write_model

CONFIG = {"vocab_size": 6, "hidden_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1}
TABLE, BIAS = "bert.embeddings.word_embeddings.weight", "bert.pooler.dense.bias"
VALUES = np.arange(24, dtype=np.float32).reshape(6, 4)
IDS = {token: number for number, token in enumerate([*SPECIAL_TOKENS, "a"])}
REVISIONS = {"v2": ("second", "b" * 40), "refs/pr/3": ("converted", "c" * 40)}
REVISIONS |= {commit: (folder, commit) for folder, commit in REVISIONS.values()}


def write(name, value):
    Path("model", name).write_text(json.dumps(value))


@pytest.fixture(autouse=True)
def split_model(_in_a_scratch_folder):
    Path("model").mkdir()
    write("config.json", CONFIG)
    write("tokenizer_config.json", {"do_lower_case": False})
    write("tokenizer.json", {"model": {"max_input_chars_per_word": 100, "vocab": IDS}})
    write(WEIGHTS_INDEX, {"weight_map": {TABLE: "1.safetensors", BIAS: "2.safetensors"}})
    save_file({TABLE: VALUES.astype(ml_dtypes.bfloat16)}, "model/1.safetensors")
    save_file({BIAS: VALUES[0], TABLE: 0 * VALUES}, "model/2.safetensors")


def reads_whole(name):
    source = open_source(name)
    assert source.vocabulary.ids == IDS
    np.testing.assert_array_equal(source.tensors()[WORDS].read(), VALUES)
    return source


@pytest.mark.parametrize("name", ["model", f"model/{WEIGHTS_INDEX}"])
def test_each_tensor_comes_from_the_file_that_the_index_names(name):
    assert not reads_whole(name).vocabulary.lower_case


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: Path("model/config.json").unlink(), "has no config.json"),
        (lambda: Path("model/2.safetensors").unlink(), "lacks 2.safetensors"),
        (lambda: Path("model/2.safetensors").write_bytes(Path("model/2.safetensors").read_bytes()[:-1]), "damaged"),
        (lambda: Path("model/2.safetensors").write_bytes(b""), "damaged"),
        (lambda: save_file({"other": VALUES}, "model/2.safetensors"), f"lacks {BIAS}"),
        (lambda: save_file({TABLE: VALUES.astype(np.int8)}, "model/1.safetensors"), "quantized"),
        (lambda: write(WEIGHTS_INDEX, {}), "lists no weights"),
        (lambda: write(WEIGHTS_INDEX, {"weight_map": []}), "a list for weight_map"),
        (lambda: write("config.json", CONFIG | {"num_labels": 10**12}), "num_labels"),
        (lambda: write("tokenizer_config.json", {"do_lower_case": "false"}), "do_lower_case"),
        (lambda: write("tokenizer.json", {"model": {"type": "WordPiece", "vocab": IDS | {"a": 10**12}}}), "the id"),
        (lambda: write("tokenizer.json", {"model": {"type": "WordPiece", "vocab": IDS | {"a": 0}}}), "one id"),
        (lambda: write("tokenizer.json", {"model": {"type": "Unigram", "vocab": []}}), "is damaged"),
    ],
    ids=lambda _: "",
)
def test_damaged_folders(damage, message):
    damage()
    with pytest.raises(UserError, match=message):
        open_source("model")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serves the model. Gives a mapping from a file's name, or `*`, to a status, an error, or None for no network."""
    from huggingface_hub.utils import _http as client

    http, faults = getattr(client, "httpx2", None) or getattr(client, "httpx", None), {}

    def answer(request):
        place, _, name = urllib.parse.unquote(str(request.url)).rpartition("/")
        folder, commit = REVISIONS.get(place.partition("/resolve/")[2], ("model", "a" * 40))
        path, headers = Path(folder, name), {"X-Repo-Commit": commit}
        status = faults.get(path.name, faults.get("*", 200))
        if not isinstance(status, int):
            raise status or (http.ConnectError if http else client.requests.ConnectionError)("no route to the hub")
        if status != 200:
            return status, {}, b""
        if not path.exists():
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        content = path.read_bytes()
        return 200, headers | {"ETag": hashlib.sha1(content).hexdigest(), "Content-Length": str(len(content))}, content

    def by_httpx(request):
        status, headers, content = answer(request)
        return http.Response(status, headers=headers, content=content)

    def by_requests(_, request, **__):
        response = client.requests.Response()
        response.status_code, headers, content = answer(request)
        response.request, response.url, response.raw = request, request.url, io.BytesIO(content)
        response.headers.update(headers)
        return response

    if http:
        monkeypatch.setattr(client, "_GLOBAL_CLIENT", http.Client(transport=http.MockTransport(by_httpx)))
        monkeypatch.setattr(client, "close_session", lambda: None)  # a retry would otherwise make a real client
    else:  # before version 1.0
        monkeypatch.setattr(client.HTTPAdapter, "send", by_requests)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(time, "sleep", lambda _: None)
    return faults


@pytest.mark.parametrize("remembers_absent_files", [True, False])
def test_a_cached_model_opens_without_a_network(hub, capsys, remembers_absent_files):
    reads_whole("someone/bert")
    hub["*"] = None
    for marker in () if remembers_absent_files else list(Path("cache").glob("*/.no_exist/*/*")):
        marker.unlink()
    assert not reads_whole("someone/bert").vocabulary.lower_case
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ({"*": None}, "config.json: no route to the hub"),
        ({"*": 401}, "config.json: .*401"),
        ({"*": 404}, "config.json"),
        ({"model.safetensors": None}, "model.safetensors: no route to the hub"),
        ({"2.safetensors": 503}, "2.safetensors: .*503"),
    ],
)
def test_a_failure_is_not_taken_for_a_missing_file(hub, faults, message):
    hub.update(faults)
    with pytest.raises(UserError, match=f"hub did not give its {message}"):
        open_source("someone/bert")


def test_a_revision_is_read_and_a_run_keeps_its_commit(hub):
    write_model("second")
    assert (reads_whole("someone/bert").commit, open_source("someone/bert@v2").config.d_model) == ("a" * 40, 8)
    rows = [{"text": "the cat", "label": "a"}, {"text": "the mat", "label": "b"}]
    for steps in (1, 2):
        finetune(init_checkpoint="someone/bert@v2", train_examples=rows, output_dir="run", num_train_steps=steps)
        assert json.loads(Path("run/run.json").read_text())["source"] == {"name": "someone/bert@v2", "commit": "b" * 40}


@pytest.mark.parametrize(
    ("author", "parent", "is_taken"),
    [("SFconvertbot", "a", True), ("SFconvertbot", "d", False), ("anyone", "a", False)],
)
def test_only_the_hubs_own_conversion_of_this_commit_is_taken(hub, monkeypatch, author, parent, is_taken):
    shutil.copytree("model", "converted")
    Path("model", WEIGHTS_INDEX).unlink()
    request = SimpleNamespace(author=author, git_reference="refs/pr/3")
    commits = [SimpleNamespace(commit_id=each * 40) for each in ("c", parent)]
    monkeypatch.setattr(huggingface_hub.HfApi, "get_repo_discussions", lambda *_, **__: [request])
    monkeypatch.setattr(huggingface_hub.HfApi, "list_repo_commits", lambda *_, **__: commits)
    if is_taken:
        assert reads_whole("someone/bert").commit == "a" * 40
    else:
        with pytest.raises(UserError, match=r"has no model\.safetensors"):
            open_source("someone/bert")


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("was_run",)


@pytest.mark.slow
@pytest.mark.parametrize("is_zipped", [True, False])
def test_pickled_weights_are_read_by_pytorch_and_run_no_code(is_zipped):
    torch = pytest.importorskip("torch")
    Path("model", WEIGHTS_INDEX).unlink()
    options = {"f": "model/pytorch_model.bin", "_use_new_zipfile_serialization": is_zipped}
    torch.save({TABLE: torch.tensor(VALUES).bfloat16()}, **options)
    reads_whole("model")
    torch.save({TABLE: RunsCode()}, **options)
    with pytest.raises(UserError, match="more than tensors"):
        open_source("model")
    assert not Path("was_run").exists()


def test_casing_that_could_not_be_fetched_is_not_guessed_silently(hub, capsys):
    hub.update({"tokenizer_config.json": 503, "vocab.txt": 404})
    reads_whole("someone/bert")
    assert "did not give someone/bert's tokenizer_config.json" in capsys.readouterr().err


def test_without_a_network_a_mistyped_folder_waits_for_no_retries(hub, monkeypatch):
    hub["*"], waits = None, []
    monkeypatch.setattr(time, "sleep", waits.append)
    with pytest.raises(UserError, match=r"my_rnu is not a local path.*no route"):
        open_source("my_rnu")
    assert not waits


def test_the_librarys_offline_mode_uses_the_cache(hub):
    reads_whole("someone/bert")
    hub["*"] = huggingface_hub.errors.OfflineModeIsEnabled("offline mode is enabled")
    reads_whole("someone/bert")
    with pytest.raises(UserError, match="offline mode"):
        open_source("someone/other")


@pytest.mark.parametrize(
    ("file", "keys", "has_added"),
    [
        ("added_tokens.json", {"covid": 6}, True),
        ("tokenizer_config.json", {"added_tokens_decoder": {"6": {"content": "covid"}}}, True),
        ("tokenizer.json", {"added_tokens": [{"id": 6, "content": "covid"}]}, True),
        ("tokenizer.json", {"added_tokens": [{"id": 0, "content": "[PAD]"}]}, False),
    ],
)
def test_added_tokens_are_found_wherever_they_are_listed(file, keys, has_added):
    write(file, (json.loads(Path("model", file).read_text()) if Path("model", file).exists() else {}) | keys)
    write("config.json", CONFIG | {"vocab_size": 7})
    save_file({TABLE: np.zeros((7, 4), np.float32)}, "model/1.safetensors")
    assert open_source("model").vocabulary.tokenizer().encode("a covid").ids == [2, 5, 6 if has_added else 1, 3]


def test_an_added_token_without_weights_is_read_as_text(capsys):
    write("added_tokens.json", {"covid": 6})
    assert reads_whole("model").vocabulary.own is None and "'covid'" in capsys.readouterr().err


@pytest.mark.parametrize("listed", [list(IDS), [*SPECIAL_TOKENS, "b"], ["a", *SPECIAL_TOKENS]])
def test_of_two_vocabularies_that_disagree_it_takes_the_one_that_transformers_does(listed, capsys):
    Path("model/vocab.txt").write_text("\n".join(listed))
    reads_whole("model")
    assert ("list different tokens" in capsys.readouterr().err) == (listed != list(IDS))


def test_a_vocab_txt_that_only_adds_tokens_is_kept(capsys):
    write("config.json", CONFIG | {"vocab_size": 7})
    save_file({TABLE: np.zeros((7, 4), np.float32)}, "model/1.safetensors")
    Path("model/vocab.txt").write_text("\n".join([*IDS, "covid"]))
    assert open_source("model").vocabulary.ids["covid"] == 6 and not capsys.readouterr().err


def test_a_token_that_a_run_could_not_store_keeps_its_place():
    write(
        "tokenizer.json", {"model": {"type": "WordPiece", "vocab": {k.replace("a", "a b"): n for k, n in IDS.items()}}}
    )
    assert open_source("model").vocabulary.tokens == (*SPECIAL_TOKENS, "[unused5]")


def test_a_tokenizer_json_that_the_hub_fails_to_give_is_pointed_out_unless_offline(hub, capsys):
    Path("model/vocab.txt").write_text("\n".join(IDS))
    hub["tokenizer.json"] = 503
    reads_whole("someone/bert")
    assert "did not give someone/bert's tokenizer.json" in capsys.readouterr().err
    hub.update({"*": None, "tokenizer.json": None})
    reads_whole("someone/bert")
    assert "warning" not in capsys.readouterr().err
