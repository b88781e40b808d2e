"""An evaluation by class: counts, confusions and the most confident mistakes, gathered one prediction at a time."""

import abc
import heapq
from array import array
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mtf_bert.tasks.unit_scores import OfSample

MOST_MISTAKES, MOST_DRAWN = 200, 20


class Confusion(NamedTuple):
    counts: np.ndarray
    shares: np.ndarray
    """Each count over all those with the same truth."""
    rows: Sequence[str]
    columns: Sequence[str]
    axes: tuple[str, str]
    """What the rows and the columns are."""


class Breakdown(abc.ABC):
    """Holds a few numbers for each class, and nothing for each pair of an example and a class."""

    unit = "examples"
    mistake_columns: Sequence[str]
    f1_meaning: str
    """The end of the sentence that starts "eval_f1 is"."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._counts, self._shares = np.zeros((3, len(names)), np.int64), array("q")
        self.real, self.found, self.right = self._counts
        self._mistakes: list[tuple[float, int, Sequence[str]]] = []

    @abc.abstractmethod
    def add(self, number: int, prediction: Any) -> None:
        """Counts the prediction for the example of that number. They may come in any order."""

    def add_for_sampling(self, number: int, prediction: Any) -> None:
        """Does what `add` does, and keeps that example's share of the counts for `of_sample`."""
        before = self._counts.copy()
        self.add(number, prediction)
        share = (self._counts - before).ravel()
        for place in np.flatnonzero(share).tolist():
            self._shares.extend((number, place, share[place]))

    def of_sample(self) -> OfSample:
        """Returns what gives the `scores` of a sample of the examples, as large as they are."""
        numbers, places, shares = np.asarray(self._shares).reshape(-1, 3).T

        def of(drawn: np.ndarray) -> dict[str, float]:
            times = np.bincount(drawn, minlength=len(drawn))
            return _macro_f1(*np.bincount(places, shares * times[numbers], self._counts.size).reshape(3, -1))

        return of

    @abc.abstractmethod
    def confusion(self) -> Confusion:
        """Returns a matrix that is small enough to draw."""

    def best_threshold(self, score: str) -> float:
        """Returns the decision threshold that maximizes a score, for a head that can have one."""
        raise NotImplementedError

    def note_mistake(self, confidence: float, number: int, *cells: str) -> None:
        keep = heapq.heappush if len(self._mistakes) < MOST_MISTAKES else heapq.heappushpop
        keep(self._mistakes, (confidence, -number, cells))

    def mistakes(self) -> list[tuple[Any, ...]]:
        """Returns the confidence and the `mistake_columns` of each, the most confident first."""
        return [(confidence, *cells) for confidence, _, cells in sorted(self._mistakes, reverse=True)]

    def by_class(self) -> dict[str, np.ndarray]:
        return {
            "precision": self.right / np.maximum(self.found, 1),
            "recall": self.right / np.maximum(self.real, 1),
            "f1": _f1(self.real, self.found, self.right),
            "support": self.real,
            "predicted": self.found,
        }

    def scores(self) -> dict[str, float]:
        return _macro_f1(self.real, self.found, self.right)


def _f1(real: np.ndarray, found: np.ndarray, right: np.ndarray) -> np.ndarray:
    return 2 * right / np.maximum(real + found, 1)


def _macro_f1(real: np.ndarray, found: np.ndarray, right: np.ndarray) -> dict[str, float]:
    """Macro F1 leaves out the classes that neither occur nor are predicted."""
    f1 = _f1(real, found, right)[real + found > 0]
    return {"eval_macro_f1": f1.mean() if f1.size else 0.0}


def confusion_of(pairs: Counter[tuple[int, int]], names: Sequence[str], unit: str) -> Confusion:
    """Makes a matrix from counts of (true, predicted) classes. Of many classes, it shows the most confused."""
    mistakes = np.zeros(len(names))
    for (truth, found), count in pairs.items():
        mistakes[[truth, found]] += count * (truth != found)
    shown = sorted(np.argsort(-mistakes, kind="stable")[:MOST_DRAWN].tolist())
    places = {number: place for place, number in enumerate(shown)}
    titles = [names[number] for number in shown]
    if len(names) > len(shown):
        titles.append("(all others)")
    counts = np.zeros((len(titles), len(titles)), np.int64)
    for (truth, found), count in pairs.items():
        counts[places.get(truth, -1), places.get(found, -1)] += count
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    return Confusion(counts, shares, titles, titles, ("true label", f"predicted label (counts of {unit})"))
