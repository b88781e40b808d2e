"""Drives the `model_fn`'s specs and hooks as Estimator would, but keeps graphs and sessions alive between calls."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from mtf_bert.compat import tf
from mtf_bert.training.model_fn import Modes, make_model_fn
from mtf_bert.training.program import Program
from mtf_bert.training.saving import CheckpointHook
from mtf_bert.training.task import Outputs, Task


@dataclass(frozen=True, eq=False)
class Feed:
    batch_size: int
    dataset: Callable[[int, int], Any]
    """Makes the batches, from the batch size and the first step."""
    max_batches: int | None = None
    task: Task | None = None
    """Where it is not the program's own: one part of a multi-task model."""

    def program(self, whole: Program) -> Program:
        return replace(whole, task=self.task or whole.task)


class _LiveGraph:
    def __init__(self, program: Program, feed: Feed, mode: str, first_step: int = 0) -> None:
        self._folder = program.folder
        backend = program.backend
        with tf.Graph().as_default() as graph:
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
                self.batches = tf.data.make_initializable_iterator(feed.dataset(feed.batch_size, first_step))
                features = self.batches.get_next()
            self.spec = make_model_fn(feed.program(program))(features, None, mode, {})
            self.hooks = self.spec.training_hooks + self.spec.prediction_hooks
            self.checkpoint = self._folder.latest_checkpoint()
            # Not MonitoredSession, which would silently start again with stale input when a worker is lost.
            self.session = tf.train.SingularMonitoredSession(
                self.hooks, self.spec.scaffold, backend.target, backend.session_config(), None, 0, self.checkpoint
            )
            self.raw = self.session.raw_session()
            if listed := tf.train.get_checkpoint_state(self._folder.path):  # so that old ones go in their turn
                self.spec.scaffold.saver.recover_last_checkpoints(listed.all_model_checkpoint_paths)
        graph.finalize()

    def restore_latest(self) -> None:
        latest = self._folder.latest_checkpoint()
        if latest != self.checkpoint:
            self.checkpoint = latest
            with self.raw.graph.as_default():
                self.spec.scaffold.saver.restore(self.raw, latest)
            for hook in self.hooks:
                hook.after_create_session(self.raw, None)


class Runner:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._graphs: dict[tuple[str, Feed], _LiveGraph] = {}

    def train(self, feed: Feed, until_step: int) -> None:
        """Go on from the latest checkpoint, and end with one at `until_step`."""
        first_step = self.program.folder.saved_step()
        if (Modes.TRAIN, feed) not in self._graphs:
            live = self._graphs[Modes.TRAIN, feed] = _LiveGraph(self.program, feed, Modes.TRAIN, first_step)
            live.raw.run(live.batches.initializer)
        live = self._graphs[Modes.TRAIN, feed]
        with live.raw.graph.as_default():  # a saver looks at whether its caller is in eager mode
            for _ in range(first_step, until_step):
                live.session.run(live.spec.train_op)
            next(hook for hook in live.hooks if isinstance(hook, CheckpointHook)).save(live.raw)

    def outputs(self, feed: Feed) -> Iterator[Outputs]:
        """The task's outputs for each batch, from the latest checkpoint."""
        if (Modes.PREDICT, feed) not in self._graphs:
            self._graphs[Modes.PREDICT, feed] = _LiveGraph(self.program, feed, Modes.PREDICT)
        live = self._graphs[Modes.PREDICT, feed]
        live.restore_latest()
        live.raw.run(live.batches.initializer)
        for _ in itertools.islice(itertools.count(), feed.max_batches):
            try:
                yield live.raw.run(live.spec.predictions)
            except tf.errors.OutOfRangeError:
                return

    def close(self) -> None:
        """Free all graphs. It skips the hooks' `end`: after a failure, what is in memory must not be saved."""
        for live in self._graphs.values():
            with contextlib.suppress(tf.errors.OpError):
                live.raw.close()
        self._graphs.clear()
