import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from mtf_bert import UserError
from mtf_bert.config.declare import make_settings
from mtf_bert.config.finetuning import TableSettings
from mtf_bert.config.heads import Head
from mtf_bert.tasks.classification import glue
from mtf_bert.tasks.classification.labels import find_head, numbered
from mtf_bert.tasks.tagging import reader as conll
from mtf_bert.tasks.tagging.tags import entities
from mtf_bert.text.labelled import read_texts
from mtf_bert.text.rows import Wanted
from mtf_bert.text.tables import looks_like_table, parse_table
from tests.support.reading import read_conll


def read(content, name="t.csv", **flags):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    settings = make_settings(TableSettings, flags)
    examples = read_texts(name, settings, None, True)
    head = find_head(examples, settings.label_type)
    return (
        head.kind,
        head.labels,
        [(x.text, getattr(x.label, "tolist", lambda x=x: x.label)()) for x in numbered(examples, head)],
    )


@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"a, ""b""",1\n,0\n',
        'My data\r\n\r\n Text ;LABEL;\r\n"a, ""b""";1.0;\r\n;;\r\n;0,0;\r\n'.encode("utf-8-sig"),
        'text\tlabel\na, "b"\t1\n\t0'.encode("utf-16"),
        'text\tlabel\n"a, ""b"""\t 1\n\t0',
        'sep=|\nlabel|text\n1|a, "b"\nlabel|text\n0|\n',
        'Exported,2024-01-01\nBy,me\ntext,label\n"a, ""b""",1.000000\n,0.\n',
        'Text, labelled in May\nOne, two\ntext\tlabel\na, "b"\t1.000\n\t0.000',
        '{"text": "a, \\"b\\"", "label": 1}\n\n{"Text": null, "label": "0"}\n',
        json.dumps([{"text": 'a, "b"', "label": 1.0}, {"text": "", "label": 0}], indent=1),
    ],
    ids=lambda _: "",
)
def test_however_it_was_saved(content):
    assert read(content) == ("classification", ("0", "1"), [('a, "b"', 1), ("", 0)])


def test_a_bare_quote_in_a_tsv_swallows_no_row():
    assert read('text\tlabel\n"a\t0\nb"\t1\n', "t.tsv")[2] == [('"a', 0), ('b"', 1)]
    assert read('text\tlabel\n "a\t0\nb"\t1\n', "t.tsv")[2] == [(' "a', 0), ('b"', 1)]


def test_one_column_keeps_empty_and_header_like_texts():
    table = parse_table('text\nfirst\n""\nText\n\nlast\n', "t.csv", Wanted("text"))
    assert [row.cells["text"] for row in table.rows] == ["first", "", "Text", "last"]


@given(st.lists(st.text('ab,;|"\t\n é', max_size=8).map(str.strip), min_size=2, max_size=6), st.sampled_from(",;\t|"))
def test_what_the_csv_module_writes_reads_back(texts, separator):
    # Such a TSV can also be read with its quotes as plain text, and then it is.
    assume(not (separator == "\t" and any("\t" in text and "\n" in text for text in texts)))
    file = io.StringIO()
    csv.writer(file, delimiter=separator).writerows(
        [("text", "label"), *((text, n % 2) for n, text in enumerate(texts))]
    )
    assert read(file.getvalue())[2] == [(text, n % 2) for n, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("text", "is_table", "is_said"),
    [
        ('"text","id"\n"a",1\n', True, False),
        ("\ntext\na, b\n", True, False),
        ("Text, Review id\na,1\n", True, True),
        ("Reviews\n\ntext\ttext pair\na\tb\n", True, True),
        ("call, text, or write\nfine\nyes, please\n", False, False),
        ("a cat\ta dog\ntext\tmessage\ncar\tauto\n", False, False),
        ("Exported,2024-01-01\nBy,me\ntext,label\na,1\n", True, True),
        ("first\ntext\nthird\n", False, False),
        ("", False, False),
    ],
)
def test_a_table_is_told_from_plain_lines(text, is_table, is_said, capsys):
    assert (
        looks_like_table(text, "f.txt", Wanted("text", others=["label"])),
        "as a table" in capsys.readouterr().err,
    ) == (is_table, is_said)


def test_a_head_keeps_labels_that_were_stored_with_zeros():
    head = Head("classification", ("2.000", "7.000"))
    Path("t.csv").write_text("text,label\na,7.000\nb,2\n")
    assert [each.label for each in numbered(read_texts("t.csv", TableSettings(), None, True), head)] == [1, 0]


def test_kinds_of_label():
    assert read("text;label\na;2,5\nb;4\n") == ("regression", ("score",), [("a", [2.5]), ("b", [4.0])])
    assert read("text,label\na,10\nb,9\n")[1] == ("9", "10")
    assert read("text,label\na,1\nb,5\n", label_type="regression")[2] == [("a", [1.0]), ("b", [5.0])]
    several = ("multilabel", ("x", "y"), [("a", [1.0, 1.0]), ("b", [0.0, 0.0])])
    assert read("text,label\na,y; x\nb,\n", label_separator=";") == several
    assert read("text,label\na,\"['x', 'y']\"\nb,[]\n") == several
    assert read('text,label\na,"1,0"\nb,1\n', label_separator=",")[2] == [("a", [1.0, 1.0]), ("b", [0.0, 1.0])]
    assert read("text,label\na,\u00e9\nb,e\u0301\nc,x\n")[1] == ("x", "\u00e9")
    with pytest.raises(UserError, match="--label_separator"):
        read("text,label\na,x;y\nb,x\n", label_type="multilabel")
    assert read("text,x,y\na,1,TRUE\nb,0,0\n", label_column="x,y") == several
    assert read("text,1.0,2.0\na,1,1\nb,0,0\n", label_column="1.0,2.0")[2] == several[2]
    assert read('{"text": "a", "label": ["x", "y"]}\n{"text": "b", "label": []}') == several


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("sentence,label\na,1\n", "--text_column, from: 'sentence', 'label'"),
        ("text,label\na,b,1\n", "line 2, has 3 fields"),
        ('text,label\nx,0\n"a,1\nb,0\n', "line 3, has a double quote"),
        ("text,label\na,1\n\nb,\n", "line 4, has no label"),
        ("text,label\na,x|y\nb,x\nc,y\n", "--label_separator"),
        ("text;label\na;1,234\nb;2,500\n", "thousands"),
        ("text,label\na,1.5\nb,2.5\nc,n/a\n", "line 4, has 'n/a' where a number"),
        ("text,label,label\na,1,2\n", "two columns"),
        ("text,label\n", "no rows"),
        ("id\tsentence\n1\tfirst\n2\tcall, text, label\n3\tyes, no, 1\n", "no column 'text'"),
        ('{"text": "a", "label": 1}\n{"text"\n', "line 2"),
    ],
)
def test_bad_tables(content, message):
    with pytest.raises(UserError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("mrpc", [3668, 408, 1725]),
        ("cola", [8551, 1043, 1063]),
        ("rte", [2490, 277, 3000]),
        ("stsb", [5749, 1500, 1379]),
        ("sst2", [67349, 872, 1821]),
        ("wnli", [635, 71, 146]),
        ("mnli", [1] * 5),
        ("qnli", [1] * 3),
        ("qqp", [1] * 3),
        ("xnli", [4, 1, 1]),
    ],
)
def test_benchmarks(shared, name, counts):
    folder = glue.benchmark_folder(name, str(shared / ("glue" if counts[0] > 4 else "glue_layout_samples")))
    benchmark = glue.BENCHMARKS[name]
    files = [(file, True) for file in (benchmark.train.format("zh"), *benchmark.evaluation.values())]
    files += [(file, False) for file in benchmark.test.values()]
    found = [
        numbered(glue.read_benchmark(name, f"{folder}/{file}", "zh", None, has), benchmark.head) for file, has in files
    ]
    assert list(map(len, found)) == counts


def test_wnut(shared):
    names = ("wnut17train.conll", "emerging.dev.conll", "emerging.test.annotated")
    assert [len(read_conll(str(shared / "wnut17" / name))) for name in names] == [3394, 1009, 1287]


def test_conll():
    found = conll.parse_conll("-DOCSTART- -X- O\n\n# id = 1\n#go NN B-x\nto IN O\n \t\nit PRP O", "f", True)
    assert [(each.words, each.tags, each.line) for each in found] == [
        (("#go", "to"), ("B-x", "O"), 4),
        (("it",), ("O",), 7),
    ]
    with pytest.raises(UserError, match="line 2, has 1 fields"):
        conll.parse_conll("a O\nb\nc O\n", "f", True)
    with pytest.raises(UserError, match="CoNLL-U"):
        conll.parse_conll("# id d domain=en\n1 a X _\n2 b X _\n", "f", True)
    assert conll.looks_tagged("EU NNP B-ORG\nrejects VBZ O\n") and not conll.looks_tagged("a plain line\n")
    tags = ["I-a", "I-a", "B-a", "I-b", "O", "S-a", "B-a", "E-a", "I-a"]
    assert entities(tags) == [("a", 0, 2), ("a", 2, 3), ("b", 3, 4), ("a", 5, 6), ("a", 6, 8), ("a", 8, 9)]


def test_a_benchmark_file_that_a_spreadsheet_saved_again():
    Path("dev.tsv").write_text('SST-2\n\nSentence;Label\n"a ""b""; c";1\n')
    assert [(each.text, each.label) for each in glue.read_benchmark("sst2", "dev.tsv", "en", None, True)] == [
        ('a "b"; c', "1")
    ]


@pytest.mark.parametrize("separator", "\t,;")
@pytest.mark.parametrize(("quoting", "spare"), [(csv.QUOTE_ALL, []), (csv.QUOTE_MINIMAL, [""])])
def test_cola_that_a_spreadsheet_saved_again(separator, quoting, spare):
    rows = [["ab", "1", "", '"Yes," he said; no.'], ["ab", "0", "*", "Him ran."]]
    with open("dev.tsv", "w", newline="") as file:
        csv.writer(file, delimiter=separator, quoting=quoting).writerows(row + spare for row in rows)
    found = glue.read_benchmark("cola", "dev.tsv", "en", None, True)
    assert [(each.text, each.label) for each in found] == [(row[3], row[1]) for row in rows]
