"""A data set's metrics as a function of its units, so that a bootstrap can score any sample of them cheaply."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mtf_bert.graph.task import Task

OfSample = Callable[[np.ndarray], Mapping[str, float]]
"""Takes the numbers of some units, which may repeat. It leaves out a metric that they do not define."""
ScorePairs = Callable[[Sequence[tuple[str, str]]], np.ndarray]
"""Gives each pair of a query and a passage a score."""


@dataclass(frozen=True)
class UnitScores:
    count: int
    unit: str
    """What is sampled, such as questions or sentences."""
    of: OfSample
    fixed: Mapping[str, float] = field(default_factory=dict)
    """Results that have no interval, such as a threshold that was fitted to this very data."""
    reranked: "Callable[[ScorePairs, int], UnitScores] | None" = None
    """For a search: returns its scores once a reranker has ordered so many of each query's first results."""

    def whole(self) -> dict[str, float]:
        return {name: float(value) for name, value in {**self.of(np.arange(self.count)), **self.fixed}.items()}

    def with_more(self, more: OfSample) -> "UnitScores":
        return replace(self, of=lambda drawn: {**self.of(drawn), **more(drawn)})


def by_example(task: Task, examples: Sequence[Any], verdicts: Sequence[Any]) -> UnitScores:
    """Suits any task, by calling its `score` on each sample."""
    return UnitScores(
        len(examples), "examples", lambda drawn: task.score([examples[n] for n in drawn], [verdicts[n] for n in drawn])
    )
