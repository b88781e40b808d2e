from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtf_bert import UserError
from mtf_bert.commands.preparation import make_vocabulary
from mtf_bert.text.sentences import split_sentences
from mtf_bert.tokenization.corpus_encoder import corpus_tokenizer, sentence_encoder
from mtf_bert.tokenization.vocabulary import SPECIAL_TOKENS, Vocabulary
from mtf_bert.tokenization.vocabulary_files import read_tokens
from tests.support.samples import make_corpus

TOKENS = [*SPECIAL_TOKENS, *'ae.!"[]中。éA', "##a", "##e", "##é", "ae", "mask"]


def test_training_gives_the_same_vocabulary_every_time():
    Path("c.txt").write_text(make_corpus(40) + "Zürich 中文")
    first, *others = (make_vocabulary(corpus="c.txt", vocab_size=150, output=f"{n}.txt") for n in range(4))
    assert others == [first] * 3 and len(first) == 150
    assert read_tokens("0.txt") == list(first.tokens)
    assert first.ids["[UNK]"] not in sentence_encoder(first)(Path("c.txt").read_text())
    with pytest.raises(UserError, match="already holds"):
        make_vocabulary(corpus="c.txt", output="c.txt")


@given(st.text('aeAé.!" \n\t\x0b\x1c\x85\xa0\u0301\u2028中。', max_size=40), st.booleans())
def test_by_sentence_and_word_gives_the_librarys_ids(text, lines_are_sentences):
    vocabulary = Vocabulary.of(TOKENS, True)
    ids = [n for part in split_sentences(text, lines_are_sentences) for n in sentence_encoder(vocabulary)(part)]
    assert ids == corpus_tokenizer(vocabulary).encode(text, add_special_tokens=False).ids


def test_casing_and_accents_are_separate_and_special_tokens_stay_text():
    def tokens(text, *casing):
        return [TOKENS[n] for n in sentence_encoder(Vocabulary.of(TOKENS, *casing))(text)]

    assert tokens("A é", True, True) == ["a", "e"]
    assert tokens("A é", True, None) == ["a", "é"]  # this vocabulary has accents
    assert Vocabulary.of(["a", "b"]).casing == {"lower_case": True, "strip_accents": True}
    assert tokens("A é", True, False) == ["a", "é"]
    assert tokens("A é", False, None) == ["A", "é"]
    assert tokens("[MASK]", True) == ["[", "mask", "]"]


def test_titles_and_initials_end_no_sentence():
    parts = split_sentences('Mr. J. Smith left. "Why?" she\nasked.', lines_are_sentences=False)
    assert parts == ["Mr. J. Smith left. ", '"Why?" ', "she\nasked."]


def test_reading():
    Path("v.txt").write_bytes(("\r\n".join([*TOKENS, "\u2028"]) + "\r\n\r\n").encode("utf-8-sig"))
    assert read_tokens("v.txt") == [*TOKENS, "\u2028"]
    lacking = (([t for t in TOKENS if t != f"[{name}]"], rf"lacks \[{name}\]") for name in ("CLS", "SEP", "MASK"))
    for tokens, message in (*lacking, (["", *TOKENS], "line 1")):
        Path("v.txt").write_text("\n".join(tokens))
        with pytest.raises(UserError, match=message):
            read_tokens("v.txt")
