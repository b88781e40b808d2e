"""What people's files hold besides their data, and round trips through each reader."""

import csv
import io
import json
import os
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from mtf_bert import UserError
from mtf_bert.cli.flags import parse_flags
from mtf_bert.config.declare import make_settings
from mtf_bert.config.finetuning import TableSettings
from mtf_bert.config.text import CorpusSettings
from mtf_bert.finetuning.reading import Stages, read_problem
from mtf_bert.layout.notation import parse_mesh, parse_rules
from mtf_bert.tasks.classification.labels import find_head
from mtf_bert.tasks.coreference.document import Document
from mtf_bert.tasks.coreference.predictions import predictions_as_conll
from mtf_bert.tasks.coreference.reader import parse_coref
from mtf_bert.tasks.squad.reader import read_squad
from mtf_bert.tasks.tagging import reader as conll
from mtf_bert.tasks.tagging.kind import TaggingKind
from mtf_bert.text.corpus import Corpus
from mtf_bert.text.labelled import read_texts
from mtf_bert.tokenization.tokenizer import Tokenizer
from mtf_bert.tokenization.vocabulary import SPECIAL_TOKENS, Vocabulary
from mtf_bert.tokenization.vocabulary_files import read_tokens
from tests.support.reading import read_conll
from tests.support.settings import TaskSettings

WORDS = st.text('abé中,"#', min_size=1, max_size=5)
ROWS = "text,label\n" + "good,pos\nbad,neg\n" * 10


def saved(text, name="f", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


def labels(text):
    return find_head(read_texts(saved(text), TableSettings(), None, True), None).labels


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ROWS + "fine,pos.\n", "line 22, has the label 'pos.', which counts as another than 'pos'"),
        (ROWS + "a,so so\nb,so_so\n", "line 23, has the label 'so_so'"),
        (ROWS + "fine,psos\n", "line 22, has the label 'psos', which occurs nowhere else"),
        ("id,text,label\n1,a,x\n2,b,y\nGrand total:,,2\n", "line 4, has 'Grand total:' and the label '2'"),
        ("text,label\na,1.5\nb,2.5\nAverage,2\n", "line 4, has 'Average'"),
        ("text,label\na,0\nb,1\nc,#DIV/0!\n", "'#DIV/0!' counts as a label"),
        ("label,text\nx,first\nsecond\ny,third\n", "line 3, ends before its 'text'"),
        ("text,label\n,x\n ,y\n", "no text in any row of 'text'"),
        ("text,text_pair,label\na,,x\nb,,y\n", "no text in any row of 'text_pair'"),
        ("text,label\n" + "".join(f"a,{n}%\n" for n in range(30)), "'0%', one of 30 that occur only once"),
    ],
    ids=lambda _: "",
)
def test_a_stray_label_is_named(text, message, capsys):
    labels(text)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "is_named"),
    [("id,text\n1,a\n2,b\nTotal,\n", True), ("text\naverage\nfine\naverage\n", False), ("text\nTotal\n", False)],
)
def test_a_total_among_texts_to_predict_is_named(text, is_named, capsys):
    assert len(read_texts(saved(text), TableSettings(), None, False)) == text.count("\n") - 1
    assert ("like a row of totals" in capsys.readouterr().err) == is_named


def test_a_total_that_adds_up_is_refused():
    with pytest.raises(UserError, match="line 5, has 'Total' and the label '2', like a row of totals"):
        labels("text,label\na,1\nb,0\nc,1\nTotal,2\n")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (ROWS + "total,pos\n", ("neg", "pos")),
        (ROWS + "\ufeff" + ROWS, ("neg", "pos")),
        ("text,label\na,-1\nb,\N{MINUS SIGN}1\nc,1\n", ("-1", "1")),
        ("text,label\na,C\nb,C++\nc,C#\nd,C-\n", ("C", "C#", "C++", "C-")),
        ("text,label\na,-1\nb,1.000000000000000000e+00\nc,1E+00\n", ("-1", "1")),
        ('{"text": "t", "label": "a\\ud83d"}\n{"text": "", "label": "b"}', ("a\ufffd", "b")),
    ],
    ids=lambda _: "",
)
def test_sound_labels_draw_no_warning(text, expected, capsys):
    assert labels(text) == expected and not capsys.readouterr().err


def test_two_keys_for_one_column():
    with pytest.raises(UserError, match="two columns named 'label'"):
        labels('{"text": "a", "label": 1, "Label": 0}')
    assert labels('{"text": "a", "label": 1, "id": 1, "ID": 2}\n{"text": "b", "label": 0}') == ("0", "1")


@given(
    st.lists(st.lists(st.tuples(WORDS, st.sampled_from(["O", "B-x", "I-x"])), min_size=1, max_size=4), min_size=1),
    st.sampled_from([" ", "\t", "  ", " \t", " NN "]),
    st.sampled_from(["", "\t", "\n", "\xa0"]),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_conll_reads_back(sentences, separator, gap, encoding):
    with_quotes = [word for each in sentences for word, _ in each if '"' in word]
    assume(not (with_quotes and all(word[2:] and word[0] == word[-1] == '"' for word in with_quotes)))  # as if quoted
    text = f"{gap}\r\n".join("".join(f"{word}{separator}{tag}\r\n" for word, tag in each) for each in sentences)
    found = read_conll(saved(text, encoding=encoding))
    assert [list(zip(each.words, each.tags, strict=True)) for each in found] == sentences


@given(st.lists(WORDS, min_size=1), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), st.sampled_from("\t "))
def test_conll_that_a_spreadsheet_saved(words, quoting, separator):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, quoting=quoting).writerows((word, "O") for word in words)
    assert [each.words for each in read_conll(saved(file.getvalue()))] == [tuple(words)]


def test_quotes_and_hashes_that_are_words():
    for text, words in [
        ('"hi" O\nall O\n', [('"hi"', "all")]),
        ("# SYM\n1 NUM\n\nwe PRON\n# SYM\n", [("#", "1"), ("we", "#")]),
        ('" O\n"," O\n', [('"', '","')]),
        ("# s1\na O\n\n# O\nb B-x\n\n#go HT\n\n# I-y\n", [("a",), ("#", "b"), ("#go",), ("#",)]),
    ]:
        assert [each.words for each in conll.parse_conll(text, "f", True)] == words
    assert conll.parse_conll('"hi"\nall\n', "f", False)[0].words == ('"hi"', "all")


def read_for_training(path, encoding=None, **settings):
    settings = make_settings(TaskSettings, {"train_file": path, **settings})
    return read_problem(settings, Stages(True, False, False), encoding, None, False).train


def test_a_pipe_is_read_whole_or_not_at_all():
    reading, writing = os.pipe()
    with open(reading):
        with open(writing, "w") as pipe:
            pipe.write("a B-x\n\nb O\n")
        assert len(read_for_training(f"/dev/fd/{reading}", task_name="tagging")) == 2
        with pytest.raises(UserError, match=r"is a pipe.*--task_name"):
            read_for_training(f"/dev/fd/{reading}")


def test_squad_in_an_older_encoding():
    question = {"id": 1, "question": "q", "answers": [{"text": "café", "answer_start": 0}]}
    text = json.dumps({"data": [{"paragraphs": [{"context": "café", "qas": [question]}]}]}, ensure_ascii=False)
    assert read_for_training(saved(text, encoding="cp1252"), "cp1252")[0].context == "café"


def test_a_header_in_a_conll_file_is_named(capsys):
    conll.find_tags(conll.parse_conll("word tag\na B-x\nb O\n", "f", True))
    assert "line 1, has the tag 'tag'" in capsys.readouterr().err


@given(st.lists(WORDS, min_size=1), st.data(), st.sampled_from([bool, int, str]), st.sampled_from([int, float, str]))
def test_squad_reads_back(words, data, boolean, number):
    place = data.draw(st.integers(0, len(words) - 1))
    start = sum(len(word) + 1 for word in words[:place])
    answers = [{"text": words[place], "answer_start": number(start)}]
    questions = [
        {"id": 1, "question": "q", "answers": answers, "is_impossible": boolean(False)},
        {"id": 2, "question": "q", "is_impossible": boolean(True)},
    ]
    text = json.dumps({"data": [{"paragraphs": [{"context": " ".join(words), "qas": questions}]}]})
    found = [(each.answers, each.answer_span()) for each in read_squad(saved(text, encoding="utf-8-sig"))]
    assert found == [((words[place],), (start, start + len(words[place]))), ((), None)]


@given(st.lists(WORDS, unique=True), st.sampled_from(["\n", "\r\n", " \n"]), st.sampled_from(["utf-8-sig", "utf-16"]))
def test_a_vocabulary_reads_back(words, ending, encoding):
    tokens = list(dict.fromkeys([*words, '"', *SPECIAL_TOKENS]))
    assert read_tokens(saved(ending.join(tokens), encoding=encoding)) == tokens


def test_a_vocabulary_that_a_spreadsheet_quoted():
    with pytest.raises(UserError, match="spreadsheet"):
        read_tokens(saved("\n".join([*SPECIAL_TOKENS, '""""', '","'])))


def test_the_tokenizer_keeps_line_numbers_as_ids_despite_repeats_and_broken_characters():
    tokenizer = Tokenizer(Vocabulary.of(["a", "a", *SPECIAL_TOKENS, "b"]), 16)
    assert tokenizer.row("a \ud83d b [MASK] c")["input_ids"] == [4, 1, 7, 6, 3, 5]


@given(st.lists(st.text("ab \r\n", min_size=1).filter(str.strip), min_size=1))
def test_json_lines_keep_their_words_apart(texts):
    path = saved("\n".join(json.dumps({"text": text}) for text in texts))
    found = Corpus(make_settings(CorpusSettings, {"corpus": path})).passages()
    assert [each.text.split() for each in found] == [text.split() for text in texts]


@given(
    st.dictionaries(*[st.text("ab_", min_size=1)] * 2), st.sampled_from([",", ";", " , "]), st.sampled_from([":", ": "])
)
def test_rules_read_back(rules, comma, colon):
    assert parse_rules(comma.join(map(colon.join, rules.items()))) == rules


def test_a_mesh_has_a_limit_on_axes():
    with pytest.raises(UserError, match="limit of 32 axes"):
        parse_mesh(",".join(f"a{n}:1" for n in range(33)))


@given(st.text("a =,é", min_size=1), st.sampled_from(["--text_column", "--text-column", "--TEXT_COLUMN"]))
def test_a_flag_reads_back(value, flag):
    for arguments in ([flag, value], [f"{flag}={value}"]):
        assert parse_flags(TableSettings, arguments) == ({"text_column": value}, [])


def test_formulas_stay_text_in_written_tags(tmp_path):
    formulas = ["=1+1", "=A1", "@SUM(A:A)", '"=NOW()"', "-x|y!A0", "+HYPERLINK(x)", "+A1", "-2+3", "=B:B", "=total"]
    plain = ["@name", "-LRB-", "=)", "=", "-5", "-5.5", "f(x)"]
    words = formulas + plain
    texts = TaggingKind().prediction_files((), [{"words": words, "tags": ["O"] * 17}])
    (tmp_path / "predictions.conll").write_text(texts["predictions.conll"])
    (found,) = read_conll("predictions.conll")
    assert list(found.words) == [f"'{word}" for word in formulas] + plain
    written = predictions_as_conll([Document("d", 0, (tuple(words),), ())], [{"clusters": []}])
    assert list(parse_coref(written, "f")[0].words) == list(found.words)
