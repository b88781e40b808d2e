"""Metrics of rankings, as `trec_eval` defines them, as fractions of 1."""

from collections.abc import Iterable, Sequence

import numpy as np

from mtf_bert.tasks.unit_scores import UnitScores

DEPTH = 100
_CUT, _RECALL_CUTS = 10, (1, 10, DEPTH)
_DISCOUNTS = 1 / np.log2(np.arange(_CUT) + 2)


def _of_query(found: Sequence[float], relevant: Sequence[float]) -> list[float]:
    def discounted(gains: Sequence[float]) -> float:
        return float(np.dot(gains[:_CUT], _DISCOUNTS[: len(gains)]))

    hits = np.flatnonzero(found)
    return [
        discounted(found) / discounted(sorted(relevant, reverse=True)),
        1 / (hits[0] + 1) if hits.size and hits[0] < _CUT else 0.0,
        *(np.sum(hits < cut) / len(relevant) for cut in _RECALL_CUTS),
    ]


def ranking_scores(
    queries: Iterable[tuple[Sequence[float], Sequence[float]]], losses: Sequence[float] = ()
) -> UnitScores:
    """Each query gives the gains of the documents found, best first, and those of all its relevant documents.

    The loss of a query that has none is NaN.
    """
    names = [f"eval_ndcg_at_{_CUT}", f"eval_mrr_at_{_CUT}", *(f"eval_recall_at_{cut}" for cut in _RECALL_CUTS)]
    values = np.array([_of_query(*each) for each in queries])
    all_losses = np.array(losses or [np.nan] * len(values))

    def of(drawn: np.ndarray) -> dict[str, float]:
        scores, own = dict(zip(names, values[drawn].mean(0), strict=True)), all_losses[drawn]
        return scores if np.isnan(own).all() else scores | {"eval_loss": np.nanmean(own)}

    return UnitScores(len(values), "queries", of)
