"""Inputs that are streamed are those that are read whole."""

import io
import itertools
import sys
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtf_bert import UserError
from mtf_bert.config.finetuning import ColumnSettings, TableSettings
from mtf_bert.storage import decoding
from mtf_bert.storage.decoding import STANDARD_INPUT
from mtf_bert.text import tables
from mtf_bert.text.inputs import stream_inputs, wanted_inputs
from mtf_bert.text.labelled import LabelledText, texts_in
from tests.support.formats import FORMATS, saved
from tests.support.pipes import piped


def streamed(path, takes_pairs=True, **settings):
    return stream_inputs(path, ColumnSettings(**settings), None, takes_pairs)


@pytest.mark.parametrize("name", FORMATS)
def test_each_input_comes_with_its_columns(name):
    rows = [{"Ticket ID": f"t{n}", "Text": f"a, {n}", "text_pair": "b"} for n in range(3)]
    assert [(x.text, x.pair, cells) for x, cells in streamed(saved(FORMATS[name](rows), name))] == [
        (row["Text"], "b", row) for row in rows
    ]
    assert next(streamed(name, takes_pairs=False)).example.pair is None
    with pytest.raises(UserError, match=r"no column 'second'.*--text_pair_column"):
        next(streamed(name, text_pair_column="second"))


def read_whole(text, path):
    wanted = wanted_inputs(ColumnSettings(), True)
    if tables.looks_like_table(text, path, wanted):
        return texts_in(tables.parse_table(text, path, wanted), TableSettings(), has_labels=False)
    lines = text.removesuffix("\n").split("\n") if text else []
    return [LabelledText(*line.split("\t", 1)) for line in lines]


def outcome(read):
    try:
        return [(each.text, each.pair) for each in read()]
    except UserError as error:
        return str(error).replace(STANDARD_INPUT, "t")


@given(
    st.sampled_from(["", "text\n", "text\tid\n", "id,text\n", "Title\n\ntext\tlabel\n", '{"text": "a"}\n']),
    st.lists(st.sampled_from(["a", "\t", ",", '"', "\n", '"b"\t1\n', '1,"c\nd"\n', '{"text": "e"}\n']), max_size=9),
)
def test_a_stream_agrees_with_a_whole_reading(start, pieces):
    path = saved(text := start + "".join(pieces))
    expected = outcome(lambda: read_whole(text, path))
    assert outcome(lambda: (each.example for each in streamed(path))) == expected
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        assert outcome(lambda: (each.example for each in streamed(STANDARD_INPUT))) == expected


@pytest.mark.parametrize(
    ("header", "line", "text"),
    [
        ([], "a b\n", "a b"),
        ([], '{"text": "a"}\n', "a"),
        (["id,text\n"], '1,"a, b"\n', "a, b"),
        (["text\tid\n"], "a\t1\r\n", "a"),
        (["text\tid\n"], '"Hi," I said\t1\n', '"Hi," I said'),
    ],
)
def test_a_pipe_is_answered_line_by_line(monkeypatch, header, line, text):
    pipe = piped(monkeypatch, itertools.chain(header, itertools.repeat(line)))
    for count, each in enumerate(itertools.islice(streamed(STANDARD_INPUT), 3), 1):
        assert (each.example.text, pipe.reads) == (text, len(header) + count)


def test_a_pipe_waits_for_rows_only_if_its_first_line_may_be_prose(monkeypatch):
    piped(monkeypatch, ["Text, Review id\n", "a,1\n", "b,2\n"])
    assert [each.example.text for each in streamed(STANDARD_INPUT)] == ["a", "b"]


def test_an_endless_quoted_tsv_in_a_pipe_meets_the_limit(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIPED", 1000)
    piped(monkeypatch, itertools.chain(["text\tid\n"], itertools.repeat('"a"\t1\n')))
    with pytest.raises(UserError, match="limit of 1,000 characters for a pipe"):
        next(streamed(STANDARD_INPUT))


@pytest.mark.parametrize(("start", "line"), [("", "{}\n"), ("id\ttext\n", '1\t"{}"\n'), ("", '{{"text": "{}"}}\n')])
def test_memory_does_not_grow_with_the_file(start, line):
    peaks = []
    for count in (1100, 2200):
        path = saved(start + line.format("a" * 1000) * count)
        tracemalloc.start()
        assert sum(each.example.text == "a" * 1000 for each in streamed(path)) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_a_line_past_the_limit_is_named(monkeypatch):
    monkeypatch.setattr(tables, "MAX_LINE_CHARACTERS", 10)
    with pytest.raises(UserError, match="line 2, is over the limit of 10 "):
        list(streamed(saved("0123456789\n0123456789a\n")))


def test_a_row_of_totals_is_named(capsys):
    assert len(list(streamed(saved("id,text\n1,a\nTotal,\n")))) == 2
    assert "line 3, has 'Total', like a row of totals" in capsys.readouterr().err
