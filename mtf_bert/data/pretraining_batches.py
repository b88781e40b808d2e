"""Batches for pre-training, from our records or from Google's. Both give the features of Google's format."""

from mtf_bert.compat import tf
from mtf_bert.config.bert_config import BertConfig
from mtf_bert.data import google_records
from mtf_bert.data.examples import GUEST_FEATURES
from mtf_bert.data.features import SAMPLE_SEEDS
from mtf_bert.data.masking import Masking, sample_seeds
from mtf_bert.data.mixture import Mixture
from mtf_bert.data.records import RecordSet
from mtf_bert.data.stream import WHOLE, Features, Order, Share, batches, random_key
from mtf_bert.ops.lookup import require_below
from mtf_bert.tokenization.tokenizer import TOKEN_INPUTS
from mtf_bert.tokenization.vocabulary import Vocabulary


def _parse(records: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns all token ids in one vector, the offsets of the records in it, and each record's split."""
    spec = {"token_ids": tf.io.RaggedFeature(tf.int64), "split": tf.io.FixedLenFeature([], tf.int64)}
    parsed = tf.io.parse_example(records, spec)
    return (
        tf.cast(parsed["token_ids"].values, tf.int32),
        parsed["token_ids"].row_splits,
        tf.cast(parsed["split"], tf.int32),
    )


def _pair_up(window: tf.Tensor, key: tf.Tensor) -> Features:
    """Makes next-sentence pairs, by swapping the second segments of half the records.

    Partners have second segments of nearly one length, so that an example's length does not give its label away.
    """
    _, edges, split = _parse(window)
    second_length = tf.where_v2(split > 0, edges[1:] - edges[:-1] - split, 0)
    by_length = tf.argsort(second_length, direction="DESCENDING", stable=True)
    rank = tf.math.invert_permutation(by_length)
    partner = tf.gather(by_length, tf.minimum(tf.bitwise.bitwise_xor(rank, 1), tf.size(window) - 1))
    own = tf.range(tf.size(window))
    can_trade = (second_length > 0) & (tf.gather(second_length, partner) > 0) & tf.not_equal(partner, own)
    trades = can_trade & (tf.gather(tf.random.stateless_uniform([tf.size(window)], key), rank // 2) < 0.5)
    return {"record": window, "second": tf.gather(window, tf.where_v2(trades, partner, own)), "is_random": trades}


def _assemble(rows: Features, vocabulary: Vocabulary, length: int, is_packed: bool) -> Features:
    """Returns rows of one or two segments in the vocabulary's template, each followed by its packed examples."""
    (cls, sep, separators), second_type = vocabulary.framing(), vocabulary.template.second_type
    packed = tf.io.parse_example(rows["record"], dict.fromkeys(GUEST_FEATURES, tf.io.RaggedFeature(tf.int64)))
    packed_ids, packed_positions = (packed[name] for name in GUEST_FEATURES)
    packed_length = tf.cast(packed_ids.row_lengths(), tf.int32)[:, None]
    tokens, edges, split = _parse(rows["record"])
    is_pair = split > 0 if "second" in rows else tf.zeros_like(split, tf.bool)
    first = tf.where_v2(is_pair, split, edges[1:] - edges[:-1])[:, None]
    second_tokens, second_edges, second_split = _parse(rows.get("second", rows["record"]))
    second = tf.where_v2(is_pair, second_edges[1:] - second_edges[:-1] - second_split, 0)[:, None]
    second = tf.minimum(second, length - 2 - separators - first - packed_length)

    def take(values: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
        return tf.gather(values, tf.clip_by_value(places, 0, tf.size(values) - 1))

    place = tf.range(length)[None, :]
    end = first + 2 + tf.where_v2(is_pair[:, None], second + separators, 0)
    in_second = place > first + separators
    ids = tf.where_v2(
        in_second,
        take(second_tokens, (second_edges[:-1] + second_split)[:, None] + place - first - 1 - separators),
        take(tokens, edges[:-1, None] + place - 1),
    )
    ids = tf.where_v2(((place > first) & ~in_second) | tf.equal(place, end - 1), sep, ids)
    ids = tf.where_v2(tf.equal(place, 0), cls, ids)
    features = {
        "input_ids": tf.where_v2(place < end, ids, vocabulary.pad_id),
        "input_mask": tf.cast(place < end, tf.int32),
        "segment_ids": tf.cast(in_second & (place < end), tf.int32) * second_type,
    }
    if is_packed:
        in_packed = (place >= end) & (place < end + packed_length)
        at = tf.cast(packed_ids.row_splits, tf.int32)[:-1, None] + place - end
        ids, positions = (
            take(tf.pad(tf.cast(x.values, tf.int32), [[0, 1]]), at) for x in (packed_ids, packed_positions)
        )
        features["input_ids"] = tf.where_v2(in_packed, ids, features["input_ids"])
        features["input_mask"] += tf.cast(in_packed, tf.int32)
        features["position_ids"] = tf.ensure_shape(tf.where_v2(in_packed, positions, place), [None, length])
        features["example_ids"] = tf.cumsum(tf.cast(tf.equal(features["position_ids"], 0), tf.int32), 1)
    if "second" in rows:
        features["next_sentence_labels"] = tf.cast(rows["is_random"], tf.int32)
        features["next_sentence_weights"] = tf.cast(is_pair, tf.float32)
    return features


def own_batches(
    records: RecordSet | Mixture,
    order: Order,
    batch_size: int,
    first_step: int,
    share: Share = WHOLE,
    *,
    length: int,
    masking: Masking,
    next_sentence: bool,
    is_packed: bool = False,
) -> tf.data.Dataset:
    def prepare(window: tf.Tensor, position: tf.Tensor) -> Features:
        return _pair_up(window, random_key(order.seed, "pairs", position)) if next_sentence else {"record": window}

    def parse(rows: Features, step: tf.Tensor) -> Features:
        features = _assemble(rows, masking.vocabulary, length, is_packed)
        ids = require_below(features["input_ids"], len(masking.vocabulary), "a token id", "the vocabulary's size")
        ids = tf.ensure_shape(ids, [share.size(batch_size), length])
        features |= masking.apply(ids, features["input_mask"], order.seed, step, share)
        return features | {SAMPLE_SEEDS: sample_seeds(features["masked_lm_ids"], order.seed, step, share)}

    return batches(records, order, batch_size, first_step, parse, prepare, share)


def google_batches(
    records: RecordSet,
    order: Order,
    batch_size: int,
    first_step: int,
    share: Share = WHOLE,
    *,
    form: google_records.GoogleFormat,
    config: BertConfig,
    next_sentence: bool,
) -> tf.data.Dataset:
    shapes = dict.fromkeys(TOKEN_INPUTS, (form.max_seq_length,))
    shapes |= dict.fromkeys(google_records.PREDICTION_FEATURES, (form.max_predictions,))
    spec = {
        name: tf.io.FixedLenFeature(shape, tf.float32 if "weights" in name else tf.int64)
        for name, shape in shapes.items()
    }
    limits = {
        "input_ids": (config.vocab_size, "a token id", "vocab_size"),
        "masked_lm_ids": (config.vocab_size, "a token id", "vocab_size"),
        "segment_ids": (config.type_vocab_size, "a token type", "type_vocab_size"),
        "masked_lm_positions": (form.max_seq_length, "a masked position", "the length"),
        google_records.LABEL_FEATURE: (2, "a next-sentence label", "the number of classes"),
    }
    if not config.type_vocab_size:
        del limits["segment_ids"]
    if next_sentence:
        spec[google_records.LABEL_FEATURE] = tf.io.FixedLenFeature([], tf.int64)

    def parse(rows: Features, step: tf.Tensor) -> Features:
        features = {}
        for name, values in tf.io.parse_example(rows["record"], spec).items():
            values = require_below(values, *limits[name]) if name in limits else values
            features[name] = tf.cast(values, tf.int32) if values.dtype == tf.int64 else values
        if next_sentence:
            features["next_sentence_weights"] = tf.ones([share.size(batch_size)])
        return features | {SAMPLE_SEEDS: sample_seeds(features["masked_lm_ids"], order.seed, step, share)}

    return batches(records, order, batch_size, first_step, parse, share=share)
