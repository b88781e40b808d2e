"""When and how checkpoints are written."""

import time
from dataclasses import dataclass
from typing import Any

from mtf_bert.compat import tf
from mtf_bert.storage.checkpoints import list_as_latest, remove_unfinished
from mtf_bert.storage.run_folder import RunFolder


@dataclass(frozen=True)
class Saving:
    every_steps: int = 1000
    keep: int = 10
    keep_every_hours: float = 2.0
    every_seconds: float | None = None

    def is_due(self, step: int, saved_step: int, saved_at: float) -> bool:
        """Says whether a checkpoint is due. `saved_at` is when `saved_step` was saved, by the monotonic clock."""
        is_late = self.every_seconds is not None and time.monotonic() - saved_at >= self.every_seconds
        return is_late or step // self.every_steps > saved_step // self.every_steps


def make_saver() -> tf.train.Saver:
    """Returns a saver of the master variables, which are unsplit tensors written by the devices that hold them."""
    return tf.train.Saver(tf.global_variables(), sharded=True)


class CheckpointHook(tf.train.CheckpointSaverHook):
    """Saves checkpoints.

    Unlike the base class that Estimator looks for, it saves no graph, and nothing before a step.
    """

    def __init__(self, folder: RunFolder, saving: Saving, saver: tf.train.Saver, listeners: list[Any]) -> None:
        super().__init__(folder.path, save_steps=1, saver=saver, listeners=listeners)
        self._folder, self._saving = folder, saving
        self._saved_step = 0

    def begin(self) -> None:
        self._step = tf.convert_to_tensor(tf.train.get_global_step())
        for listener in self._listeners:
            listener.begin()

    def after_create_session(self, session: tf.Session, coord: Any) -> None:
        self._saved_step, self._saved_at = session.run(self._step), time.monotonic()

    def before_run(self, run_context: Any) -> None:
        return None

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if self._saving.is_due(run_context.session.run(self._step), self._saved_step, self._saved_at):
            self.save(run_context.session)

    def end(self, session: tf.Session) -> None:
        self.save(session)
        for listener in self._listeners:
            listener.end(session, self._saved_step)

    def save(self, session: tf.Session) -> None:
        step = int(session.run(self._step))
        if step == self._saved_step:
            return
        for listener in self._listeners:
            listener.before_save(session, step)
        try:
            # The saver's own pruning takes paths for patterns, and so may remove another run's files.
            self._saver.save(session, self._folder.checkpoint(step), write_meta_graph=False, write_state=False)
        except tf.errors.OpError:
            remove_unfinished(self._folder)
            raise
        list_as_latest(self._folder, step, self._saving.keep, self._saving.keep_every_hours)
        self._saved_step, self._saved_at = step, time.monotonic()
        for listener in self._listeners:
            listener.after_save(session, step)


class ReleaseMasters(tf.train.SessionRunHook, tf.train.CheckpointSaverListener):
    """Frees the master variables between checkpoints, where they would double the memory of every split variable."""

    def __init__(self, release: tf.Operation) -> None:
        self._release = release

    def after_create_session(self, session: tf.Session, coord: Any) -> None:
        session.run(self._release)

    def after_save(self, session: tf.Session, global_step_value: int) -> None:
        session.run(self._release)

    def end(self, *_: Any) -> None:
        """Does nothing. It takes any arguments, since a hook's `end` and a listener's take different ones."""
