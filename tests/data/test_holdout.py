"""No held-out text of a corpus is trained on, whatever its copies, and however the corpus grows."""

import random
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtf_bert.config.declare import make_settings
from mtf_bert.config.text import RecordSettings
from mtf_bert.data.builder import ByPosition, build_records
from mtf_bert.data.manifest import RecordFolder
from mtf_bert.data.tfrecord import read_examples
from mtf_bert.text.corpus import Corpus
from mtf_bert.tokenization.vocabulary import SPECIAL_TOKENS, Vocabulary
from tests.support.samples import ROOT

# A sentence begins with a word of its own, so that it can be followed into the records.
VOCABULARY = Vocabulary.of([*SPECIAL_TOKENS, ".", "the", "long", "sentence", *(f"s{n}" for n in range(30_000))])


def document(first, sentences):
    return "".join(f"s{n} the long sentence the long sentence .\n" for n in range(first, first + sentences))


def documents(sizes, first=0):
    starts = [first + sum(sizes[:place]) for place in range(len(sizes))]
    return [document(start, size) for start, size in zip(starts, sizes, strict=True)]


def build(corpora, fraction, earlier=None, vocabulary=VOCABULARY):
    folder = Path(tempfile.mkdtemp(dir="."))
    paths = [str(folder / f"{number}.txt") for number in range(len(corpora))]
    for path, texts in zip(paths, corpora, strict=True):
        Path(path).write_text("\n".join(texts))
    chosen = make_settings(RecordSettings, {"corpus": paths, "held_out_fraction": fraction, "pack": False})
    return build_records(Corpus(chosen), vocabulary, 32, str(folder / "records"), chosen, earlier=earlier)


def tokens(folder, part):
    paths = folder.records(part).paths if part in folder.parts else ()
    return [n for path in paths for example in read_examples(path) for n in example["token_ids"]]


def sentences(folder, part):
    words = (VOCABULARY.tokens[n] for n in tokens(folder, part))
    return {int(word[1:]) for word in words if word[1:].isdigit()}


SIZES = st.lists(st.sampled_from([1, 2, 5, 20, 700]), min_size=3, max_size=20)


@settings(max_examples=25)
@given(SIZES, SIZES, st.sampled_from([0.02, 0.1, 0.3]), st.randoms(use_true_random=True))
def test_nothing_held_out_is_trained_on_before_or_after_the_corpus_grows(sizes, more_sizes, fraction, draw):
    texts = documents(sizes)
    copies = [draw.choice([text, text.upper(), text.replace(" ", "  ")]) for text in draw.sample(texts, 2)]
    first = build([texts + copies], fraction)
    trained, held = sentences(first, "train"), sentences(first, "held_out")
    assert trained.isdisjoint(held) and trained | held == set(range(sum(sizes)))

    grown = texts + documents(more_sizes, sum(sizes))
    draw.shuffle(grown)
    second = build([grown], fraction, first.texts())
    assert sentences(second, "held_out").isdisjoint(trained | sentences(second, "train"))
    assert held <= sentences(second, "held_out")


def test_the_order_of_the_documents_does_not_matter():
    texts = documents([3] * 400)
    held = sentences(build([texts], 0.1), "held_out")
    random.Random(0).shuffle(texts)
    assert sentences(build([texts], 0.1), "held_out") == held
    assert len(held) == pytest.approx(120, rel=0.4)


@pytest.mark.parametrize("in_one_file", [False, True])
def test_long_and_short_documents_each_give_a_share(in_one_file):
    novels, passages = documents([1000] * 6), documents([2] * 3000, 6000)
    held = sentences(build([novels + passages] if in_one_file else [novels, passages], 0.05), "held_out")
    of_novels = sum(n < 6000 for n in held)
    assert 100 <= of_novels <= 600 and 100 <= len(held) - of_novels <= 600


def test_an_edited_copy_is_not_held_out_beside_its_original():
    texts = documents([10] * 200)
    edited = [text + document(5000 + n, 1) for n, text in enumerate(texts[:100])]
    folder = build([texts + edited], 0.2)
    assert sentences(folder, "held_out") and sentences(folder, "held_out").isdisjoint(sentences(folder, "train"))


def test_a_run_of_an_earlier_release_keeps_its_held_out_rows_in_a_larger_corpus():
    release = ROOT / "tests" / "released" / "0.4.0"
    before = RecordFolder(str(release / "records"))
    old = (release / "corpus.txt").read_text().split("\n\n")
    grown = build([["the old bird .\n" * 3, *(f"{x}\n" for x in old)]], 0.2, ByPosition(before), before.vocabulary())
    assert tokens(grown, "held_out") == tokens(before, "held_out") != []

    assert len(tokens(grown, "train")) == before.parts["train"]["tokens"] + 12
