"""One fine-tuning task, with its data and its head."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mtf_bert.config.finetuning import TaskSettings
from mtf_bert.config.heads import Head


@dataclass
class Problem:
    name: str
    settings: TaskSettings
    head: Head | None = None
    train: Sequence[Any] = ()
    evaluations: dict[str, Sequence[Any]] = field(default_factory=dict)
    """Each set, by the prefix of its results."""
    tests: dict[str, Sequence[Any]] = field(default_factory=dict)
    head_in_source: str | None = None
    order_in_source: Sequence[int] = ()
    """Which output of that head each of ours is, where --labels gives another order."""
    own_task: Any = None
