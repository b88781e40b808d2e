"""A file that a reader does not take is refused by the name of its format."""

import gzip
import io
import json
import zipfile
from pathlib import Path

import pytest

from mtf_bert import UserError
from mtf_bert.commands.inference import read_inputs
from mtf_bert.config.finetuning import TableSettings
from mtf_bert.config.text import CorpusSettings
from mtf_bert.data.google_records import inspect_google_records
from mtf_bert.finetuning.reading import Stages, read_problem
from mtf_bert.tasks.registry import kind_named
from mtf_bert.text.corpus import Corpus
from mtf_bert.text.labelled import read_texts
from tests.support.settings import PredictSettings, TaskSettings


def zipped(*names, content="<x/>"):
    with zipfile.ZipFile(held := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, content)
    return held.getvalue()


def json_lines(record):
    return "".join(json.dumps(record | {"id": each}) + "\n" for each in "ab").encode()


_TAGGED = {"id": "0", "tokens": ["Ada", "sang"], "ner_tags": ["B-PER", "O"]}
_FLAT = {"id": "q", "context": "Ada sang.", "question": "Who?", "answers": {"text": ["Ada"], "answer_start": [0]}}
_WIKI = b'<doc id="7" url="wiki/7" title="Tin">\nTin\n\nTin is soft.\n</doc>\n'
_WORDS = b"1\tAda\tAda\tPROPN\tNNP\t_\t2\tnsubj\t_\t_\n2\tsang\tsing\tVERB\tVBD\t_\t0\troot\t_\t_\n\n"
_BINARY = [
    ("Feather", "a.feather", b"FEA1" + bytes(64)),
    ("pzstd", "a.jsonl.zst", b"\x50\x2a\x4d\x18\x04\0\0\0\x10\0\0\0"),
    ("Office file", "a.docx", zipped("[Content_Types].xml", "_rels/.rels", "word/document.xml")),
    ("zip archive", "a.zip", zipped("train.csv")),
    ("Excel workbook", "a.xls", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(64)),
    ("OpenDocument workbook", "a.ods", zipped("mimetype", content="application/vnd.oasis.opendocument.spreadsheet")),
]
_TEXT = [
    ("tokens and tags", "a.jsonl", json_lines(_TAGGED)),
    ("tokens and tags", "conll_test.jsonl", json_lines(_TAGGED | {"ner_tags": [1, 0]})),
    ("tokens and tags", "a.json", json.dumps([_TAGGED], indent=1).encode()),
    ("SQuAD flattened", "rows.jsonl", json_lines(_FLAT)),
    ("SQuAD flattened", "a.json", json.dumps({"version": 1.1, "data": [_FLAT]}).encode()),
    ("SQuAD flattened", "indented.json", json.dumps({"version": 1.1, "data": [_FLAT]}, indent=2).encode()),
    ("WikiExtractor", "wiki_00", _WIKI),
    ("WikiExtractor", "wiki_00.gz", gzip.compress(_WIKI)),
    ("CoNLL-U", "a.conllu", b"# sent_id = 1\n# text = Ada sang\n" + _WORDS),
    ("CoNLL-U", "a.txt", _WORDS.replace(b"\n", b"\r\n")),
]


def read(use, path):
    command, _, kind = use.partition(" ")
    if command == "corpus":
        return list(Corpus(CorpusSettings(corpus=(path,))).passages())
    if command == "predict":
        return list(read_inputs(kind_named(kind)[1], PredictSettings(predict_file=path)))
    settings = TaskSettings(task_name=(kind,) if kind else (), train_file=path)
    return read_problem(settings, Stages(True, False, False), None, None, False)


_KINDS = ("classification", "tagging", "squad", "coreference")


_USES = {
    "tokens and tags": ("train", "train tagging", "predict tagging"),
    "SQuAD flattened": ("train", "train squad", "predict squad"),
    "WikiExtractor": ("corpus",),
    "CoNLL-U": ("train", "train tagging", "predict tagging"),
}


@pytest.mark.parametrize("use", ["corpus", "train", *(f"{a} {b}" for a in ("train", "predict") for b in _KINDS)])
def test_every_reader_names_a_format_that_is_not_its_own(use):
    for name, path, content in _BINARY + _TEXT:
        Path(path).write_bytes(content)
        if use in _USES.get(name, ()):
            assert read(use, path)
            continue
        is_other_table = use.endswith("tagging") and name == "SQuAD flattened"
        with pytest.raises(UserError, match=path if is_other_table else f"{path} is [^.]*{name.split()[0]}"):
            read(use, path)


@pytest.mark.parametrize(("name", "path", "content"), _BINARY, ids=[path for _, path, _ in _BINARY])
def test_neither_an_encoding_nor_the_name_of_a_table_or_of_records_hides_it(name, path, content):
    Path("misnamed.csv").write_bytes(content)
    with pytest.raises(UserError, match=name):
        read_texts("misnamed.csv", TableSettings(), "cp1252", True)
    with pytest.raises(UserError, match=name):
        inspect_google_records(["misnamed.csv"])


@pytest.mark.parametrize("text", ["PAR1 is a receptor.", "<doc> opens a page.", "1\tAda sang.", "FEA1 is a gene."])
def test_text_that_only_begins_alike_is_read(text):
    Path("a.txt").write_text(text)
    assert [each.text for each in read("corpus", "a.txt")] == [text]


def test_a_field_of_such_a_file_can_still_be_named():
    Path("a.jsonl").write_bytes(json_lines(_FLAT))
    with pytest.raises(UserError, match=r"--text_field: .*'context'"):
        read("corpus", "a.jsonl")
    corpus = Corpus(CorpusSettings(corpus=("a.jsonl",), text_field="context"))
    assert [each.text for each in corpus.passages()] == ["Ada sang."] * 2
