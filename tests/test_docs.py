"""The commands in the README and the docs, with a smaller model and fewer steps."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from mtf_bert import pretrain
from mtf_bert.cli.definitions import SCRIPTS, SUBCOMMANDS
from mtf_bert.cli.flags import parse_flags
from mtf_bert.cli.main import mtf_bert
from mtf_bert.commands.preparation import build_dataset
from mtf_bert.config.declare import parse_values
from tests.support.finetuning import sentences, write_conll, write_squad
from tests.support.retrieval import triplets
from tests.support.samples import ROOT, make_corpus, write_config
from tools import api_reference

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = SCRIPTS | SUBCOMMANDS
SMALLER = {
    "--bert_config_file": "small.json",
    "--resume_from_step": "2",
    "--train_batch_size": "8",
    "--max_seq_length": "32",
    "--vocab_size": "300",
}
SMALLER_MESHES = {"b:8,m:4": "b:2,m:2", "v3-32": "v3-4"}
NEEDS_HARDWARE = {"--use_tpu", "gpu", "--coordinator"}  # other tests run these, or stand-ins


def commands(page):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.S)).replace("\\\n", "")
    lines = (
        shlex.split(line.rpartition("| ")[2].removeprefix("mtf-bert "), comments=True) for line in blocks.splitlines()
    )
    return [words for words in lines if words and words[0] in COMMANDS]


def at_small_size(words, source):
    if words[0] in ("plan", "score"):
        return words
    words = [
        SMALLER.get(before, SMALLER_MESHES.get(word, word)) for before, word in zip(["", *words], words, strict=False)
    ]
    words = [
        source if re.match(r"(google|google-bert|sentence-transformers)/|uncased_L", word) else word for word in words
    ]
    words = ["tuned" if word.startswith("distilbert/") else word for word in words]
    if words[0].startswith(("run_", "finetune")):
        is_resumed = "--output_dir" in words and Path(words[words.index("--output_dir") + 1]).exists()
        words += [f"--num_train_steps={4 if is_resumed else 2}"]
        if words[0] == "run_pretraining" and not (is_resumed or "--init_checkpoint" in words):
            words += ["--bert_config_file=small.json", *["--train_batch_size=8"] * ("--config" in words)]
    return words


def write_files():
    Path("my_text").mkdir()
    Path("my_text/a.txt").write_text(make_corpus(60))
    write_config("small.json", vocab_size=None, max_position_embeddings=128)
    for name, count in (("train", 40), ("dev", 9), ("new", 3), ("reviews", 9)):
        rows = [(" ".join(words), int("w7" in words)) for words in sentences(count, 0)]
        Path(f"{name}.csv").write_text("text,label\n" + "".join(f"{text},{label}\n" for text, label in rows))
        for task, header, line in (
            ("SST-2", "sentence\tlabel", "{0}\t{1}"),
            ("MRPC", "Quality\t#1 ID\t#2 ID\t#1 String\t#2 String", "{1}\t1\t2\t{0}\tw1"),
        ):
            Path(f"glue/{task}").mkdir(parents=True, exist_ok=True)
            Path(f"glue/{task}/{name}.tsv").write_text("\n".join([header, *(line.format(*row) for row in rows)]))
        write_conll(f"{name}.conll", count)
        write_squad(f"{name}-v2.0.json", count)
    shutil.copy("glue/SST-2/train.tsv", "uneven.tsv")
    Path("new.txt").write_text("w7 w11\nw12\n")
    shutil.copy("new.txt", "passages.txt")
    for name, count in (("pairs.csv", 60), ("dev_pairs.csv", 9)):
        Path(name).write_text(
            "anchor,positive\n" + "".join(f"{x['anchor']},{x['positive']}\n" for x in triplets(count))
        )
    Path("topic.yaml").write_text("train_file: reviews.csv")
    Path("entities.yaml").write_text("train_file: train.conll")
    shutil.copytree(ROOT / "recipes", "recipes")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_flag_and_link_exists(page):
    for name, *arguments in commands(page):
        given = parse_flags(COMMANDS[name].settings, arguments)[0]
        parse_values(COMMANDS[name].settings, {key: value for key, value in given.items() if key != "config"})
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        headings = re.findall("^#+ (.*)", linked.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings]


def test_the_api_reference_is_current():
    assert (ROOT / "docs" / "api.md").read_text() == api_reference.reference() + "\n", "run `make docs`"


def test_the_readme_goes_from_text_to_a_prediction(capsys):
    pytest.importorskip("onnxruntime", reason="the README exports to ONNX, which needs the onnx extra")
    write_files()
    for words in commands(PAGES[0]):
        capsys.readouterr()
        assert mtf_bert(at_small_size(words, "pretrained")) == 0, words
    assert [json.loads(line)["label"] in ("0", "1") for line in capsys.readouterr().out.splitlines()] == [True] * 2
    assert Path("shipped/model.onnx").exists() and Path("for_transformers/model.safetensors").exists()


@pytest.fixture(scope="module")
def readers_folder(tmp_path_factory):
    """What a reader has who has followed the README."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("reader"))
        write_files()
        pretrain(corpus="my_text", bert_config_file="small.json", num_train_steps=2, output_dir="pretrained")
        files = ["--train_file=train.csv", "--num_train_steps=2", "--output_dir=tuned"]
        assert mtf_bert(["run_classifier", "--init_checkpoint=pretrained", *files]) == 0
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES[1:] if commands(page)], ids=lambda page: page.name)
def test_every_command_runs(page, readers_folder, monkeypatch):
    shutil.copytree(readers_folder, ".", dirs_exist_ok=True)
    if page.stem not in ("pretraining", "coreference"):
        shutil.copytree("tuned", "my_run")
        build_dataset(corpus="my_text", vocab_file="pretrained/vocab.txt", output_dir="records")
    if page.stem == "coreference":
        from tests.support.coreference import write_documents

        for name in ("train", "dev", "test"):
            write_documents(f"{name}.conll", 4)
    for words in commands(page):
        if not NEEDS_HARDWARE & set(words):
            with open("new.txt") as texts:
                monkeypatch.setattr("sys.stdin", texts)
                assert mtf_bert(at_small_size(words, "pretrained")) == 0, words
