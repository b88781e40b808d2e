"""What the training loop asks of a backend: to take steps, compute outputs, save and restore."""

import abc
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mtf_bert.data.stream import IS_REAL
from mtf_bert.executors.checkpointer import Checkpointer
from mtf_bert.executors.errors import not_in_checkpoint
from mtf_bert.executors.feed import Feed
from mtf_bert.executors.program import Program
from mtf_bert.graph.task import Outputs
from mtf_bert.messages import progress_bar
from mtf_bert.weights.bundle import Part
from mtf_bert.weights.checkpoint import Checkpoint, Region


class Finished(NamedTuple):
    """Steps that have ended."""

    metrics: Sequence[Mapping[str, float]]
    seconds: float


class Executor(abc.ABC):
    def __init__(self, program: Program) -> None:
        self.program = program
        self.step = program.folder.saved_step()
        """The number of steps that have been started."""
        self.checkpointer = Checkpointer(program.folder, program.keeping)

    @abc.abstractmethod
    def prepare_training(self, feed: Feed) -> None:
        """Does whatever slow work the next step still needs, such as building, compiling and restoring."""

    @abc.abstractmethod
    def train(self, feed: Feed, until_step: int) -> list[Finished]:
        """Starts one step or more, and returns those that have ended since the last call."""

    def finish_steps(self) -> list[Finished]:
        """Waits for the steps that are still running."""
        return []

    def agree(self, requests: Sequence[int]) -> Sequence[int]:
        """Returns the largest of each of the processes' requests. It may answer one call late, alike on all."""
        return requests

    @abc.abstractmethod
    def save(self, waits: bool) -> None:
        """Saves the present step. Unless it `waits`, the files may still be on their way when it returns."""

    @abc.abstractmethod
    def outputs(self, feed: Feed, checkpoint: str | None) -> Iterator[Outputs]:
        """Yields the task's outputs for each batch, from a checkpoint or else from the first weights."""

    @abc.abstractmethod
    def close(self, but: Feed | None = None) -> None:
        """Frees what it has built for its feeds. Steps that were not saved are lost."""

    def real_outputs(self, feed: Feed, batch_count: int | None, checkpoint: str | None) -> Iterator[Outputs]:
        """Yields each batch's outputs, without its padding rows. The default checkpoint is the latest."""
        computed = self.outputs(feed, checkpoint or self.program.folder.latest_checkpoint())
        first = list(itertools.islice(computed, 1))  # it waits for the model, which must not count as its time
        batches = itertools.chain(first, computed)
        for batch in progress_bar("batch", batch_count, iterable=batches, leave=False, unit="batch", delay=5):
            yield {name: rows[batch[IS_REAL] > 0] for name, rows in batch.items() if name != IS_REAL}

    @property
    def _present_checkpoint(self) -> str | None:
        return self.program.folder.checkpoint(self.step) if self.step else None

    def _write(self, parts: Iterable[Part], own_bytes: int, waits: bool) -> None:
        monitor = self.program.monitor
        prepare = monitor.record_save() if monitor else lambda: None
        self.checkpointer.save(self.step, parts, own_bytes, prepare, waits)

    def _reader(self, prefix: str, shapes: Mapping[str, Sequence[int]]) -> Callable[..., np.ndarray]:
        """Returns what reads a tensor of these `shapes` from a checkpoint: whole, or at least a region of it."""
        self.checkpointer.wait()
        checkpoint, base = Checkpoint(prefix), self.program.base_weights()
        for name, shape in shapes.items():
            if name not in base and checkpoint.shapes.get(name) != tuple(shape):
                raise not_in_checkpoint(f"{name} of shape {list(shape)}")

        def read(name: str, region: Region | None = None) -> np.ndarray:
            return base[name].read() if name in base else checkpoint.read(name, region)

        return read
