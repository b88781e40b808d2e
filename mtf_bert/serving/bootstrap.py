"""A model's scores on a data set, with their intervals, and their differences from another model's."""

import functools
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mtf_bert.messages import UserError
from mtf_bert.tasks.problem import Problem
from mtf_bert.tasks.unit_scores import UnitScores
from mtf_bert.text.memory import InMemory

SAMPLES, SEED, LEVEL = 1000, 0, 0.95
FEWEST_UNITS = 10
"""With fewer, a bootstrap has too little to vary, and calls almost any difference real."""
_SMALLEST_DIFFERENCE = 5e-5  # two backends' rounding can shift every example's loss the same way


class Difference(NamedTuple):
    """Holds a score minus a baseline's."""

    value: float
    """The difference on the whole data set."""
    interval: tuple[float, float] | None
    """Its 95% interval, if the metric has one."""
    is_beyond_noise: bool | None
    """Whether that interval leaves out 0, and the difference shows in four decimals. None if there is no interval."""


def _name_of(data: str) -> str:
    """All rows in memory have one name, so a checksum tells them apart."""
    if not isinstance(data, InMemory):
        return data
    return f"{data} ({zlib.crc32(ascii([sorted(row.cells.items()) for row in data.rows]).encode()):08x})"


@dataclass(frozen=True)
class Scored:
    """What was scored, as far as two models' scores must agree in it to be compared."""

    data: str
    head_kind: str = ""
    classes: Sequence[int] = field(default=(), repr=False)
    """With two classes, each example's number, since F1 is that of the second."""

    @classmethod
    def of(cls, problem: Problem) -> "Scored":
        data, head = "; ".join(map(_name_of, problem.data_names.evaluations.values())), problem.head
        if not (head and head.kind == "classification" and len(head.labels) == 2):
            return cls(data, head.kind if head else "")
        return cls(data, head.kind, [each.label for own in problem.evaluations.values() for each in own])

    def check_comparable(self, other: "Scored") -> None:
        if self.data != other.data:
            raise UserError(f"one model was scored on {other.data}, and the other on {self.data}. Use the same data.")
        if self.classes and other.classes and self.classes != other.classes:
            raise UserError(
                "the models have their two classes in different orders, so their F1 would be of different classes. "
                "Give the data's labels in one order, with --labels."
            )


def _interval(samples: np.ndarray) -> tuple[float, float] | None:
    if np.isnan(samples).mean() > 0.5:
        return None
    low, high = np.nanquantile(samples, [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    return float(low), float(high)


class Evaluation(dict[str, float]):
    """Maps each metric to its score, under the name that it has in a run's results. `Encoder.evaluate` returns one.

    Its `size` says how much was scored, as in "872 examples", and its `count` is that number.
    """

    def __init__(self, sets: Mapping[str, UnitScores], scored: Scored, size: str, notes: Sequence[str] = ()) -> None:
        super().__init__({prefix + name: x for prefix, each in sets.items() for name, x in each.whole().items()})
        self.sets, self.scored, self.size, self.notes = sets, scored, size, notes
        self.count = sum(each.count for each in sets.values())

    @functools.cached_property
    def _samples(self) -> Mapping[str, np.ndarray]:
        """Each metric on each sample. The draws depend only on the count of units, so all models share them."""
        samples: dict[str, np.ndarray] = defaultdict(lambda: np.full(SAMPLES, np.nan))
        for prefix, scores in self.sets.items():
            draw = np.random.default_rng(SEED)
            for sample in range(SAMPLES if scores.count >= FEWEST_UNITS else 0):
                for name, value in scores.of(draw.integers(scores.count, size=scores.count)).items():
                    samples[prefix + name][sample] = value
        return samples

    def intervals(self) -> dict[str, tuple[float, float]]:
        """Returns the 95% interval of each metric that has one, from a seeded bootstrap."""
        return {name: interval for name in self if (interval := _interval(self._samples[name]))}

    def differences(self, baseline: "Evaluation") -> dict[str, Difference]:
        """Compares each metric with another model's on the same data, by a paired bootstrap."""
        self.scored.check_comparable(baseline.scored)
        if self.count != baseline.count:
            raise UserError(
                f"one model was scored on {baseline.size}, and the other on {self.size}. Use the same data."
            )
        found = {}
        for name in filter(baseline.__contains__, self):
            if "eval_loss" in name and self.scored.head_kind != baseline.scored.head_kind:
                continue  # each kind of head has a loss of its own
            value = self[name] - baseline[name]
            interval = _interval(self._samples[name] - baseline._samples[name])  # noqa: SLF001
            is_real = interval and not interval[0] <= 0 <= interval[1] and abs(value) >= _SMALLEST_DIFFERENCE
            found[name] = Difference(value, interval, is_real)
        return found
