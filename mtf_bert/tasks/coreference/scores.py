"""MUC, B-cubed and CEAF-e, as the CoNLL reference scorer v8.01 defines them. Scores are fractions of 1."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from mtf_bert.tasks.coreference.document import Mention, without_repeats

Clusters = Iterable[Iterable[Mention]]

METRICS = ("muc", "bcub", "ceafe")
_MAX_DENSE_CELLS = 1 << 20


class Counts(NamedTuple):
    """Holds a metric's numerators and denominators, which are summed over documents before dividing."""

    recall_num: float
    recall_den: float
    precision_num: float
    precision_den: float

    def scores(self) -> dict[str, float]:
        recall, precision = _ratio(self.recall_num, self.recall_den), _ratio(self.precision_num, self.precision_den)
        return {"recall": recall, "precision": precision, "f1": _ratio(2 * recall * precision, recall + precision)}


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else 0.0


def score_clusters(documents: Iterable[tuple[Clusters, Clusters]]) -> dict[str, float]:
    """Scores each document's response against its key.

    The results are `muc_recall`, `muc_precision`, `muc_f1`, the same for the other metrics, and `conll_f1`.
    """
    return score_counts([count_document(key, response) for key, response in documents])


def score_counts(counts: Sequence[Mapping[str, Counts]]) -> dict[str, float]:
    scores: dict[str, float] = {}
    for metric in METRICS:
        total = Counts(*(sum(each[metric][place] for each in counts) for place in range(4)))
        scores |= {f"{metric}_{name}": value for name, value in total.scores().items()}
    return scores | {"conll_f1": fmean(scores[f"{metric}_f1"] for metric in METRICS)}


def count_document(key: Clusters, response: Clusters) -> dict[str, Counts]:
    """Returns one document's counts. Singletons count, and a repeated mention counts once, in its first cluster."""
    keys, responses = without_repeats(key), without_repeats(response)
    owners = {mention: k for k, cluster in enumerate(keys) for mention in cluster}
    shared = Counter((owners[each], r) for r, cluster in enumerate(responses) for each in cluster if each in owners)
    key_mentions, response_mentions = len(owners), sum(map(len, responses))
    links = shared.total() - len(shared)
    recalled = sum(count**2 / len(keys[k]) for (k, _), count in shared.items())
    precise = sum(count**2 / len(responses[r]) for (_, r), count in shared.items())
    aligned = _best_alignment({(k, r): 2 * n / (len(keys[k]) + len(responses[r])) for (k, r), n in shared.items()})
    return {
        "muc": Counts(links, key_mentions - len(keys), links, response_mentions - len(responses)),
        "bcub": Counts(recalled, key_mentions, precise, response_mentions),
        "ceafe": Counts(aligned, len(keys), aligned, len(responses)),
    }


def _best_alignment(similarities: Mapping[tuple[int, int], float]) -> float:
    """Returns the total similarity of the best one-to-one alignment of clusters.

    Clusters compete only within a connected component of overlaps, so each component is solved separately.
    """
    if not similarities:
        return 0.0
    from scipy.sparse import coo_matrix
    from scipy.sparse.csgraph import connected_components

    keys, responses = np.array(list(similarities)).T
    weights = np.array(list(similarities.values()))
    responses = responses + keys.max() + 1
    graph = coo_matrix((weights, (keys, responses)), shape=(responses.max() + 1,) * 2)
    groups = connected_components(graph, directed=False)[1][keys]
    order = np.argsort(groups, kind="stable")
    pairs_by_group = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    return float(sum(_align_group(keys[pairs], responses[pairs], weights[pairs]) for pairs in pairs_by_group))


def _align_group(keys: np.ndarray, responses: np.ndarray, weights: np.ndarray) -> float:
    if len(weights) <= 2:  # two pairs in one group share a cluster
        return weights.max()
    from scipy.optimize import linear_sum_assignment

    rows, columns = (np.unique(each, return_inverse=True)[1] for each in (keys, responses))
    height, width = int(rows.max()) + 1, int(columns.max()) + 1
    if height * width <= _MAX_DENSE_CELLS:
        table = np.zeros((height, width))
        table[rows, columns] = weights
        return table[linear_sum_assignment(table, maximize=True)].sum()
    return _align_sparsely(zip(rows.tolist(), columns.tolist(), weights.tolist(), strict=True))


def _align_sparsely(pairs: Iterable[tuple[int, int, float]]) -> float:
    """Aligns by shortest augmenting paths, which touch only the clusters that they reach.

    SciPy's sparse solver takes quadratic time here.
    """
    gains: dict[int, dict[int, float]] = {}
    for row, column, weight in pairs:
        gains.setdefault(row, {~row: 0.0})[column] = weight  # a row's own negative column stands for no partner
    prices: dict[int, float] = defaultdict(float)
    row_of: dict[int, int] = {}
    column_of: dict[int, int] = {}
    for first in gains:
        reached: dict[int, tuple[float, int]] = {}
        heap: list[tuple[float, bool, int, int]] = []
        row, offset = first, 0.0
        while True:
            for column, gain in gains[row].items():
                heapq.heappush(heap, (offset + prices[column] - gain, column in row_of, column, row))
            while heap[0][2] in reached:
                heapq.heappop(heap)
            loss, is_taken, column, row = heapq.heappop(heap)
            reached[column] = (loss, row)
            if not is_taken:
                break
            row = row_of[column]
            offset = loss + gains[row][column] - prices[column]
        for each, (distance, _) in reached.items():
            prices[each] += loss - distance
        while column in reached:
            row = row_of[column] = reached.pop(column)[1]
            column_of[row], column = column, column_of.get(row, column)
    return sum(gains[row][column] for row, column in column_of.items())
