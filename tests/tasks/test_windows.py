import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtf_bert.config.heads import Head
from mtf_bert.tasks.squad.reader import Question, usable_for_training
from mtf_bert.tasks.squad.settings import AnswerSettings
from mtf_bert.tasks.squad.task import Squad
from mtf_bert.tasks.tagging.reader import Sentence
from mtf_bert.tasks.tagging.task import Tagging
from mtf_bert.tokenization.tokenizer import Tokenizer, windows
from mtf_bert.tokenization.vocabulary import SPECIAL_TOKENS, Vocabulary

VOCABULARY = Vocabulary.of([*SPECIAL_TOKENS, *"abc北京大学.", "##a", "##b"])


def answer_of_a_perfect_model(question, length=12, **settings):
    task = Squad("squad", Head("squad", ("start", "end"), 0.0), AnswerSettings(**settings))
    rows = task.encode(question, Tokenizer(VOCABULARY, length))
    logits = np.zeros((len(rows), length, 2), np.float32)
    for row, each in zip(rows, logits, strict=True):
        assert len(row["input_ids"]) <= length
        each[row["span"], [0, 1]] = 9
    return task.decode(question, rows, {"logits": logits})


@given(st.integers(0, 60), st.integers(1, 12), st.none() | st.integers(1, 30))
def test_windows_skip_nothing_whatever_the_stride(length, room, stride):
    parts = windows(length, room, stride)
    assert set().union(*parts) == set(range(length)) and max(map(len, parts)) <= room
    assert all(part.stop < length for part in parts[:-1])


@given(st.lists(st.sampled_from(["a", "ab", "É", "北京", "a\xa0b", "c."]), min_size=1, max_size=30), st.data())
def test_the_label_covers_the_answers_own_characters(words, data):
    place = data.draw(st.integers(0, len(words) - 1))
    context, start = "  ".join(words), sum(len(word) + 2 for word in words[:place])
    found = answer_of_a_perfect_model(Question("q", "a " * 20, context, (words[place],), start), doc_stride=1)
    assert found["answer"] == words[place] == context[found["start"] : found["end"]]


def test_chinese_without_spaces_and_no_valid_span():
    assert answer_of_a_perfect_model(Question("q", "a", "北京大学", ("京大",), 1))["answer"] == "京大"
    assert answer_of_a_perfect_model(Question("q", "a", "a b c", ()))["answer"] == ""
    assert answer_of_a_perfect_model(Question("q", "a", " ", ()))["answer"] == ""


def test_a_wrong_answer_start_is_repaired_or_skipped(capsys):
    context = "b a c " + "c " * 200 + "a"
    near, far = Question("near", "", context, ("a",), 5), Question("far", "", context, ("b",), 300)
    assert usable_for_training([near, far], "f", False) == [near] and near.answer_span() == (2, 3)
    assert "repaired 1 answer_start offsets; skipped 1 answers" in capsys.readouterr().err


@given(
    st.lists(st.tuples(st.sampled_from(["a", "abab", "c.c", "\u200b"]), st.sampled_from("OX")), min_size=1, max_size=20)
)
def test_every_word_gets_its_own_tag_back(tagged):
    sentence, task = Sentence(*zip(*tagged, strict=True)), Tagging("t", Head("tagging", ("O", "X")), AnswerSettings())
    rows = task.encode(sentence, Tokenizer(VOCABULARY, 7))
    tags = np.array([np.pad(row["tags"], (0, 7 - len(row["tags"]))) for row in rows])
    assert task.decode(sentence, rows, {"tags": tags, "scores": np.ones(tags.shape)})["tags"] == list(sentence.tags)


@pytest.mark.parametrize("length", [10, 11])
def test_pairs_are_cut_as_the_library_cuts_them(length):
    library = VOCABULARY.tokenizer()
    library.enable_truncation(length)
    for first in range(11):
        for second in range(1, 11):
            expected, found = (
                library.encode("a " * first, "b " * second),
                Tokenizer(VOCABULARY, length).row("a " * first, "b " * second),
            )
            assert (found["input_ids"], found["segment_ids"]) == (expected.ids, expected.type_ids)


def test_windows_of_a_pair_slide_over_the_longer_text():
    rows = Tokenizer(VOCABULARY, 8).windowed_rows("a a a a b b b b", "c", 4)
    assert [" ".join(VOCABULARY.tokens[n] for n in row["input_ids"]) for row in rows] == [
        "[CLS] a a a a [SEP] c [SEP]",
        "[CLS] b b b b [SEP] c [SEP]",
    ]
