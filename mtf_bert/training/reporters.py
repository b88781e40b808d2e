"""Hooks that bring each step's figures to the monitor."""

import time
from collections.abc import Mapping
from typing import Any

from mtf_bert.compat import internals, tf
from mtf_bert.training.monitor import Monitor


class StepReporter(tf.train.SessionRunHook):
    """Fetches a step's figures in the same call that runs the step."""

    def __init__(self, monitor: Monitor, figures: Mapping[str, tf.Tensor]) -> None:
        self._monitor, self._figures = monitor, figures

    def begin(self) -> None:
        self._step = tf.convert_to_tensor(tf.train.get_global_step())

    def after_create_session(self, session: tf.Session, coord: Any) -> None:
        self._reported = int(session.run(self._step))
        self._monitor.start(self._reported)

    def before_run(self, run_context: Any) -> Any:
        self._started = time.perf_counter()
        options = tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE) if self._monitor.wants_trace else None
        return tf.train.SessionRunArgs(self._figures, options=options if self._figures else None)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if self._monitor.wants_trace:
            timeline = internals.Timeline(run_values.run_metadata.step_stats)
            self._monitor.record_trace(timeline.generate_chrome_trace_format(show_dataflow=False))
        figures = {name: float(value) for name, value in run_values.results.items()}
        self._monitor.record_steps([figures], time.perf_counter() - self._started)


class SaveReporter(tf.train.CheckpointSaverListener):
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def before_save(self, session: tf.Session, global_step_value: int) -> None:
        self._monitor.record_save()


class LoopReporter(StepReporter):
    """Reports the many steps of one TPU call. Each sends its figures to a host queue, which is drained afterwards."""

    def __init__(self, monitor: Monitor, figures: Mapping[str, tf.Tensor], host: str) -> None:
        super().__init__(monitor, {})
        self._names = list(figures)
        with tf.device(host):
            queue = tf.FIFOQueue(-1, [tf.float32], [[len(figures)]])
            self._count = tf.placeholder(tf.int32, [])
            self._rows = queue.dequeue_many(self._count)
        self.host_call = (lambda *values: [queue.enqueue(tf.stack(values))], list(figures.values()))

    def after_run(self, run_context: Any, run_values: Any) -> None:
        step = int(run_context.session.run(self._step))
        rows = run_context.session.run(self._rows, {self._count: step - self._reported})
        self._reported = step
        steps = [dict(zip(self._names, row, strict=True)) for row in rows.tolist()]
        self._monitor.record_steps(steps, time.perf_counter() - self._started)
