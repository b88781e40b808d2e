"""Chooses and hides the tokens to predict."""

from dataclasses import dataclass

from mtf_bert.compat import tf
from mtf_bert.data.stream import Features, random_key
from mtf_bert.text.vocabulary import CONTINUATION, MASK, Vocabulary

_SHARE_HIDDEN, _SHARE_REPLACED = 0.8, 0.1  # the rest stay as they are


@dataclass(frozen=True)
class Masking:
    vocabulary: Vocabulary
    max_predictions: int
    probability: float = 0.15
    strategy: str = "uniform"

    def apply(self, input_ids: tf.Tensor, input_mask: tf.Tensor, seed: int, step: tf.Tensor) -> Features:
        def uniform(purpose: str, like: tf.Tensor) -> tf.Tensor:
            return tf.random.stateless_uniform(tf.shape(like), random_key(seed, purpose, step), dtype=tf.float64)

        is_special = tf.reduce_any(tf.equal(input_ids[..., None], self.vocabulary.special_ids), -1)
        is_candidate = (input_mask > 0) & ~is_special
        scores = uniform("positions", input_ids)
        if self.strategy == "whole_word":
            scores = tf.gather(scores, self._word_numbers(input_ids), batch_dims=1)
        positions, is_chosen = self._choose(tf.where_v2(is_candidate, scores, tf.constant(-1, tf.float64)))

        labels = tf.gather(input_ids, positions, batch_dims=1)
        ordinary = tf.constant(self.vocabulary.ordinary_ids or [self.vocabulary.ids[MASK]])
        drawn = tf.gather(ordinary, tf.cast(uniform("tokens", labels) * ordinary.shape.num_elements(), tf.int32))
        fate = uniform("fates", labels)
        shown = tf.where_v2(fate < _SHARE_HIDDEN + _SHARE_REPLACED, drawn, labels)
        shown = tf.where_v2(fate < _SHARE_HIDDEN, self.vocabulary.ids[MASK], shown)
        rows = tf.broadcast_to(tf.range(tf.shape(labels)[0])[:, None], tf.shape(labels))
        masked = tf.tensor_scatter_nd_update(
            input_ids, tf.stack([rows, positions], -1), tf.where_v2(is_chosen, shown, labels)
        )
        return {
            "input_ids": masked,
            "masked_lm_positions": tf.where_v2(is_chosen, positions, 0),
            "masked_lm_ids": tf.where_v2(is_chosen, labels, 0),
            "masked_lm_weights": tf.cast(is_chosen, tf.float32),
        }

    def _word_numbers(self, input_ids: tf.Tensor) -> tf.Tensor:
        starts_word = tf.constant([int(not token.startswith(CONTINUATION)) for token in self.vocabulary.tokens])
        return tf.maximum(tf.cumsum(tf.gather(starts_word, input_ids), 1) - 1, 0)

    def _choose(self, scores: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The best-scored positions. Those with one score, the pieces of a word, are taken together or not at all."""
        candidates = tf.reduce_sum(tf.cast(scores >= 0, tf.float32), 1, keepdims=True)
        wanted = tf.maximum(tf.cast(tf.round(candidates * self.probability), tf.int32), 1)
        ranked, positions = tf.math.top_k(scores, scores.shape.as_list()[1])
        best = ranked[:, : self.max_predictions]
        before, through = (tf.searchsorted(-ranked, -best, side) for side in ("left", "right"))
        brings_nearer = (before + through <= 2 * wanted) | tf.equal(before, 0)
        return positions[:, : self.max_predictions], (best >= 0) & brings_nearer & (through <= self.max_predictions)
