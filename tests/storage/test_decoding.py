import bz2
import gzip
import json
import lzma
import tracemalloc
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from mtf_bert import UserError
from mtf_bert.storage import decoding
from mtf_bert.storage.decoding import open_text, read_text, whole_text
from mtf_bert.storage.structured import read_json, read_toml, read_yaml

LINES = st.lists(st.text("ab é中😀\t\u2028\x85", max_size=8), min_size=1, max_size=6)
COMPRESSORS = st.sampled_from([bytes, gzip.compress, bz2.compress, lambda data: lzma.compress(data, preset=0)])
ENDINGS = st.sampled_from(["\n", "\r\n", "\r"])


def saved(content):
    Path("f").write_bytes(content.encode() if isinstance(content, str) else content)
    return "f"


@given(LINES, ENDINGS, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]), COMPRESSORS)
def test_text_reads_back_however_it_was_saved(lines, ending, encoding, compress):
    assert read_text(saved(compress(ending.join(lines).encode(encoding))), 100) == "\n".join(lines)


@given(st.integers(0, 5000), ENDINGS, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]), COMPRESSORS)
def test_an_encoding_error_names_its_line(before, ending, encoding, compress):
    bad = b"\x00\xdc" if encoding == "utf-16" else b"\x81"
    path = saved(compress((f"café{ending}" * before + "so").encode(encoding) + bad + b"more"))
    with pytest.raises(UserError, match=f"line {before + 1}, is not {encoding.removesuffix('-sig').upper()}: byte"):
        read_text(path, 10**6, encoding)


@pytest.mark.parametrize("encoding", ["utf-16", "undefined", "rot13", "klingon"])
def test_an_encoding_that_cannot_read_the_file(encoding):
    with pytest.raises(UserError, match="--encoding"):
        read_text(saved("text"), 100, encoding, has_encoding_flag=True)


@pytest.mark.parametrize(
    ("part", "limit", "message"),
    [(b"a line\n", 60 << 20, "over the limit of 62,914,560"), (b"no end ", 2 << 30, "line 2, is over the limit")],
)
def test_a_vast_file_is_refused_without_being_held(part, limit, message, monkeypatch):
    monkeypatch.setattr(decoding, "_HELD_CHARACTERS", 4 << 20)
    path = saved(gzip.compress(b"first\n") + gzip.compress(part * (1 << 20)) * 500)
    tracemalloc.start()
    with pytest.raises(UserError, match=message), open_text(path) as file:
        whole_text(file, limit, line_limit=16 << 20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 << 20


@pytest.mark.parametrize("text", ["é line\n" * 400_000, '[{"text": "' + "a" * (3 << 20) + '"}]'], ids=["lines", "list"])
def test_a_file_that_is_measured_first_reads_whole(text, monkeypatch):
    monkeypatch.setattr(decoding, "_HELD_CHARACTERS", 1 << 20)
    with open_text(saved(gzip.compress(text.encode("utf-16"), 1))) as file:
        assert whole_text(file, 4 << 20, line_limit=1 << 20) == text


@given(
    st.dictionaries(
        st.text("abc_", min_size=1), st.text("a é:#'\"1-") | st.lists(st.text("ab,"), max_size=3), max_size=4
    ),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    ENDINGS,
)
def test_settings_read_back(values, encoding, ending):
    toml = "".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items())
    for read, text in ((read_json, json.dumps(values, indent=1)), (read_yaml, yaml.dump(values)), (read_toml, toml)):
        assert read(saved(text.replace("\n", ending).encode(encoding))) == values


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_json, '{"a": ' + "[" * 100 + "]" * 100 + "}", "100 levels"),
        (read_json, "[" * 100_000, "100 levels"),
        (read_toml, "a = " + "[" * 20 + "]" * 20, "20 levels"),
        (read_toml, "a." * 400_000 + "a = 1", "20 levels"),
        (read_yaml, "a: &a [*a]", "aliases"),
        (read_yaml, "k0: &k0 x\n" + "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]\n" for n in range(60)), "aliases"),
        (read_yaml, 'a: "\\UFFFFFFFF"', "not valid YAML"),
    ],
    ids=lambda _: "",
)
def test_limits(read, text, message):
    with pytest.raises(UserError, match=message):
        read(saved(text))


def test_up_to_the_limits():
    deepest = '{"a": ' + "[" * 99 + "]" * 99 + "}"
    assert read_json(saved(deepest)) == json.loads(deepest)
    assert read_yaml(saved("a: &x [b]\nc: *x\nd: !!python/name:os.getcwd e")) == {"a": ["b"], "c": ["b"], "d": "e"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "is empty"),
        ('{\n// size\n"a": 1}', "line 2, is not valid JSON: it has a comment"),
        ('{"a": 1,\n}', "is not valid JSON: .*comma before"),
        ("```json\n{}\n```", "line 1, is not valid JSON: .* at '```json'"),
        ('{"a": [1', "at its end"),
    ],
)
def test_what_is_wrong_with_json_is_named(text, message):
    Path("f.json").write_text(text)
    with pytest.raises(UserError, match=message):
        read_json("f.json")


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(("asked", "end"), [("cp1252", "café"), ("latin-1", "café"), ("gbk", "中文的句子")])
def test_one_encoding_flag_serves_old_and_unicode_files_alike(asked, end, compress):
    text = "plain\n" * 200_000 + end
    for encoding in (asked, "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"):
        assert read_text(saved(compress(text.encode(encoding))), 10**7, asked) == text


def test_what_the_encoding_flag_does_not_override(capsys):
    assert read_text(saved("weiß… É’s".encode("cp1252")), 100, "cp1252") == "weiß… É’s"
    assert "may be cp1252 or UTF-8" in capsys.readouterr().err
    assert read_text(saved("中文".encode() * 4), 100, "cp1252") == "中文" * 4 and not capsys.readouterr().err
    assert read_text(saved("一".encode("gbk")), 100, "gbk") == "一"  # also sound UTF-8
    assert read_text(saved("联通".encode("gbk")), 100, "gbk") == "联通"
    assert read_text(saved("é".encode() * 9**6 + b" \xe9"), 10**7, "cp1252").endswith("Ã© é")
    with pytest.raises(UserError, match="not a text file"):
        read_text(saved(b"PK\x03\x04word/document.xml"), 100, "latin-1")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_wide_text_without_a_byte_order_mark_is_never_misread(encoding):
    assert read_text(saved("Un café\n".encode(encoding)), 100) == "Un café\n"
    for text in ("一个句子\n另一个\n", "中文\n句子\n"):  # the first starts like the other byte order
        assert read_text(saved(text.encode(encoding)), 100, encoding) == text
        with pytest.raises(UserError, match="Save it as UTF-8"):
            read_text("f", 100)
