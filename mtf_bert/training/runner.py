"""Drives the `model_fn`'s specs and hooks as Estimator would, but keeps graphs and sessions alive between calls."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tqdm import tqdm

from mtf_bert.compat import environment, tf
from mtf_bert.data.stream import IS_REAL
from mtf_bert.storage.literal import literal_prefix
from mtf_bert.training.interruptions import held_signals
from mtf_bert.training.model_fn import Modes, make_model_fn
from mtf_bert.training.program import Program
from mtf_bert.training.saving import CheckpointHook
from mtf_bert.training.task import Outputs, Task


@dataclass(frozen=True, eq=False)
class Feed:
    batch_size: int
    dataset: Callable[[int, int], Any]
    """This makes the batches, from the batch size and the first step."""
    max_batches: int | None = None
    task: Task | None = None
    """This is one part of a multi-task model, if the feed is not for the program's own task."""
    slot_lengths: tuple[int, ...] = ()
    """Each slot of a batch holds at most this many tokens, if that is known."""
    skipped_batches: int = 0

    def program(self, whole: Program) -> Program:
        return replace(
            whole, task=self.task or whole.task, batching=replace(whole.batching, slot_lengths=self.slot_lengths)
        )


class _LiveGraph:
    def __init__(self, program: Program, feed: Feed, mode: str, checkpoint: str | None, first_step: int = 0) -> None:
        backend = program.backend
        with tf.Graph().as_default() as graph, environment.no_collection():
            tf.set_random_seed(program.seed)
            with tf.device(backend.host):
                tf.get_variable(
                    "global_step",
                    [],
                    tf.int64,
                    tf.zeros_initializer(),
                    trainable=False,
                    collections=[tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.GLOBAL_STEP],
                    use_resource=True,
                )
                dataset = feed.dataset(feed.batch_size, first_step + feed.skipped_batches)
                self.batches = tf.data.make_initializable_iterator(dataset)
                features = self.batches.get_next()
            self.spec = make_model_fn(feed.program(program))(features, None, mode, {})
            self.hooks = self.spec.training_hooks + self.spec.prediction_hooks
            self.checkpoint = checkpoint
            readable = checkpoint and literal_prefix(checkpoint)
            # Not MonitoredSession, which would silently start again with stale input when a worker is lost.
            self.session = tf.train.SingularMonitoredSession(
                self.hooks, self.spec.scaffold, backend.target, backend.session_config(), None, 0, readable
            )
            self.raw = self.session.raw_session()
        graph.finalize()

    def restore(self, checkpoint: str | None) -> None:
        if checkpoint != self.checkpoint:
            self.checkpoint = checkpoint
            with self.raw.graph.as_default():
                self.spec.scaffold.saver.restore(self.raw, checkpoint and literal_prefix(checkpoint))
            for hook in self.hooks:
                hook.after_create_session(self.raw, None)


class Runner:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._graphs: dict[tuple[str, Feed], _LiveGraph] = {}

    def train(self, feed: Feed, until_step: int, seconds: float = math.inf) -> None:
        """Trains from the latest checkpoint, and saves one at `until_step`, or once `seconds` have passed."""
        folder = self.program.folder
        first_step = folder.saved_step()
        if (Modes.TRAIN, feed) not in self._graphs:
            live = _LiveGraph(self.program, feed, Modes.TRAIN, folder.latest_checkpoint(), first_step)
            self._graphs[Modes.TRAIN, feed] = live
            live.raw.run(live.batches.initializer)
        live, deadline = self._graphs[Modes.TRAIN, feed], time.monotonic() + seconds
        # A saver looks at whether its caller is in eager mode.
        with live.raw.graph.as_default(), held_signals(folder) as is_interrupted:
            for _ in range(first_step, until_step):
                live.session.run(live.spec.train_op)
                if is_interrupted() or time.monotonic() >= deadline:
                    break
            next(hook for hook in live.hooks if isinstance(hook, CheckpointHook)).save(live.raw)

    def outputs(self, feed: Feed, checkpoint: str | None = None) -> Iterator[Outputs]:
        """Yields the task's outputs for each batch. By default, the weights are those of the latest checkpoint."""
        checkpoint = checkpoint or self.program.folder.latest_checkpoint()
        if (Modes.PREDICT, feed) not in self._graphs:
            self._graphs[Modes.PREDICT, feed] = _LiveGraph(self.program, feed, Modes.PREDICT, checkpoint)
        live = self._graphs[Modes.PREDICT, feed]
        live.restore(checkpoint)
        live.raw.run(live.batches.initializer)
        for _ in itertools.islice(itertools.count(), feed.max_batches):
            try:
                yield live.raw.run(live.spec.predictions)
            except tf.errors.OutOfRangeError:
                return

    def real_outputs(self, feed: Feed, batch_count: int | None, checkpoint: str | None) -> Iterator[Outputs]:
        """Yields each batch's outputs, without its padding rows."""
        computed = self.outputs(feed, checkpoint)
        for batch in tqdm(computed, "predicting", batch_count, leave=False, unit="batch", delay=5, disable=None):
            yield {name: rows[batch[IS_REAL] > 0] for name, rows in batch.items() if name != IS_REAL}

    def all_outputs(self, feed: Feed) -> Outputs:
        """Returns the outputs of every example, once each."""
        batches = list(self.real_outputs(feed, None, None))
        return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}

    def close(self, but: Feed | None = None) -> None:
        """Frees the graphs. It skips the hooks' `end`, since what is in memory after a failure must not be saved."""
        for key in [key for key in self._graphs if key[1] is not but]:
            with contextlib.suppress(tf.errors.OpError):
                self._graphs.pop(key).raw.close()
