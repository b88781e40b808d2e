"""Rows from each kind of tokenizer, against the library's own encoding."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtf_bert import UserError
from mtf_bert.tasks.classification.labels import find_head
from mtf_bert.text.labelled import LabelledText
from mtf_bert.tokenization import tokenizer as module
from mtf_bert.tokenization.tokenizer import Tokenizer, warn_of_lost_text
from mtf_bert.tokenization.vocabulary import SPECIAL_TOKENS, Vocabulary, listable
from mtf_bert.tokenization.vocabulary_files import read_vocabulary

VOCABULARY = Vocabulary.of([*SPECIAL_TOKENS, "a", "##a", "b", ",", "北"])
KOREAN = [*SPECIAL_TOKENS, "영화", "정말", "좋다"]


@given(st.lists(st.sampled_from(["a", "aaa ", "b", ",", "北", " " * 700, "a" * 1500, "a" * 99, "[MASK]", "\0"])))
def test_a_text_read_in_parts_has_the_same_ids(pieces):
    text = "".join(pieces) * 5
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "_PART", 1024)
        assert Tokenizer(VOCABULARY, 1 << 16).row(text)["input_ids"] == VOCABULARY.tokenizer().encode(text).ids


def test_little_of_a_very_long_line_is_tokenized(monkeypatch):
    tokenizer, read = Tokenizer(VOCABULARY, 8), []
    whole = tokenizer._tokenize
    monkeypatch.setattr(tokenizer, "_tokenize", lambda text: read.append(len(text)) or whole(text))
    row = tokenizer.row("a b " * (4 << 20))
    assert row["input_ids"] == [2, 5, 7, 5, 7, 5, 7, 3] and row["_is_cut"] and 0 < sum(read) < 100_000


def test_accents_are_kept_where_stripping_would_take_korean_apart():
    assert Tokenizer(Vocabulary.of(KOREAN), 8).row("영화 정말 좋다")["input_ids"] == [2, 5, 6, 7, 3]


def test_many_unknown_tokens_draw_a_warning_with_their_share(capsys):
    tokenizer = Tokenizer(Vocabulary.of([*KOREAN, "a"], True, True), 8)
    warn_of_lost_text([[tokenizer.row("a a")]], tokenizer, "to train on")
    assert not capsys.readouterr().err
    warn_of_lost_text([[tokenizer.row("영화 정말 좋다 a")]], tokenizer, "to train on")
    assert "75% of the tokens to train on are [UNK]" in capsys.readouterr().err


@pytest.mark.parametrize(("label", "kind"), [("0.5", None), (("a", "b"), None), ("3", "regression")])
def test_labels_that_are_all_the_same_draw_a_warning(label, kind, capsys):
    find_head([LabelledText("a", None, label, "t.csv, line 2,")] * 3, kind)
    assert "every row of t.csv has the same label" in capsys.readouterr().err


@given(st.lists(st.sampled_from(["", "a b", "[unused0]", "[unused1]", "[unused01]", "a"]), max_size=4))
def test_a_placeholder_never_takes_a_real_tokens_name(tokens):
    changed = [new for old, new in zip(tokens, listable(tokens), strict=True) if new != old]
    assert len(changed) == len(set(changed) - set(tokens)) == sum(each in ("", "a b") for each in tokens)


def test_a_tokenizer_json_as_the_vocab_file():
    library = VOCABULARY.tokenizer()
    library.save("tokenizer.json")
    assert read_vocabulary("tokenizer.json", None, None) == VOCABULARY
    library.post_processor = None
    library.save("tokenizer.json")
    with pytest.raises(UserError, match="post_processor"):
        read_vocabulary("tokenizer.json", None, None)
    Path("tokenizer.json").write_text('{"model": 1}')
    with pytest.raises(UserError, match="is no tokenizer"):
        read_vocabulary("tokenizer.json", None, None)
