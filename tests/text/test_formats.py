"""One table gives the same examples in every format, and from memory."""

import datetime
import gzip
import io
import os
import random
import re
import sys
import tracemalloc
import zipfile

import datasets
import numpy as np
import pandas
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtf_bert import UserError
from mtf_bert.config.declare import make_settings
from mtf_bert.config.finetuning import TableSettings
from mtf_bert.config.text import CorpusSettings
from mtf_bert.text import arrow
from mtf_bert.text.corpus import Corpus
from mtf_bert.text.labelled import read_texts
from mtf_bert.text.memory import InMemory
from tests.support.formats import FORMATS, as_feather, as_json_lines, as_parquet, as_sheets, saved, zstandard
from tests.support.reading import problem_of

ROWS = [{"text": 'a, "b"\nc', "label": 1}, {"text": None, "label": 0}, {"text": "é中", "label": 1}]
EXAMPLES = [('a, "b"\nc', "1"), ("", "0"), ("é中", "1")]


def read(source, **flags):
    path = source if isinstance(source, str) else InMemory.of(source, "rows", "text")
    return [(each.text, each.label) for each in read_texts(path, make_settings(TableSettings, flags), None, True)]


@settings(max_examples=12)
@given(st.lists(st.tuples(st.text('a1,;"\t\n é😀', max_size=6).map(str.strip), st.integers(-2, 2)), min_size=1))
def test_every_format_gives_the_same_examples(pairs):
    rows = [{"ID": number, "Text": text, "label": label} for number, (text, label) in enumerate(pairs)]
    expected = [(text, str(label)) for text, label in pairs]
    assert read(rows) == expected
    for name, write in FORMATS.items():
        assert read(saved(write(rows), name)) == expected, name


@pytest.mark.parametrize(
    "make",
    [
        iter,
        pandas.DataFrame,
        lambda rows: pandas.DataFrame(rows).convert_dtypes(),
        lambda rows: pandas.DataFrame(rows, index=[7, 7, 2]).astype({"label": "category"}),
        lambda rows: pandas.DataFrame(rows).astype({"label": "float32"}).to_dict("records"),
        lambda rows: [row | {"label": np.int8(row["label"])} for row in rows],
        pyarrow.Table.from_pylist,
        datasets.Dataset.from_list,
        lambda rows: datasets.Dataset.from_list(rows[::-1]).select([2, 1, 0]).with_format("numpy"),
    ],
)
def test_rows_in_memory(make):
    assert read(make(ROWS)) == EXAMPLES


def cyclic():
    row = {"text": "a", "label": 1}
    return [row | {"self": row.setdefault("self", row)}]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"train": ROWS, "test": ROWS}, "a mapping, of 'train', 'test'. Give one split"),
        (b"train.csv", "one text or path"),
        (7, "Give a list of dicts"),
        ([("a", 1)], "row 1, has the type tuple"),
        (pandas.DataFrame({"text": ["a", "b"], "label": [1, np.nan]}), "rows, row 2, has no label"),
        (pandas.DataFrame([["a", 1, 2]], columns=["text", "label", "label"]), "two columns named 'label'"),
        ([{"sentence": "a", "label": 1}], "--text_column, from: 'sentence'"),
        ([{"text": b"\xff", "label": 1}], "row 1, has no text in 'text'"),
        (cyclic(), "100 levels"),
    ],
    ids=lambda _: "",
)
def test_wrong_rows_in_memory(rows, message):
    with pytest.raises(UserError, match=message):
        read(rows)


def test_hugging_faces_names_of_classes_are_kept_in_their_order():
    names = ["spam", "unused", "ham"]
    classes = datasets.ClassLabel(names=names)
    features = datasets.Features(text=datasets.Value("string"), label=classes, several=datasets.List(classes))
    data = datasets.Dataset.from_dict({"text": list("abc"), "label": [2, 0, 2], "several": [[0, 2], [], [2]]}, features)
    data.to_parquet("t.parquet")
    data.save_to_disk("t")
    for source in (data, data.data.table, "t.parquet", "t/data-00000-of-00001.arrow"):
        found = problem_of(source)
        assert (list(found.head.labels), [each.label for each in found.train]) == (names, [2, 0, 2])
        found = problem_of(source, label_column="several")
        assert [each.label.tolist() for each in found.train] == [[1, 0, 1], [0, 0, 0], [0, 0, 1]]
    with pytest.raises(UserError, match="row 1, has no label"):
        read(datasets.Dataset.from_dict({"text": ["a"], "label": [-1], "several": [[]]}, features))


def test_columns_of_marks_may_name_them():
    marks = datasets.ClassLabel(names=["no", "yes"])
    features = datasets.Features(text=datasets.Value("string"), x=marks, y=marks)
    data = datasets.Dataset.from_dict({"text": ["a", "b"], "x": [1, 0], "y": [1, 1]}, features)
    assert read(data, label_column="x,y") == [("a", ("x", "y")), ("b", ("y",))]


def test_parquets_own_types():
    table = pyarrow.table(
        {
            "text": pyarrow.array(["é".encode(), None]),
            "label": pyarrow.array(["x", "y"]).dictionary_encode(),
            "time": pyarrow.array([1, 2], pyarrow.timestamp("ns")),
            "day": [datetime.date(2020, 1, 2)] * 2,
            "picture": [b"\xff", b""],
        }
    )
    assert read(saved(as_parquet(table))) == [("é", "x"), ("", "y")]
    assert read("t", label_column="day")[0] == ("é", "2020-01-02")


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx", "t.jsonl.zst"])
def test_a_format_that_is_read_from_its_end_may_come_through_a_pipe(name):
    reader, writer = os.pipe()
    with open(reader):
        with open(writer, "wb") as pipe:
            pipe.write(FORMATS[name](ROWS))
        assert read(f"/dev/fd/{reader}") == EXAMPLES


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx", "t.jsonl.zst", "t.feather", "t.arrow"])
def test_damage_gives_a_message_or_as_many_rows(name):
    whole, draw = FORMATS[name](ROWS), random.Random(0)
    with pytest.raises(UserError, match="damaged or cut short"):
        read(saved(whole[:-20]))
    for _ in range(40):
        place = draw.randrange(len(whole))
        try:
            found = read(saved(whole[:place] + draw.randbytes(1) + whole[place + 1 :]))
        except UserError:
            continue
        assert len(found) == len(ROWS)


def test_a_parquet_file_past_the_limit_is_refused_unread(monkeypatch):
    monkeypatch.setattr(arrow, "MAX_ROWS", 2)
    monkeypatch.setattr(arrow, "records_of", None)
    with pytest.raises(UserError, match="over the limit of 2 rows"):
        read(saved(as_parquet(ROWS, row_group_size=1)))


def test_a_pyarrow_that_does_not_load_is_named(monkeypatch):
    path = saved(as_parquet(ROWS))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match="pip install 'pyarrow<26'"):
        read(path)


def test_a_workbook_as_people_lay_it_out(capsys):
    table = [
        ["Tickets of May"],
        [],
        [None, "Text", "Label "],
        [None, 12, True, "a note"],
        [],
        [None, "b_x000D_\nc", 0.0],
    ]
    other = [["text", "label"], ["other", 1]]
    assert read(saved(as_sheets(hidden=other, notes=[["Read me"]], table=table))) == [("12", "true"), ("b\nc", "0")]
    assert "are not used, such as D4" in capsys.readouterr().err
    assert read(saved(as_sheets(first=other, second=table))) == [("other", "1")]
    assert "only the sheet 'first' is read, though 'second'" in capsys.readouterr().err
    with pytest.raises(UserError, match="t, row 3, has no label"):
        read(saved(as_sheets(table=[*other, ["b"]])))
    with pytest.raises(UserError, match=r"no column 'text'.*'sentence'"):
        read(saved(as_sheets(table=[["sentence", "label"]])))


def with_sheet_changed(book, change):
    with zipfile.ZipFile(io.BytesIO(book)) as old, zipfile.ZipFile(held := io.BytesIO(), "w", 8, True, 1) as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith("sheet1.xml") else old.read(name))
    return saved(held.getvalue())


def test_a_formula_counts_as_its_stored_value(capsys):
    book = as_sheets(table=[["text", "label"], ["=1+1", "x"]])
    assert read(with_sheet_changed(book, lambda xml: re.sub(rb"<v ?/>|<v></v>", b"<v>2</v>", xml))) == [("2", "x")]
    assert not capsys.readouterr().err
    assert read(saved(book)) == [("", "x")]
    assert "cell A2, has a formula with no stored value" in capsys.readouterr().err


def test_a_sheet_that_understates_its_size_is_read_whole():
    book = FORMATS["t.xlsx"](ROWS)
    assert read(with_sheet_changed(book, lambda xml: xml.replace(b'ref="A1:B4"', b'ref="A1:A2"'))) == EXAMPLES


def test_a_zip_bomb_is_refused():
    with pytest.raises(UserError, match=r"unpacks to .* 200 times its size"):
        read(with_sheet_changed(FORMATS["t.xlsx"](ROWS), lambda xml: xml + b" " * (17 << 20)))


def documents(path, **flags):
    return [each.text for each in Corpus(make_settings(CorpusSettings, {"corpus": path, **flags})).passages()]


@pytest.mark.parametrize("write", [as_parquet, as_feather, lambda rows: zstandard(as_json_lines(rows))])
def test_a_corpus_has_a_document_in_each_row(write):
    path = saved(write([{"id": 1, "Body": "One.\r\nTwo."}, {"id": 2, "Body": None}, {"id": 3, "Body": "é"}]))
    assert documents(path, text_field="body") == ["One.\nTwo.", "é"]
    with pytest.raises(UserError, match="--text_field: 'id', 'Body'"):
        Corpus(CorpusSettings(corpus=(path,)))
    with pytest.raises(UserError, match="holds 1 in 'id', not text"):
        Corpus(CorpusSettings(corpus=(path,), text_field="id"))


def test_a_parquet_corpus_of_one_row_group_is_never_held():
    draw = random.Random(0)
    path = saved(
        as_parquet([{"text": draw.randbytes(2000).hex()} for _ in range(6000)], compression="none", write_batch_size=64)
    )
    before, most, reached = pyarrow.total_allocated_bytes(), 0, []
    tracemalloc.start()
    for number, passage in enumerate(Corpus(CorpusSettings(corpus=(path,))).passages(), 1):
        if number % 2000 == 0:
            most = max(most, pyarrow.total_allocated_bytes() - before)
            reached.append(round(3 * passage.bytes_read / os.path.getsize(path)))
    most += tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert most < os.path.getsize(path) / 3 and reached == [1, 2, 3]


_PARAGRAPHS = st.lists(st.text("ab <&é", min_size=1).map(str.strip).filter(bool), min_size=1, max_size=3)


@given(
    st.lists(st.tuples(st.text('Ab"&', min_size=1), _PARAGRAPHS), min_size=1), st.sampled_from([bytes, gzip.compress])
)
def test_wikiextractors_output_has_a_document_for_each_article(articles, compress):
    def article(title, paragraphs):
        body = "\n\n".join(paragraphs).replace("&", "&amp;").replace("<", "&lt;")
        return f'<doc id="7" url="wiki?curid=7" title="{title}">\r\n{title}\n\n{body}\n\n</doc>\n'

    path = saved(compress("".join(article(*each) for each in articles).encode()))
    assert documents(path) == ["\n".join(paragraphs) + "\n" for _, paragraphs in articles]
