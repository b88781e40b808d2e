import collections
import itertools
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal, assert_equal

from mtf_bert.commands.preparation import build_dataset
from mtf_bert.compat import tf
from mtf_bert.data.examples import ExampleMaker
from mtf_bert.data.masking import Masking
from mtf_bert.data.pretraining_batches import own_batches
from mtf_bert.data.stream import Order
from tests.support.samples import make_corpus, make_vocabulary

VOCABULARY = make_vocabulary()
CLS, SEP, MASK, PAD, STOP = (VOCABULARY.ids[token] for token in ("[CLS]", "[SEP]", "[MASK]", "[PAD]", "."))
SHUFFLED = Order(0, 200)


def records_of(text, length=16, pack=False):
    Path("c.txt").write_text(text)
    Path("v.txt").write_text(VOCABULARY.to_text())
    settings = {"max_seq_length": length, "num_out_files": 3, "pack": pack}
    folder = build_dataset(corpus="c.txt", vocab_file="v.txt", output_dir="out", **settings)
    return folder.records("train")


def read(
    records, count, order=SHUFFLED, first_step=0, length=16, strategy="uniform", next_sentence=True, size=32, ratios=()
):
    options = {"masking": Masking(VOCABULARY, length // 5, 0.15, strategy, ratios), "next_sentence": next_sentence}
    dataset = own_batches(records, order, size, first_step, length=length, is_packed=True, **options)
    batches = list(itertools.islice(dataset.as_numpy_iterator(), count))
    rows = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    rows["original"] = rows["input_ids"].copy()
    row, column = np.nonzero(rows["masked_lm_weights"])
    rows["original"][row, rows["masked_lm_positions"][row, column]] = rows["masked_lm_ids"][row, column]
    return rows


def numbered(count):
    """Document n has only the word n, in two sentences."""
    return "".join(f"w{n} " * (1 + n % 3) + ".\n" + f"w{n} " * (1 + n % 5) + ".\n\n" for n in range(count))


def test_a_batch_depends_only_on_the_seed_and_the_step():
    records = records_of(numbered(1000))
    unbroken = read(records, 80)
    for step in (5, 31, 70):
        resumed = read(records, 80 - step, Order(0, 200, threads=1), step)
        assert_equal(resumed, {name: rows[32 * step :] for name, rows in unbroken.items()})
    assert (read(records, 1, Order(1, 200))["original"] != unbroken["original"][:32]).any()


def test_each_epoch_shuffles_the_whole_corpus_anew():
    rows = read(records_of(numbered(1000)), 63)
    first, second = rows["original"][:2000, 1].reshape(2, 1000)
    assert sorted(first) == sorted(second) == list(range(1000))
    assert (first == second).mean() < 0.02
    assert 0.1 < (first[:64] < 500).mean() < 0.9  # all law, then all medicine
    masks = rows["masked_lm_positions"][:2000, 0].reshape(2, 1000)
    assert (masks[0][first.argsort()] != masks[1][second.argsort()]).mean() > 0.5


def test_a_single_pass_has_every_example_once():
    rows = read(records_of(numbered(277)), 100, Order(0, 50, single_pass=True), next_sentence=False, size=8)
    assert len(rows["is_real"]) == 280
    assert sorted(rows["original"][rows["is_real"] > 0, 1]) == list(range(277))
    assert not rows["segment_ids"].any() and ((rows["original"] == SEP).sum(1) == 1).all()


def test_next_sentence_labels_are_true_and_balanced():
    rows = read(records_of(numbered(1000)), 31)
    for ids, segments, mask, label in zip(
        rows["original"], rows["segment_ids"], rows["input_mask"], rows["next_sentence_labels"], strict=True
    ):
        first, second = ids[(segments == 0) & (mask == 1)], ids[segments == 1]
        assert list(first) == [CLS, *[first[1]] * (1 + first[1] % 3), STOP, SEP]
        assert list(second) == [*[second[0]] * (1 + second[0] % 5), STOP, SEP]
        assert label == (first[1] != second[0]) and (ids[mask == 0] == PAD).all()
    assert rows["next_sentence_labels"].mean() == pytest.approx(0.5, abs=0.07)


def test_one_single_document_has_both_labels_and_length_betrays_neither():
    rows = read(records_of(make_corpus(500).replace("\n\n", "\n")), 30, Order(0, 5000))
    labels, lengths = rows["next_sentence_labels"], rows["input_mask"].sum(1)
    assert np.average(labels, weights=rows["next_sentence_weights"]) == pytest.approx(0.5, abs=0.07)
    assert lengths[labels == 0].mean() == pytest.approx(lengths[labels == 1].mean(), abs=0.25)


@pytest.mark.parametrize("strategy", ["uniform", "whole_word", "span"])
def test_masking_does_what_it_says(strategy):
    rows = read(records_of(make_corpus(900).replace("\n\n", "\n"), 64), 30, length=64, strategy=strategy)
    chosen = rows["masked_lm_weights"] > 0
    assert chosen.sum() / (rows["input_mask"].sum() - 3 * len(chosen)) == pytest.approx(0.15, abs=0.01)
    shown = np.take_along_axis(rows["input_ids"], rows["masked_lm_positions"], 1)[chosen]
    fates = collections.Counter(
        np.where(shown == MASK, "hid", np.where(shown == rows["masked_lm_ids"][chosen], "kept", "new"))
    )
    assert [fates[k] / len(shown) for k in ("hid", "kept", "new")] == pytest.approx([0.8, 0.1, 0.1], abs=0.02)
    assert not np.isin(shown, [CLS, SEP, PAD]).any()
    is_masked = np.zeros_like(rows["input_ids"], bool)
    is_masked[np.nonzero(chosen)[0], rows["masked_lm_positions"][chosen]] = True
    continues = np.isin(rows["original"], [VOCABULARY.ids["##x"], VOCABULARY.ids["##y"]])[:, 1:]
    assert (is_masked[:, 1:] == is_masked[:, :-1])[continues].all() == (strategy != "uniform")
    run_length = is_masked.sum() / (is_masked[:, 1:] & ~is_masked[:, :-1]).sum()
    assert (run_length > 3.5) == (strategy == "span")


def test_a_tokens_chance_follows_its_ratio():
    ratios = np.ones(len(VOCABULARY))
    ratios[:300], ratios[300:600], ratios[STOP] = 0.5, 3, 0
    rows = read(records_of(make_corpus(900).replace("\n\n", "\n"), 64), 60, length=64, strategy="ratio", ratios=ratios)
    masked, seen = ratios[rows["masked_lm_ids"][rows["masked_lm_weights"] > 0]], rows["original"]
    seen = ratios[seen[~np.isin(seen, VOCABULARY.special_ids)]]
    chances = np.array([(masked == ratio).sum() / (seen == ratio).sum() for ratio in (0, 0.5, 1, 3)])
    assert chances / chances[2] == pytest.approx([0, 0.5, 1, 3], rel=0.08)
    assert len(masked) / len(seen) == pytest.approx(0.15, abs=0.01)


def test_packed_rows_are_full_and_hold_every_token_once():
    once = Order(0, 5000, single_pass=True)
    plain = read(records_of(make_corpus(900), 128), 99, once, length=128, next_sentence=False)
    rows = read(records_of(make_corpus(900), 128, pack=True), 99, once, length=128, next_sentence=False)
    rows, plain = ({name: x[each["is_real"] > 0] for name, x in each.items()} for each in (rows, plain))
    assert rows["input_mask"].mean() > 0.95 > 2 * plain["input_mask"].mean()
    assert_array_equal(*(np.sort(x["original"][~np.isin(x["original"], [CLS, SEP, PAD])]) for x in (rows, plain)))
    is_token = rows["input_mask"] > 0
    assert_array_equal((rows["position_ids"] == 0)[is_token], (rows["original"] == CLS)[is_token])
    assert_array_equal(rows["example_ids"][is_token], np.cumsum(rows["original"] == CLS, 1)[is_token])
    paired = read(records_of(make_corpus(900), 128, pack=True), 9, length=128)
    assert_array_equal(
        *((paired["original"] == token).sum(1) - n for token, n in ((SEP, paired["next_sentence_weights"]), (CLS, 0)))
    )


@given(st.lists(st.lists(st.integers(1, 1003), min_size=1, max_size=70), min_size=1, max_size=30), st.integers(5, 60))
def test_packing_overfills_no_row_and_loses_no_token(documents, length):
    maker = ExampleMaker(VOCABULARY, length, pack=True)
    examples = [(ids[: length - 3], 0) for ids in documents]
    rows = list(maker._packed(examples))
    assert all(len(host) + 3 + sum(map(len, guests)) <= length for (host, _), guests in rows)
    kept = [n for (host, _), guests in rows for n in (*host, *(n for guest in guests for n in guest[1:-1]))]
    assert sorted(kept) == sorted(n for ids, _ in examples for n in ids)


@given(
    st.lists(st.sampled_from([1, 2, CLS, SEP, VOCABULARY.ids["##x"], VOCABULARY.ids["[UNK]"]]), max_size=12),
    st.sampled_from(["uniform", "whole_word", "span"]),
    st.integers(1, 12),
)
def test_no_special_token_or_padding_is_masked_and_none_twice(tokens, strategy, limit):
    ids = np.array([tokens + [1] * (12 - len(tokens))], np.int32)
    mask = tf.constant([[int(n < len(tokens)) for n in range(12)]])
    found = Masking(VOCABULARY, limit, 0.5, strategy).apply(tf.constant(ids), mask, 0, len(tokens))
    positions = found["masked_lm_positions"].numpy()[found["masked_lm_weights"].numpy() > 0]
    candidates = {n for n, token in enumerate(tokens) if token not in VOCABULARY.special_ids}
    assert len(set(positions)) == len(positions) and set(positions) <= candidates
    assert strategy != "uniform" or bool(len(positions)) == bool(candidates)
    assert_array_equal(np.delete(found["input_ids"].numpy(), positions), np.delete(ids, positions))


def test_the_input_graph_has_no_python(inputs):
    from mtf_bert.data.manifest import RecordFolder

    with tf.Graph().as_default() as graph:
        records = RecordFolder(inputs["input_train_files"]).records("train")
        own_batches(records, SHUFFLED, 8, 0, length=24, masking=Masking(VOCABULARY, 4), next_sentence=True)
    kinds = {node.op for function in graph.as_graph_def().library.function for node in function.node_def}
    assert "TFRecordDatasetV2" in kinds and not any("PyFunc" in kind for kind in kinds)


def test_the_share_of_masks_moves_in_a_line():
    masking = Masking(VOCABULARY, 50, 0.5, final_probability=0.1, steps=5)
    ids = tf.zeros([2, 100], tf.int32)
    counts = [masking.apply(ids, ids + 1, 0, tf.constant(step, tf.int64))["masked_lm_weights"] for step in range(6)]
    assert [each.numpy().sum(1).tolist() for each in counts] == [[n, n] for n in (50, 40, 30, 20, 10, 10)]
