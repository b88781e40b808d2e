"""Which source each row of a mixture comes from.

A stage repeats a fixed pattern, in which each source's rows are evenly spread. So any stretch of rows has the asked
shares, and the number of rows that a source has given by any place is known without reading them.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from mtf_bert.data.records import RecordSet

_PATTERN_ROWS = 1 << 16


@dataclass(frozen=True)
class Stage:
    step: int
    """The number of steps before it."""
    first_row: int
    rows: Mapping[str, int]
    """Each source's rows in one turn of the pattern."""

    @classmethod
    def of(cls, step: int, first_row: int, row_weights: Mapping[str, float]) -> Self:
        total = sum(row_weights.values())
        rows = {name: max(round(_PATTERN_ROWS * weight / total), 1) for name, weight in row_weights.items() if weight}
        return cls(step, first_row, rows)

    @functools.cached_property
    def pattern(self) -> np.ndarray:
        """For each row of one turn, the place of its source in `rows`."""
        counts = list(self.rows.values())
        times = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
        return np.repeat(np.arange(len(counts)), counts)[np.argsort(times, kind="stable")]

    def drawn(self, count: int) -> dict[str, int]:
        """Returns how many of its first `count` rows each source gives."""
        turns, rest = divmod(count, len(self.pattern))
        in_rest = np.bincount(self.pattern[:rest], minlength=len(self.rows)).tolist()
        return {name: turns * rows + more for (name, rows), more in zip(self.rows.items(), in_rest, strict=True)}


@dataclass(frozen=True)
class Mixture:
    sources: Mapping[str, RecordSet]
    stages: Sequence[Stage]
    """Those before the present one may name sources that the run no longer has."""

    def spans(self) -> Iterator[tuple[Stage, float]]:
        """Yields each stage, and the row at which it ends."""
        return zip(self.stages, [*(stage.first_row for stage in self.stages[1:]), math.inf], strict=True)

    def positions(self, row: int) -> dict[str, int]:
        """Returns how many rows each source has given before this row of the mixture."""
        found = dict.fromkeys(self.sources, 0)
        for stage, end in self.spans():
            for name, count in stage.drawn(max(int(min(row, end)) - stage.first_row, 0)).items():
                if name in found:
                    found[name] += count
        return found

    def epochs(self, row: int) -> dict[str, float]:
        return {name: count / self.sources[name].count for name, count in self.positions(row).items()}


def continued(earlier: Sequence[Stage], planned: Sequence[Stage]) -> list[Stage]:
    """Joins the stages that a run has been through to those ahead. One that changes nothing is no new stage."""
    stages = [each for each in earlier if each.first_row < planned[0].first_row]
    for stage in planned:
        if not stages or stages[-1].rows != stage.rows:
            stages.append(stage)
    return stages
