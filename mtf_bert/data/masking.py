"""Chooses and hides the tokens to predict."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mtf_bert.compat import tf
from mtf_bert.data.stream import WHOLE, Features, Share, random_key
from mtf_bert.tokenization.vocabulary import Vocabulary

_SHARE_HIDDEN, _SHARE_REPLACED = 0.8, 0.1  # the rest stay as they are
_SPAN_CHANCES = 0.8 ** np.arange(10)  # SpanBERT's lengths, in words: geometric with p = 0.2, up to 10


def sample_seeds(like: tf.Tensor, seed: int, step: tf.Tensor, share: Share = WHOLE) -> tf.Tensor:
    """For draws that the model makes. Coming with the batch, they depend on no layout."""
    return share.uniform(like, random_key(seed, "samples", step), minval=0, maxval=2**31 - 1, dtype=tf.int32)


@dataclass(frozen=True)
class Masking:
    vocabulary: Vocabulary
    max_predictions: int
    probability: float = 0.15
    strategy: str = "uniform"
    ratios: Sequence[float] = ()
    """Of each token, for `ratio`."""
    taught_share: float = 0.0
    """Of the rows, whose positions a teacher in the model picks afresh."""
    final_probability: float | None = None
    """Where `probability` has moved to, in a line, at the last of the `steps`."""
    steps: int = 1

    def apply(
        self, input_ids: tf.Tensor, input_mask: tf.Tensor, seed: int, step: tf.Tensor, share: Share = WHOLE
    ) -> Features:
        def uniform(purpose: str, like: tf.Tensor = input_ids) -> tf.Tensor:
            return share.uniform(like, random_key(seed, purpose, step), dtype=tf.float64)

        def shown_for(ids: tf.Tensor) -> tf.Tensor:
            ordinary = tf.constant(self.vocabulary.ordinary_ids or [self.vocabulary.mask_id])
            drawn = tf.gather(ordinary, tf.cast(uniform("tokens", ids) * ordinary.shape.num_elements(), tf.int32))
            fate = uniform("fates", ids)
            shown = tf.where_v2(fate < _SHARE_HIDDEN + _SHARE_REPLACED, drawn, ids)
            return tf.where_v2(fate < _SHARE_HIDDEN, self.vocabulary.mask_id, shown)

        is_special = tf.reduce_any(tf.equal(input_ids[..., None], self.vocabulary.special_ids), -1)
        is_candidate = (input_mask > 0) & ~is_special
        candidates = tf.reduce_sum(tf.cast(is_candidate, tf.float32), 1, keepdims=True)
        probability = self.probability
        if self.final_probability and self.final_probability != probability:
            progress = tf.minimum(tf.cast(step, tf.float32) / max(self.steps - 1, 1), 1.0)
            probability += (self.final_probability - self.probability) * progress
        wanted = tf.maximum(tf.cast(tf.round(candidates * probability), tf.int32), 1)
        scores = uniform("positions")
        if self.strategy == "whole_word":
            scores = tf.gather(scores, self._word_numbers(input_ids), batch_dims=1)
        elif self.strategy == "span":
            scores = _span_scores(scores, uniform("spans"), self._word_numbers(input_ids))
        elif self.strategy == "ratio":
            ratios = tf.gather(tf.constant(self.ratios, tf.float64), input_ids) * tf.cast(is_candidate, tf.float64)
            scores, is_candidate = _weighted_scores(scores, ratios, wanted), ratios > 0
        positions, is_chosen = self._choose(tf.where_v2(is_candidate, scores, tf.constant(-1, tf.float64)), wanted)

        labels = tf.gather(input_ids, positions, batch_dims=1)
        rows = tf.broadcast_to(tf.range(tf.shape(labels)[0])[:, None], tf.shape(labels))
        shown = tf.where_v2(is_chosen, shown_for(labels), labels)
        features = {
            "input_ids": tf.tensor_scatter_nd_update(input_ids, tf.stack([rows, positions], -1), shown),
            "masked_lm_positions": tf.where_v2(is_chosen, positions, 0),
            "masked_lm_ids": tf.where_v2(is_chosen, labels, 0),
            "masked_lm_weights": tf.cast(is_chosen, tf.float32),
        }
        if self.taught_share:
            features |= {
                "original_ids": input_ids,
                "shown_ids": shown_for(input_ids),
                "is_candidate": tf.cast(is_candidate, tf.float32),
                "gumbel_noise": tf.cast(-tf.log(-tf.log(tf.maximum(scores, 1e-30))), tf.float32),
                "is_taught": tf.cast(uniform("taught")[:, 0] < self.taught_share, tf.float32),
            }
        return features

    def _word_numbers(self, input_ids: tf.Tensor) -> tf.Tensor:
        starts_word = tf.constant(list(map(int, self.vocabulary.starts_word)))
        return tf.maximum(tf.cumsum(tf.gather(starts_word, input_ids), 1) - 1, 0)

    def _choose(self, scores: tf.Tensor, wanted: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The best-scored positions. Those with one score, the pieces of a word, are taken together or not at all."""
        ranked, positions = tf.math.top_k(scores, scores.shape.as_list()[1])
        best = ranked[:, : self.max_predictions]
        before, through = (tf.searchsorted(-ranked, -best, side) for side in ("left", "right"))
        brings_nearer = (before + through <= 2 * wanted) | tf.equal(before, 0)
        return positions[:, : self.max_predictions], (best >= 0) & brings_nearer & (through <= self.max_predictions)


def _span_scores(scores: tf.Tensor, draws: tf.Tensor, words: tf.Tensor) -> tf.Tensor:
    """Cuts each row into spans. A span's words follow one another in rank, so the last one taken may be cut short."""
    edges = np.cumsum(_SPAN_CHANCES)[:-1] / _SPAN_CHANCES.sum()
    lengths = 1 + tf.reduce_sum(tf.cast(draws[..., None] > edges, tf.int32), -1)
    spans = tf.searchsorted(tf.cumsum(lengths, 1), words, "right")
    return 1 + tf.gather(scores, spans, batch_dims=1) - 1e-12 * tf.cast(words, tf.float64)


def _weighted_scores(draws: tf.Tensor, ratios: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
    """Pareto sampling (Rosén, 1997): among the `wanted` best, a token's chance is very nearly as its ratio."""
    shares = tf.div_no_nan(ratios, tf.reduce_sum(ratios, 1, keepdims=True))
    chances = tf.minimum(shares * tf.cast(wanted, tf.float64), 0.999)
    return chances / (1 - chances) * (1 - draws) / tf.maximum(draws, 1e-30)
