"""Tagged sentences in JSON Lines, Parquet and CoNLL-U."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtf_bert import UserError
from mtf_bert.commands.inference import read_inputs
from mtf_bert.config.heads import Head
from mtf_bert.tasks.problem import Problem
from mtf_bert.tasks.tagging.conllu_reader import parse_conllu
from mtf_bert.tasks.tagging.kind import TaggingKind
from tests.support.formats import as_json_lines, as_parquet, saved
from tests.support.reading import problem_of
from tests.support.settings import PredictSettings, TaskSettings

NAMES = ["O", "I-x", "B-x"]
WORDS = st.text("a_#é 中,", min_size=1, max_size=3).filter(lambda word: word == " ".join(word.split()))
SENTENCES = st.lists(st.lists(st.tuples(WORDS, st.sampled_from(NAMES)), min_size=1, max_size=3), max_size=3).map(
    lambda sentences: [[("a", "O"), ("b", "B-x")], *sentences]
)


def tagged(source, **flags):
    return [list(zip(each.words, each.tags, strict=True)) for each in problem_of(source, **flags).train]


def rows_of(sentences, tag=str):
    return [
        {"tokens": [word for word, _ in each], "pos_tags": [7] * len(each), "ner_tags": [tag(x) for _, x in each]}
        for each in sentences
    ]


@settings(max_examples=20)
@given(SENTENCES)
def test_lists_of_words_and_tags_read_back(sentences):
    named, numbered = rows_of(sentences), rows_of(sentences, NAMES.index)
    assert tagged(named) == tagged(saved(as_json_lines(named))) == tagged(saved(as_parquet(named))) == sentences
    assert tagged(saved(json.dumps(numbered, indent=1)), labels=NAMES) == sentences


@pytest.mark.parametrize("kind", ["List", "Sequence"])
def test_parquet_names_its_numbered_tags(kind):
    import pyarrow

    features = {"ner_tags": {"feature": {"names": NAMES, "_type": "ClassLabel"}, "_type": kind}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pyarrow.Table.from_pylist([{"tokens": ["a", "b"], "ner_tags": [2, 0]}], metadata=metadata)
    found = problem_of(saved(as_parquet(table)))
    assert (list(found.head.labels), found.train[0].tags) == (NAMES, ("B-x", "O"))


def test_numbers_without_names_draw_a_warning(capsys):
    path = saved(as_json_lines([{"words": ["a", "b", "c"], "tags": [10, 0, 2]}]))
    assert problem_of(path).head.labels == ("0", "2", "10") and "name them in order" in capsys.readouterr().err
    kind, flags = TaggingKind(), TaskSettings()
    sentences = kind.read(saved(as_json_lines([{"words": ["a", "b"], "tags": [2, 0]}])), flags, None, True)
    problem = kind.training.prepare(
        Problem("t", flags, evaluations={"": sentences}), Head("tagging", tuple(NAMES)), None, False
    )
    assert problem.evaluations[""][0].tags == ("B-x", "O") and "0 = O, 1 = I-x" in capsys.readouterr().err


def test_flags_name_other_columns(capsys):
    rows = [{"Parts": ["a", 7], "Kind": ["X", "Y"], "ner_tags": ["O", "O"]}]
    assert tagged(rows, text_column="parts", label_column="kind") == [[("a", "X"), ("7", "Y")]]
    assert capsys.readouterr().err == "note: rows has a column that is not used: 'ner_tags'.\n"


def test_a_table_of_labelled_texts_stays_one_though_it_lists_tokens():
    rows = [{"text": "a", "tokens": ["a"], "tags": ["X"], "label": label} for label in "xy"]
    assert problem_of(rows).head.kind == "classification"


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ({"tokens": ["a"], "ner_tags": ["O", "O"]}, {}, "line 2, has 1 words and 2 tags"),
        ({"tokens": "a b", "ner_tags": ["O", "O"]}, {}, "line 2, has 'a b' in 'tokens', where tagging needs a list"),
        ({"tokens": ["a"]}, {}, "line 2, has None in 'ner_tags'"),
        ({"tokens": [None], "ner_tags": ["O"]}, {}, "line 2, has None among its 'tokens'"),
        ({"tokens": ["a"], "ner_tags": [None]}, {}, "line 2, has no tag for word 1"),
        ({"tokens": ["a"], "ner_tags": [3]}, {"labels": NAMES}, "line 2, has the tag 3, and only 3 are named"),
        ({}, {"label_column": "ner", "task_name": "tagging"}, "no column 'ner'"),
    ],
)
def test_what_is_wrong_with_a_row_is_named(row, flags, message):
    with pytest.raises(UserError, match=message):
        problem_of(saved(as_json_lines([{"tokens": ["a", "b"], "ner_tags": [0, 1]}, row])), **flags)


def test_each_row_to_predict_is_words_or_a_text():
    def inputs(rows):
        return [x for x, _ in read_inputs(TaggingKind(), PredictSettings(predict_file=saved(as_parquet(rows))))]

    assert [each.words for each in inputs([{"tokens": ["a", "b c"]}, {"tokens": []}])] == [("a", "b c"), ()]
    assert inputs([{"text": "a b"}]) == ["a b"]


def line(number, word, upos="_", xpos="_"):
    return f"{number}\t{word}\t_\t{upos}\t{xpos}\tCase=Nom\t_\t_\t_\tSpaceAfter=No\n"


@given(SENTENCES, st.booleans(), st.sampled_from(["\n", "\r\n"]))
def test_conllu_reads_back_without_contractions_and_empty_nodes(sentences, has_extras, ending):
    def block(sentence):
        words = [line(n, word, tag, tag.lower()) for n, (word, tag) in enumerate(sentence, 1)]
        return "".join(["# text = a\n", line("1-2", "ab"), *words, line("1.1", "c")] if has_extras else words)

    path = saved("\n".join(map(block, sentences)).replace("\n", ending))
    assert tagged(path) == sentences
    lower = [[(word, tag.lower()) for word, tag in each] for each in sentences]
    assert tagged(path, label_column="XPOS") == tagged(path, label_column="5") == lower


@pytest.mark.parametrize(
    ("rest", "column", "message"),
    [
        ("2\tb\t_\tX\n", "upos", "line 2, is not a line of CoNLL-U"),
        (line("two", "b"), "upos", "line 2, is not a line of CoNLL-U"),
        (line(1, "b"), "upos", "line 2, has word 1 where word 2 is due"),
        ("", "pos", "'pos' is not a column of CoNLL-U"),
    ],
)
def test_what_is_wrong_with_conllu_is_named(rest, column, message):
    with pytest.raises(UserError, match=message):
        parse_conllu(line(1, "a") + rest, "f", column)


def test_a_word_in_conllu_may_hold_spaces():
    assert parse_conllu(line(1, "b  c"), "f", "upos")[0].words == ("b  c",)


def test_a_tag_in_conllu_is_placed_on_its_own_line():
    (sentence,) = parse_conllu("# a\n" + line(1, "a", "X") + line("2-3", "bc") + line(2, "b", "Y"), "f", "upos")
    assert list(sentence.placed_tags()) == [("X", "f, line 2,"), ("Y", "f, line 4,")]
