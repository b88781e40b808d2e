"""Byte-level BPE and Unigram, from `mtf-bert vocab` to records, answers, tags and runs."""

import itertools
import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from mtf_bert import finetune, load, pretrain
from mtf_bert.commands.preparation import build_dataset, make_vocabulary
from mtf_bert.commands.shipping import convert
from mtf_bert.config.heads import Head
from mtf_bert.data.masking import Masking
from mtf_bert.data.pretraining_batches import own_batches
from mtf_bert.data.stream import Order
from mtf_bert.tasks.squad.reader import Question
from mtf_bert.tasks.squad.settings import AnswerSettings
from mtf_bert.tasks.squad.task import Squad
from mtf_bert.tokenization.tokenizer import Tokenizer
from mtf_bert.tokenization.vocabulary import Vocabulary
from mtf_bert.tokenization.vocabulary_files import read_vocabulary
from tests.support.models import MODERN, write_model
from tests.support.samples import logged

WORDS = ["The", "cat", "sat", "on", "Zoë's", "mat,", "unquestionably", "in", "Paris", "catamarans", "🙂", "北京"]
TEXTS = st.lists(st.sampled_from([*WORDS, " ", "  "]), min_size=1, max_size=12).map(" ".join)


def write_corpus(path):
    draw = random.Random(0)
    sentences = [" ".join(draw.choices(WORDS, k=4)) + "." for _ in range(400)]
    Path(path).write_text("".join(f"{a}\n{b}\n\n" for a, b in zip(sentences[::2], sentences[1::2], strict=True)))
    return str(path)


@pytest.fixture(scope="module", params=[("bpe", 285), ("unigram", 42)], ids=lambda each: each[0])
def vocabulary(request, tmp_path_factory):
    """It has RoBERTa's template: two separators, and one token type."""
    folder, (kind, size) = tmp_path_factory.mktemp("vocabulary"), request.param
    made = make_vocabulary(corpus=write_corpus(folder / "c.txt"), vocab_type=kind, vocab_size=size, output=folder / "t")
    assert read_vocabulary(str(folder / "t"), None, None).tokens == made.tokens and not made.lower_case
    library = made.tokenizer()
    library.post_processor = tokenizers.processors.RobertaProcessing(("[SEP]", 3), ("[CLS]", 2), trim_offsets=False)
    return Vocabulary.wrapping(library, {}, kind)


def test_bpe_is_learned_the_same_every_time():
    """Equal counts abound in this corpus, and each trainer hashes in an order of its own."""
    corpus = write_corpus("c.txt")
    for name in "abc":
        make_vocabulary(corpus=corpus, vocab_type="bpe", vocab_size=300, output=name)
    assert Path("a").read_bytes() == Path("b").read_bytes() == Path("c").read_bytes()


@given(TEXTS, st.none() | TEXTS, st.integers(6, 40))
def test_rows_are_the_librarys(vocabulary, text, pair, length):
    library = vocabulary.tokenizer()
    library.enable_truncation(length)
    row, expected = Tokenizer(vocabulary, length).row(text, pair), library.encode(text, pair)
    assert len(row["input_ids"]) == len(expected.ids) and not any(row["segment_ids"])
    assert row["input_ids"] == expected.ids or (pair and row["_is_cut"] and length % 2)


@given(TEXTS)
def test_a_word_has_the_same_ids_alone_and_its_own_characters(vocabulary, text):
    tokenizer = Tokenizer(vocabulary, 64)
    pieces, spans = tokenizer.words(text)
    assert "".join(text[start:end] for start, end in spans) == "".join(text.split())
    assert pieces == [
        tokenizer.tokenize(f"cat {text[a:b]}").ids[len(tokenizer.tokenize("cat").ids) :] for a, b in spans
    ]


@given(TEXTS, st.sampled_from(["Paris", "cat sat", "北京"]), TEXTS)
def test_an_answers_label_decodes_to_its_own_characters(vocabulary, before, answer, after):
    question = Question("q", "on", f"{before} {answer} {after}", (answer,), len(before) + 1)
    task = Squad("squad", Head("squad", ("start", "end")), AnswerSettings())
    (row,) = task.encode(question, Tokenizer(vocabulary, 512))
    found = task.decode(question, [row], {"logits": np.eye(512)[row["span"]].T[None]})
    assert (found["answer"], found["start"]) == (answer, len(before) + 1)


def test_records_pair_up_in_the_template_and_mask_whole_words(vocabulary):
    Path("tokenizer.json").write_text(vocabulary.own)
    folder = build_dataset(corpus=write_corpus("c.txt"), vocab_file="tokenizer.json", output_dir="out", pack=False)
    masking, library = Masking(folder.vocabulary(), 40, 0.2, "whole_word"), vocabulary.tokenizer()
    batches = own_batches(folder.records("train"), Order(0, 50), 50, 0, length=128, masking=masking, next_sentence=True)
    batch, lines = next(batches.as_numpy_iterator()), set(Path("c.txt").read_text().splitlines())
    for row, ids in enumerate(batch["input_ids"].copy()):
        places = batch["masked_lm_positions"][row][batch["masked_lm_weights"][row] > 0]
        ids[places] = batch["masked_lm_ids"][row][: len(places)]
        ids = ids[batch["input_mask"][row] > 0].tolist()
        first, second = (
            library.decode(list(x)).strip() for is_text, x in itertools.groupby(ids, (3).__lt__) if is_text
        )
        expected = library.encode(first, second)
        assert {first, second} <= lines and ids == expected.ids and not batch["segment_ids"][row].any()
        words = [*zip(expected.sequence_ids, expected.word_ids, strict=True)]
        letters = {
            words[at]
            for at in places
            if re.fullmatch(" ?[a-z]+", library.decode([ids[at]])) and "'" not in first + second
        }
        assert len(places) and {at for at, word in enumerate(words) if word in letters} <= set(places)


def test_a_modern_model_goes_from_text_to_transformers_format(vocabulary):
    write_model("start", vocabulary=vocabulary, **MODERN, initializer_range=0.1)
    recipe = {"num_train_steps": 30, "train_batch_size": 8, "learning_rate": 0.02, "max_seq_length": 32}
    run = pretrain(corpus=write_corpus("c.txt"), init_checkpoint="start", output_dir="run", **recipe)
    before, after = map(json.loads, Path("run/evaluations.jsonl").read_text().splitlines())
    untrained = pretrain(input_eval_files="run/records", init_checkpoint="start", mode="eval", train_batch_size=8)
    del before["evaluated_on"]
    assert before == pytest.approx({"step": 0, **untrained.metrics}) and "next_sentence_loss" not in before
    assert after["masked_lm_loss"] < before["masked_lm_loss"] and logged(run)

    Path("train.conll").write_text("The\tO\ncat\tO\nin\tO\nParis\tB-LOC\n,\tO\n\nParis\tB-LOC\nsat\tO\n\n" * 8)
    finetune(init_checkpoint="run", train_file="train.conll", output_dir="tagger", **recipe | {"num_train_steps": 150})
    convert("tagger", "face", to="huggingface")
    entities = load("face").predict("The cat in  Paris,")[0]["entities"]
    assert [(x["type"], x["text"], x["start"], x["end"]) for x in entities] == [("LOC", "Paris", 12, 17)]
