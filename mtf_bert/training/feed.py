"""The batches of one stage of a run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from mtf_bert.data.stream import WHOLE, Share
from mtf_bert.training.program import Program
from mtf_bert.training.task import Task


@dataclass(frozen=True, eq=False)
class Feed:
    batch_size: int
    dataset: Callable[[int, int, Share], Any]
    """Makes the batches, from the batch size, the first step and the reader's share."""
    max_batches: int | None = None
    task: Task | None = None
    """One part of a multi-task model, if the feed is not for the program's own task."""
    slot_lengths: tuple[int, ...] = ()
    """Each slot of a batch holds at most this many tokens, if that is known."""
    skipped_batches: int = 0

    def batches(self, first_step: int = 0, share: Share = WHOLE) -> Any:
        return self.dataset(self.batch_size, first_step + self.skipped_batches, share)

    def program(self, whole: Program) -> Program:
        return replace(
            whole, task=self.task or whole.task, batching=replace(whole.batching, slot_lengths=self.slot_lengths)
        )
