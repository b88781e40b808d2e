import bz2
import gzip
import json
import lzma
import textwrap
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtf_bert import UserError
from mtf_bert.config.declare import make_settings
from mtf_bert.config.text import CorpusSettings
from mtf_bert.text import corpus as corpus_module
from mtf_bert.text.corpus import Corpus

TEXT = "Café one.\nTwo here.\n\nThree.\nFour now.\n"
DOCUMENTS = [["Café", "one.", "Two", "here."], ["Three.", "Four", "now."]]


def documents(content, name="c.txt", **settings):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    found = []
    for passage in Corpus(make_settings(CorpusSettings, {"corpus": name, **settings})).passages():
        found += [[]] * passage.is_first
        found[-1] = found[-1] + passage.text.split()
    return found


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r").encode(),
        "\n\n" + TEXT.replace("\n\n", "\n \t\n\n").rstrip(),
        *(TEXT.encode(encoding) for encoding in ("utf-16", "utf-16-le", "utf-32")),
        *(library.compress(TEXT.encode()) for library in (gzip, bz2, lzma)),
        "".join(json.dumps({"id": 1, "Text": part}) + "\r\n\r\n" for part in TEXT.split("\n\n")),
    ],
    ids=lambda _: "",
)
def test_however_it_was_saved(content):
    assert documents(content) == DOCUMENTS


def test_settings_that_change_the_documents():
    assert documents(TEXT.encode("cp1252"), encoding="cp1252") == DOCUMENTS
    assert documents(TEXT, blanks_separate_docs=False) == [DOCUMENTS[0] + DOCUMENTS[1]]
    assert documents(TEXT + "\n" + TEXT.replace(" ", "  "), drop_duplicates=True) == DOCUMENTS
    assert documents(TEXT, min_document_chars=18) == DOCUMENTS[:1]
    assert documents('{"body": "a b"}\n{"body": null}', text_field="body") == [["a", "b"]]


def test_in_wrapped_prose_a_blank_line_only_ends_a_paragraph():
    paragraph = textwrap.fill("It was a dark and stormy night, and the rain fell in torrents. " * 9, 70)
    assert len(documents(f"{paragraph}\n\n{paragraph}\n")) == 1
    assert len(documents(f"{paragraph}\n\n{paragraph}\n", blanks_separate_docs=True)) == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode("cp1252"), "--encoding"),
        (bytes(range(9)) * 50, "not a text file"),
        (gzip.compress(TEXT.encode())[:-9], "cut short"),
        ('{"body": "a"}', "--text_field: 'body'"),
        ('{"text": "a"}\n{"text": ', "line 2"),
        ('{"text": 3}', "not text"),
        ("", "no text"),
    ],
    ids=lambda _: "",
)
def test_bad_files(content, message):
    with pytest.raises(UserError, match=message):
        documents(content)


@given(st.lists(st.lists(st.text("abc.é", min_size=1, max_size=6), min_size=1, max_size=40), min_size=1, max_size=4))
def test_long_documents_are_cut_only_between_words(words):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(corpus_module, "PASSAGE_CHARACTERS", 32)
        assert documents("\n\n".join(map(" ".join, words))) == words


def test_one_enormous_line_is_read_in_level_memory():
    with open("c.txt", "w") as file:
        file.writelines(["word " * 200_000] * 100)
    tracemalloc.start()
    length = sum(len(each.text) for each in Corpus(make_settings(CorpusSettings, {"corpus": "c.txt"})).passages())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    Path("c.txt").unlink()
    assert length == 100_000_000 and peak < 12_000_000
