"""The cross-entropy of each query over all candidates, a chunk of queries at a time. No score is stored."""

from collections.abc import Callable, Sequence
from typing import Any

from mtf_bert.compat import mtf, tf
from mtf_bert.config.derived import MASKED
from mtf_bert.ops.chunks import over_chunks
from mtf_bert.ops.kernel import fused, kernel, like, wide, with_gradient

_SCORES_A_CHUNK, _FEWEST_QUERIES = 1 << 22, 16

RuledOut = Callable[..., tf.Tensor]
"""From a chunk of the queries' keys, and whole tensors: whether each candidate is left out for each query."""


def _chunk_size(candidates: tf.Tensor) -> int:
    return max(_SCORES_A_CHUNK // candidates.shape.as_list()[0], _FEWEST_QUERIES)


def _log_probabilities(
    queries: tf.Tensor, candidates: tf.Tensor, targets: tf.Tensor, is_out: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Also returns each query's target, one-hot. A target is never left out."""
    is_target = tf.equal(targets[:, None], tf.range(candidates.shape.as_list()[0]))
    logits = tf.matmul(queries, candidates, transpose_b=True) + wide(is_out & ~is_target) * MASKED
    return tf.nn.log_softmax(logits), wide(is_target)


def _losses(
    queries: tf.Tensor, targets: tf.Tensor, keys: tf.Tensor, candidates: tf.Tensor, *known: tf.Tensor, rule: RuledOut
) -> tf.Tensor:
    def step(_: tf.Tensor, queries: tf.Tensor, targets: tf.Tensor, keys: tf.Tensor) -> tuple[tf.Tensor, list[Any]]:
        log_probabilities, is_target = _log_probabilities(queries, candidates, targets, rule(keys, *known))
        return -tf.reduce_sum(log_probabilities * is_target, 1), []

    inputs = [(x, 0) for x in (tf.zeros(targets.shape), queries, targets, keys)]
    return over_chunks(step, inputs, _chunk_size(candidates), [])[0]


def _gradients(
    dy: tf.Tensor,
    queries: tf.Tensor,
    targets: tf.Tensor,
    keys: tf.Tensor,
    candidates: tf.Tensor,
    *known: tf.Tensor,
    rule: RuledOut,
) -> tuple[tf.Tensor, tf.Tensor]:
    def step(queries: tf.Tensor, targets: tf.Tensor, keys: tf.Tensor, dy: tf.Tensor) -> tuple[tf.Tensor, list[Any]]:
        log_probabilities, is_target = _log_probabilities(queries, candidates, targets, rule(keys, *known))
        dlogits = (tf.exp(log_probabilities) - is_target) * dy[:, None]
        return tf.matmul(dlogits, candidates), [tf.matmul(dlogits, queries, transpose_a=True)]

    inputs = [(x, 0) for x in (queries, targets, keys, dy)]
    dqueries, (dcandidates,) = over_chunks(step, inputs, _chunk_size(candidates), [tf.zeros(candidates.shape)])
    return dqueries, dcandidates


def _contrastive(*slices: tf.Tensor, compute: Callable[..., Any], rule: RuledOut) -> Any:
    return fused(compute, *slices, rule=rule)


def contrastive_cross_entropy(
    queries: mtf.Tensor,
    candidates: mtf.Tensor,
    targets: mtf.Tensor,
    rule: RuledOut,
    keys: mtf.Tensor,
    known: Sequence[mtf.Tensor],
) -> mtf.Tensor:
    """Returns the cross-entropy of each query's target, where a logit is a query's dot product with a candidate.

    `queries` is [batch, width], and `candidates` is [count, width]. `targets` and `keys` have a value for each query.
    `rule(keys, *known)` leaves candidates out. Only the batch may be split.
    """
    inputs = [queries, targets, keys, candidates, *known]
    (losses,) = kernel(_contrastive, inputs, [(targets.shape, tf.float32)], fuse=False, compute=_losses, rule=rule)

    def gradient(dy: mtf.Tensor) -> list[mtf.Tensor]:
        outputs = [like(queries), like(candidates)]
        return kernel(_contrastive, [dy, *inputs], outputs, fuse=False, compute=_gradients, rule=rule)

    return with_gradient(losses, [queries, candidates], gradient)
