"""Tagged sentences in tables with a word a row, and in files that were saved again."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtf_bert import UserError
from mtf_bert.commands.inference import read_inputs
from mtf_bert.tasks.tagging.kind import TaggingKind
from tests.support.formats import FORMATS, saved
from tests.support.reading import problem_of
from tests.support.resaved import resaved
from tests.support.settings import PredictSettings

SENTENCES = [
    [("Zoë", "B-PER"), (",", "O"), ("null", "O"), ("text", "O"), (";", "O")],
    [('"', "O"), ("New", "B-LOC"), ("York", "I-LOC"), ("1984", "O"), ('"', "O")],
    [("Go", "O"), ("!", "O")],
]
WORDS = [(number, place, *pair) for number, each in enumerate(SENTENCES, 1) for place, pair in enumerate(each, 1)]
APART = [list(row) for each in SENTENCES for row in (*each, ("", ""))]
LAYOUTS = {
    "ids": [["sentence_id", "words", "labels"], *([n, word, tag] for n, _, word, tag in WORDS)],
    "Kaggle": [
        ["Sentence #", "Word", "POS", "Tag"],
        *([f"Sentence: {n}" if place == 1 else "", word, "X", tag] for n, place, word, tag in WORDS),
    ],
    "positions": [["id", "token", "ner"], *([place, word, tag] for _, place, word, tag in WORDS)],
    "empty rows": [["word", "tag"], *APART],
    "lists": [["tokens", "ner_tags"], *(list(map(list, zip(*each, strict=True))) for each in SENTENCES)],
    "spaces": [["text", "tags"], *(list(map(" ".join, zip(*each, strict=True))) for each in SENTENCES)],
    "no header": APART,
    "ids, no header": [[n + 4, word, tag] for n, _, word, tag in WORDS],
}


def tagged(source, **flags):
    return [list(zip(each.words, each.tags, strict=True)) for each in problem_of(source, **flags).train]


def words_to_tag(path):
    return [each.example.words for each in read_inputs(TaggingKind(), PredictSettings(predict_file=path))]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_however_it_was_saved(layout):
    for name, content in resaved(LAYOUTS[layout], "no header" not in layout):
        assert tagged(saved(content, name), task_name="tagging") == SENTENCES, name
    assert tagged("plain.csv") == tagged("plain.tsv") == SENTENCES


@pytest.mark.parametrize("layout", [each for each in LAYOUTS if each != "spaces"])
def test_the_same_files_give_words_to_tag(layout):
    expected = [tuple(word for word, _ in each) for each in SENTENCES]
    for name, content in resaved(LAYOUTS[layout], "no header" not in layout):
        if name in ("plain.csv", "plain.tsv", "windows.CSV", "pandas.jsonl"):
            assert words_to_tag(saved(content, name)) == expected, name
            run = problem_of(name, task_name="tagging", predict_file=name)
            assert [each.words for each in run.tests[""]] == expected, name


@settings(max_examples=15)
@given(st.lists(st.lists(st.text('a1,;"#é', min_size=1, max_size=2), min_size=1, max_size=3), max_size=3))
def test_any_words_read_back(sentences):
    expected = [[(word, "O") for word in each] for each in sentences] + [[("b", "B-x"), ("c", "O")]]
    rows = [{"sentence_id": n, "word": word, "tag": tag} for n, each in enumerate(expected) for word, tag in each]
    for source in (rows, *(saved(FORMATS[name](rows), name) for name in ("t.csv", "t.parquet", "t.xlsx"))):
        assert tagged(source) == expected


def test_conll_with_a_title_or_a_header():
    body = "\n".join(" ".join(row) for row in APART)
    assert tagged(saved(f"Our data\n\n{body}")) == tagged(saved(f"word tag\n{body}")) == SENTENCES


def test_raw_texts_beside_sentence_ids_stay_texts():
    path = saved("sentence_id,text\n1,Hello\n2,Go home\n", "t.csv")
    assert [x.example for x in read_inputs(TaggingKind(), PredictSettings(predict_file=path))] == ["Hello", "Go home"]


def test_words_with_no_end_of_sentence_draw_a_warning(capsys):
    assert len(tagged(saved("word,tag\na,O\nb,B-x\n", "t.csv"))) == 1
    assert "nothing says where a sentence ends" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\tO\nb\tB-LOC,B-ORG\nc\tB-LOC\n", "line 2, has 'B-LOC,B-ORG', which joins several tags"),
        ("a\tO\nb\tO|I-ORG\nc\tB-LOC\n", r"line 2, has 'O\|I-ORG', which joins"),
        ("sentence_id,word,tag\n1,a,O\n1,,B-x\n", "line 3, has no word"),
        ("sentence_id,word,tag\n1,a,O\n1,b,\n", "line 3, has no tag"),
        ("text,label\nA fine film.,good\nA dull film.,bad\n", "--task_name classification"),
        ("d\ta\tO\nd\tb\tO\nd\tc\tB-x\nd\te\tO\n", "repeats the value in its first column"),
    ],
)
def test_what_is_wrong_is_named(content, message):
    with pytest.raises(UserError, match=message):
        tagged(saved(content), task_name="tagging")
