"""One fine-tuning task, with its data and its head."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mtf_bert.config.heads import Head


class Paths(NamedTuple):
    """Holds each stage's files, keyed by the prefix of their results."""

    train: Mapping[str, str]
    evaluations: Mapping[str, str]
    tests: Mapping[str, str]


@dataclass(frozen=True)
class Problem:
    name: str
    settings: Any
    """The `TaskSettings`, together with the settings of every kind of task."""
    train: Sequence[Any] = ()
    evaluations: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    tests: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    head: Head | None = None
    head_in_source: str | None = None
    order_in_source: Sequence[int] = ()
    """For each of our outputs, that head's own, where --labels gives another order."""
    own_task: Any = None
    label_names: Sequence[str] = ()
    """The classes that the training data declares, in order."""
    data_names: Paths = field(default_factory=lambda: Paths({}, {}, {}))
    """What each stage's data is called in results."""
    sides: Mapping[int, bool] = field(default_factory=dict)
    """For the digest of each text of the run's training files, whether it is held out."""
