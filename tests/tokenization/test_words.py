"""Raw text is cut into words as a tagger's training data was, here and in a converted model."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Library

from mtf_bert import finetune, load
from mtf_bert.commands.shipping import convert
from mtf_bert.config.heads import Head
from mtf_bert.tokenization.tokenizer import Tokenizer
from mtf_bert.tokenization.word_cutting import with_cutting
from mtf_bert.tokenization.words import learn_whole_words, word_spans
from mtf_bert.weights.finding import open_source
from tests.support.models import remove_keys, write_model
from tests.support.tokenizers import byte_level, unigram

TAGS = ("O", "B-LOC", "I-LOC")
KINDS = {"bpe": byte_level(), "unigram": unigram()}
TEXTS = st.lists(st.sampled_from([*"@#.,(-'<>\\ \n\t北京é1🙂", "Oslo", "ann", "Mr", "  "]), max_size=12).map("".join)


def cut(text, whole_words=()):
    return [text[start:end] for start, end in word_spans(text, whole_words)]


@pytest.mark.parametrize(
    ("trained_on", "text", "words"),
    [
        ("hi @ann , see #rain", "@bob, #sun!", "@bob , #sun !"),
        ("hi @ ann", "@bob", "@ bob"),
        ("a well-known one costs 3.50 .", "state-of-the-art, 12.5.", "state-of-the-art , 12.5 ."),
        ("Mr. Li met Mr. Wu . He left . So it is . It ends .", "Mr. Fox ran.", "Mr. Fox ran ."),
        ("我 住 在 北京", "在北京住", "在 北京 住"),
        ("北 京", "在北京", "在 北 京"),
    ],
)
def test_raw_text_is_cut_as_the_training_data_was(trained_on, text, words):
    assert cut(text, learn_whole_words([trained_on.split()])) == words.split()


@given(st.lists(TEXTS.filter(str.strip), max_size=6), TEXTS)
def test_the_words_of_a_text_hold_all_of_it_but_its_spaces(trained_on, text):
    whole_words = learn_whole_words([["".join(word.split()) for word in trained_on]])
    assert "".join(cut(text, whole_words)) == "".join(text.split())


@pytest.mark.parametrize("kind", KINDS)
@given(text=TEXTS)
def test_a_converted_tokenizer_gives_raw_text_our_tokens(kind, text):
    vocabulary, whole_words = KINDS[kind], ("@<word>", "Mr.")
    theirs = Library.from_str(with_cutting(vocabulary, whole_words).own)
    assert theirs.encode(text, add_special_tokens=False).ids == Tokenizer(vocabulary, 99).cut(text, whole_words).ids


def test_a_converted_bpe_tagger_keeps_the_space_before_its_first_word():
    write_model("model", {"tagging": Head("tagging", TAGS)}, vocabulary=KINDS["bpe"])
    convert("model", "converted", to="huggingface")
    found = Library.from_file("converted/tokenizer.json").encode("Oslo is (Bergen)", add_special_tokens=False)
    assert found.tokens == ["ĠOslo", "Ġis", "Ġ(", "ĠBergen", "Ġ)"]
    assert found.offsets == [(0, 4), (5, 7), (8, 9), (9, 15), (15, 16)]
    again, first = (Tokenizer(each, 99) for each in (open_source("converted").vocabulary, KINDS["bpe"]))
    assert again.word("cat's") == first.word("cat's")


@pytest.mark.parametrize(("kind", "words"), [("unigram", "我 住 在 北京 。"), ("bpe", "我 住 在 北 京 。")])
def test_another_librarys_tagger_tags_each_piece_of_a_text_without_spaces(kind, words):
    write_model("model", {"classification": Head("classification", TAGS)}, vocabulary=KINDS[kind])
    config = Path("model/config.json")
    config.write_text(config.read_text().replace("ForSequence", "ForToken"))
    remove_keys(config, "mtf_bert_max_seq_length", "problem_type")
    convert("model", "converted", to="huggingface")
    assert json.loads(Path("converted/tokenizer.json").read_text()) == json.loads(KINDS[kind].own)
    assert load("converted").predict("我住在北京。")[0]["words"] == words.split()


def test_a_tagger_trained_on_a_name_as_one_word_reads_it_so():
    Path("train.conll").write_text("the O\n@cat B-PER\nsat O\n\n" * 2)
    settings = {"task_name": "tagging", "num_train_steps": 1, "train_batch_size": 2, "output_dir": "run"}
    finetune(init_checkpoint=write_model("model"), train_file="train.conll", max_seq_length=16, **settings)
    convert("run", "converted", to="huggingface")
    assert load("converted").predict("on @mat, the cat")[0]["words"] == ["on", "@mat", ",", "the", "cat"]
