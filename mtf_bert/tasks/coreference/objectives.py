"""The mention ranker's losses. Each gives one number for each mention."""

from collections.abc import Sequence
from functools import cached_property

from mtf_bert import ops
from mtf_bert.compat import mtf, tf
from mtf_bert.tasks.coreference.head_layers import softplus
from mtf_bert.tasks.coreference.rewards import regrets

_MOST_REGRET = 4.0


class Objectives:
    """Computes the losses of a `Ranking`'s `scores` and `targets`. `clusters` numbers the gold clusters from 1."""

    def __init__(self, scores: mtf.Tensor, targets: mtf.Tensor, clusters: mtf.Tensor, costs: Sequence[float]) -> None:
        self._scores, self._targets, self._clusters, self._costs = scores, targets, clusters, costs
        _, mentions, self._choice = scores.shape.dims
        self._is_new = mtf.to_float(mtf.equal(mtf.range(scores.mesh, self._choice, tf.int32), 0))
        is_link = mtf.to_float(mtf.not_equal(targets, mtf.range(scores.mesh, mentions, tf.int32)))
        self._exists = is_link + self._is_new
        true_links = mtf.to_float(mtf.equal(ops.lookup(clusters, targets, mentions), clusters)) * is_link
        # A mention with no true antecedent among its candidates does best to take none.
        self._is_anaphoric = mtf.reduce_max(true_links, reduced_dim=self._choice)
        self._right = true_links + mtf.einsum([1.0 - self._is_anaphoric, self._is_new], scores.shape)
        self._wrong = self._exists - self._right

    def _among(self, values: mtf.Tensor, allowed: mtf.Tensor) -> mtf.Tensor:
        return values * allowed + (1.0 - allowed) * ops.MASKED

    def _best(self, values: mtf.Tensor, allowed: mtf.Tensor) -> mtf.Tensor:
        """Returns the largest allowed value. Among ties, only the first gets a gradient."""
        among = self._among(values, allowed)
        chosen = mtf.one_hot(ops.argmax(among, self._choice), self._choice, dtype=tf.float32)
        return self._sum(among * mtf.stop_gradient(chosen))

    def _sum(self, values: mtf.Tensor) -> mtf.Tensor:
        return mtf.reduce_sum(values, reduced_dim=self._choice)

    @cached_property
    def _best_right(self) -> mtf.Tensor:
        return self._best(self._scores, self._right)

    def all_pairs(self) -> mtf.Tensor:
        """Classifies each choice separately. Dividing by a constant keeps this loss near the others in size."""
        losses = softplus(-self._scores) * self._right + softplus(self._scores) * self._wrong
        return self._sum(losses) / self._choice.size**0.5

    def top_pairs(self) -> mtf.Tensor:
        """Classifies only the best right choice and the best wrong one."""
        return softplus(-self._best_right) + softplus(self._best(self._scores, self._wrong))

    def _slack_rescaled(self, costs: mtf.Tensor, best_right: mtf.Tensor) -> mtf.Tensor:
        return self._best(mtf.stop_gradient(costs) * (self._scores - best_right + 1.0), self._exists)

    def max_margin(self) -> mtf.Tensor:
        false_new, false_anaphor, wrong_link = self._costs
        of_a_link = self._is_anaphoric * wrong_link + (1.0 - self._is_anaphoric) * false_anaphor
        costs = self._wrong * self._is_new * false_new + self._wrong * (1.0 - self._is_new) * of_a_link
        return self._slack_rescaled(costs, self._best_right)

    def reward_rescaling(self) -> mtf.Tensor:
        """Returns a margin loss in which a choice costs the B-cubed that it loses, with all other links unchanged."""
        costs = regrets(self._scores, self._targets, self._clusters)
        is_free = mtf.to_float(mtf.equal(costs, 0.0)) * self._exists
        return self._slack_rescaled(mtf.minimum(costs, _MOST_REGRET), self._best(self._scores, is_free))

    def likelihood(self) -> mtf.Tensor:
        """Returns the negative log of the total softmax probability of the right choices."""
        right = mtf.reduce_logsumexp(self._among(self._scores, self._right), self._choice)
        return mtf.reduce_logsumexp(self._scores, self._choice) - right
