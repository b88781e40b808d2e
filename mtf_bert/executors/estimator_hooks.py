"""The hooks of an `EstimatorSpec`. They do what only a session can; the training loop says when."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mtf_bert.compat import tf
from mtf_bert.executors.checkpointer import Checkpointer
from mtf_bert.storage import checkpoints
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.weights.warm_start import feed


class FrozenWeightsHook(tf.train.SessionRunHook):
    """Gives the master variables the weights that no checkpoint holds."""

    def __init__(self, masters: Mapping[str, tf.Variable], readers: Mapping[str, Callable[[], np.ndarray]]) -> None:
        self._masters, self._readers = masters, readers

    def after_create_session(self, session: tf.Session, coord: Any) -> None:
        feed(session, self._masters, self._readers)


class CheckpointHook(tf.train.CheckpointSaverHook):
    """Saves the master variables when it is told to, and at the end. Each host writes those that it holds.

    Unlike the base class that Estimator looks for, it saves no graph, and nothing before a step.
    """

    def __init__(self, folder: RunFolder, checkpointer: Checkpointer, saver: tf.train.Saver, listener: Any) -> None:
        super().__init__(folder.path, save_steps=1, saver=saver, listeners=[listener])
        self._folder, self._checkpointer, self._listener = folder, checkpointer, listener

    def begin(self) -> None:
        self._step = tf.convert_to_tensor(tf.train.get_global_step())
        self._listener.begin()

    def after_create_session(self, session: tf.Session, coord: Any) -> None:
        self._saved_step = session.run(self._step)

    def before_run(self, run_context: Any) -> None:
        return None

    def after_run(self, run_context: Any, run_values: Any) -> None:
        return None

    def end(self, session: tf.Session) -> None:
        self.save(session)

    def save(self, session: tf.Session) -> None:
        step = int(session.run(self._step))
        if step == self._saved_step:
            return
        self._listener.before_save(session, step)
        self._checkpointer.begin(step)
        try:
            # The saver's own pruning takes paths for patterns, and so may remove another run's files.
            with session.graph.as_default():
                self._saver.save(session, self._folder.checkpoint(step), write_meta_graph=False, write_state=False)
        except tf.errors.OpError:
            checkpoints.remove_unfinished(self._folder)
            raise
        self._checkpointer.finish(step)
        self._saved_step = step


class MetricsQueue:
    """Carries the metrics of a TPU call's many steps to the host, where they wait until the call has ended."""

    def __init__(self, metrics: Mapping[str, tf.Tensor], host: str) -> None:
        self._names = list(metrics)
        with tf.device(host):
            queue = tf.FIFOQueue(-1, [tf.float32], [[len(metrics)]])
            self._count = tf.placeholder(tf.int32, [])
            self._rows = queue.dequeue_many(self._count)
        self.host_call = (lambda *values: [queue.enqueue(tf.stack(values))], list(metrics.values()))

    def take(self, session: tf.Session, count: int) -> list[dict[str, float]]:
        rows = session.run(self._rows, {self._count: count})
        return [dict(zip(self._names, row, strict=True)) for row in rows.tolist()]
