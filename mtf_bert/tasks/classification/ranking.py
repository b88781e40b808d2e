"""How well probabilities rank a label's examples above the others: the AUC, and the best decision threshold."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

MOST_KEPT = 1 << 22


class Standing(NamedTuple):
    """Where the rows of which a label is true stand among those of which it is false."""

    true_rows: np.ndarray
    false_rows: np.ndarray
    """In order of probability."""
    below: np.ndarray
    """For each true row, how many false ones have a lower probability."""
    up_to: np.ndarray
    """How many have a lower or an equal one."""


def mean_auc(standings: Iterable[Standing], times: np.ndarray) -> dict[str, float]:
    """Returns the mean area under the ROC curve, over the labels that are true of some rows and not of all.

    Each row counts so many `times`.
    """
    areas = []
    for true_rows, false_rows, below, up_to in standings:
        true, false = times[true_rows], np.append(0, times[false_rows].cumsum())
        if pairs := true.sum() * false[-1]:
            areas.append(true @ (false[below] + false[up_to]) / 2 / pairs)  # a tie counts half
    return {"eval_auc": float(np.mean(areas))} if areas else {}


class Ranking:
    """Keeps the probabilities of all true labels, and those of false ones for as many rows as fit in 32 MiB.

    The results are exact up to `MOST_KEPT` pairs of a row and a label. Past that, a fixed random sample of the rows
    stands for the false labels.
    """

    def __init__(self, rows: int, labels: int) -> None:
        kept = np.random.default_rng(0).permutation(rows)[: max(MOST_KEPT // labels, 1)]
        self._rows, self._kept, self._places = rows, kept, np.full(rows, -1)
        self._places[kept] = np.arange(len(kept))
        self._false = np.full((labels, len(kept)), np.nan)
        self._true_rows, self._true_labels, self._true = array("q"), array("q"), array("d")

    def add(self, row: int, probabilities: np.ndarray, true_labels: Sequence[int]) -> None:
        self._true_rows.extend([row] * len(true_labels))
        self._true_labels.extend(true_labels)
        self._true.extend(probabilities[true_labels])
        if (place := self._places[row]) >= 0:
            self._false[:, place] = probabilities
            self._false[true_labels, place] = np.nan

    def _of(self, label: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Returns the sorted probabilities where a label is true, and where it is false. None pools all labels."""
        true, false = np.asarray(self._true), self._false
        if label is not None:
            true, false = true[np.asarray(self._true_labels) == label], false[label]
        return np.sort(true), np.sort(false[~np.isnan(false)])

    def standings(self) -> Iterator[Standing]:
        for label in set(self._true_labels):
            is_own, false = np.asarray(self._true_labels) == label, self._false[label]
            true, order = np.asarray(self._true)[is_own], np.argsort(false)[: np.count_nonzero(~np.isnan(false))]
            below, up_to = false[order].searchsorted(true, "left"), false[order].searchsorted(true, "right")
            yield Standing(np.asarray(self._true_rows)[is_own], self._kept[order], below, up_to)

    def best_threshold(self, score: str, label: int | None) -> float:
        """Returns the threshold with the best score, and of equally good ones the nearest to a half.

        It lies midway between two probabilities, so that another device's rounding changes no decision.
        """
        true, false = self._of(label)
        edges = np.unique(np.concatenate([[0.0, 1.0], true, false]))
        above = edges.searchsorted([*true, 1.0]).clip(1, len(edges) - 1)  # only a cut just below a true one can be best
        cuts = np.append((edges[above - 1] + edges[above]) / 2, 0.5)
        cuts = cuts[(cuts > 0) & (cuts < 1)]
        negatives = float(self._rows * (len(self._false) if label is None else 1) - true.size)
        fn = true.searchsorted(cuts, "right").astype(float)
        tn = false.searchsorted(cuts, "right") * negatives / max(false.size, 1)
        tp, fp = true.size - fn, negatives - tn
        f1, other_f1 = (2 * right / np.maximum(2 * right + fp + fn, 1) for right in (tp, tn))
        spread = np.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))
        mcc = (tp * tn - fp * fn) / np.maximum(spread, 1)
        values = {"f1": f1, "macro_f1": f1 + other_f1, "mcc": mcc, "accuracy": tp + tn}[score]
        best = cuts[values == values.max()]
        return float(best[np.abs(best - 0.5).argmin()])
