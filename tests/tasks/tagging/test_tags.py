"""Entities in every scheme, against the spans that were encoded and against a port of CoNLL's scorer."""

from pathlib import Path

import conlleval
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtf_bert import UserError
from mtf_bert.config.declare import make_settings
from mtf_bert.finetuning.reading import Stages, read_problem
from mtf_bert.tasks.registry import kind_of_file
from mtf_bert.tasks.tagging import reader as conll
from mtf_bert.tasks.tagging.tags import entities, entity_scores
from tests.support.settings import TaskSettings

SCHEMES = {"IOB": "BBII", "IOE": "EIIE", "IOBES": "SBIE", "BILOU": "UBIL", "BMES": "SBME"}  # alone, first, inner, last
FORMS = ("{mark}-{type}", "{mark}_{type}", "{type}-{mark}", "{mark}")
_PIECES = st.lists(st.tuples(st.sampled_from([None, "PER", "E-X"]), st.integers(1, 4)))


@given(_PIECES, st.sampled_from(list(SCHEMES.values())), st.sampled_from(FORMS), st.sampled_from([str, str.lower]))
def test_any_scheme_gives_back_the_entities_that_it_was_given(pieces, marks, form, cased):
    tags, expected = [], []
    for kind, length in pieces:
        own = marks[0] if length == 1 else marks[1] + marks[2] * (length - 2) + marks[3]
        expected += [(cased(kind) if "type" in form else "", len(tags), len(tags) + length)] if kind else []
        tags += [cased(form.format(mark=mark, type=kind) if kind else "O") for mark in own]
    every = [cased(form.format(mark=mark, type=kind)) for mark in marks for kind in ("PER", "E-X")]
    assert entities(tags, every) == expected


@given(st.sampled_from(["BI", "IE", "BIES"]), st.sampled_from([("",), ("-a", "-b")]), st.data())
def test_any_sequence_scores_as_in_conlleval(marks, types, data):
    every = ["O", *(mark + kind for mark in marks for kind in types)]
    pairs = data.draw(st.lists(st.tuples(*[st.sampled_from(every)] * 2), min_size=1))
    counts = conlleval.evaluate(f"w {real} {found}" for real, found in pairs)["overall"]["chunks"]["stats"]
    scores = entity_scores(*([list(each)] for each in zip(*pairs, strict=True)), every).whole()
    assert scores["eval_f1"] == pytest.approx(2 * counts["correct"] / max(counts["gold"] + counts["pred"], 1))


def test_letters_among_parts_of_speech_are_no_marks():
    assert entities(["S", "S", "B"], ["N", "S", "B"]) == [("S", 0, 2), ("B", 2, 3)]


def test_a_tag_that_fits_no_scheme_is_named(capsys):
    conll.find_tags(conll.parse_conll("a B-x\nb X-x\nc O\n", "f", True))
    assert "line 2, has the tag 'X-x'" in capsys.readouterr().err


def read(**flags):
    return read_problem(make_settings(TaskSettings, flags), Stages(True, False, False), None, None, False)


def test_tags_in_another_column(capsys):
    Path("train.tsv").write_text("the\tB-FAC\tO\t\nmill\tI-FAC\tO\t\nfell\tO\tO\t\n")
    with pytest.raises(UserError, match=r"nothing to learn.*--label_column"):
        read(train_file="train.tsv")
    with pytest.raises(UserError, match="3 columns in all"):
        read(train_file="train.tsv", label_column="4")
    assert read(train_file="train.tsv", label_column="2").train[0].tags == ("B-FAC", "I-FAC", "O")
    assert "the tags in 2; not used: 3." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("conll_test.jsonl", '{"tokens":["Rain","fell"]}\n{"tokens":["Lima"]}\n', "classification"),
        ("conll_new.txt", "Rain fell on Oslo\nLima was very dry\n", "classification"),
        ("pos.conll", "Rain NOUN\nfell VERB\n", "tagging"),
        ("ncbi.tsv", "chest\tB\npain\tI\ntoday\tO\n", "tagging"),
    ],
)
def test_the_content_decides_before_the_name(name, content, kind):
    Path(name).write_text(content)
    assert kind_of_file(name, None).name == kind
