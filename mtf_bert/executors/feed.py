"""The batches of one stage of a run."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mtf_bert.backends.backend import Backend
from mtf_bert.compat import tf
from mtf_bert.data.stream import WHOLE, Share
from mtf_bert.executors.program import Program
from mtf_bert.graph.task import Task

Batch = dict[str, np.ndarray]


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


class BatchReader:
    """Supplies a process's share of a feed's batches, which `tf.data` prefetches on its CPU."""

    def __init__(self, feed: Feed, backend: Backend, first_step: int = 0, share: Share = WHOLE) -> None:
        with tf.Graph().as_default(), tf.device(backend.host):
            self._iterator = tf.data.make_initializable_iterator(feed.batches(first_step, share))
            self._features = self._iterator.get_next()
            self._session = tf.Session(config=backend.session_config())
        size = feed.batch_size
        self.whole_batch = {name: tf.TensorSpec([size, *x.shape[1:]], x.dtype) for name, x in self._features.items()}

    def batches(self) -> Iterator[Batch]:
        """Starts again from the first."""
        self._session.run(self._iterator.initializer)
        fetch = self._session.make_callable(self._features)
        with contextlib.suppress(tf.errors.OutOfRangeError):
            while True:
                yield fetch()

    @functools.cached_property
    def training_batches(self) -> Iterator[Batch]:
        return self.batches()

    def close(self) -> None:
        self._session.close()
