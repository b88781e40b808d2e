"""Runs steps with a real `TPUEstimator`. That has a loop of its own, so it runs on a thread, call by call."""

import contextlib
import functools
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

from mtf_bert.backends.tpu import TpuBackend
from mtf_bert.compat import internals, tf
from mtf_bert.data.stream import Share
from mtf_bert.executors.estimator_hooks import CheckpointHook, MetricsQueue
from mtf_bert.executors.executor import Executor, Finished
from mtf_bert.executors.feed import Feed
from mtf_bert.executors.model_fn import Watcher, make_model_fn
from mtf_bert.executors.program import Program
from mtf_bert.graph.task import Outputs
from mtf_bert.storage.literal import literal_folder, literal_prefix


def make_estimator(program: Program, batch_size: int, watcher: Watcher | None = None) -> Any:
    """Returns a `TPUEstimator` that sends every core the whole batch. The layout decides what a core keeps."""
    backend, tpu = program.backend, tf.estimator.tpu
    assert isinstance(backend, TpuBackend)
    tpu_config = tpu.TPUConfig(
        iterations_per_loop=backend.iterations_per_loop,
        num_cores_per_replica=1,
        per_host_input_for_training=tpu.InputPipelineConfig.BROADCAST,
        tpu_job_name=backend.job,
    )
    with mock.patch.dict(os.environ, TF_CONFIG="{}"):  # which describes a cluster, not this TPU
        config = tpu.RunConfig(
            tpu_config,
            master=backend.target,
            model_dir=literal_folder(program.folder.path),
            session_config=backend.session_config(),
            tf_random_seed=program.seed,
            save_summary_steps=0,
            save_checkpoints_secs=None,
            log_step_count_steps=None,
        )
    sizes = dict.fromkeys(("train_batch_size", "eval_batch_size", "predict_batch_size"), batch_size)
    return tpu.TPUEstimator(make_model_fn(program, watcher), config=config, use_tpu=True, export_to_tpu=False, **sizes)


def _input_fn(feed: Feed, first_step: int) -> Callable[..., Any]:
    def input_fn(params: Mapping[str, Any]) -> Any:
        return feed.batches(first_step, Share(is_tpu_host=True)).take(feed.max_batches or -1)

    return input_fn


class _Abandoned(Exception):
    """Ends a call of `TPUEstimator.train` without the hooks' `end`, which would save."""


class _Training(tf.train.SessionRunHook):
    """One call of `TPUEstimator.train`, which goes on only when it is told to."""

    def __init__(self, program: Program, feed: Feed, first_step: int, until_step: int) -> None:
        self.until_step, self._step = until_step, first_step
        self._reports: queue.SimpleQueue[Finished | BaseException | None] = queue.SimpleQueue()
        self._orders: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._is_waiting = False
        self.is_saved = True
        estimator = make_estimator(feed.program(program), feed.batch_size, self._watch)
        train = functools.partial(estimator.train, _input_fn(feed, first_step), max_steps=until_step)
        threading.Thread(target=self._run, args=(train,), name="TPUEstimator", daemon=True).start()

    def _run(self, train: Callable[[], None]) -> None:
        try:
            with contextlib.suppress(_Abandoned), internals.own_signal_handlers():
                train()
            self._reports.put(None)
        except BaseException as error:
            self._reports.put(error)

    def _watch(self, metrics: MetricsQueue, saving: CheckpointHook) -> tf.train.SessionRunHook:
        self._metrics, self._saving = metrics, saving
        return self

    def begin(self) -> None:
        self._global_step = tf.convert_to_tensor(tf.train.get_global_step())

    def before_run(self, run_context: Any) -> None:
        self._started = time.perf_counter()

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._session, before = run_context.session, self._step
        self._step = int(self._session.run(self._global_step))
        metrics = self._metrics.take(self._session, self._step - before)
        self._reports.put(Finished(metrics, time.perf_counter() - self._started))
        order = self._orders.get()
        if order == "abandon":
            raise _Abandoned
        if order == "stop":
            run_context.request_stop()

    def _report_after(self, order: str) -> Finished | None:
        if self._is_waiting:
            self._orders.put(order)
        self._is_waiting = False
        report = self._reports.get()
        if isinstance(report, BaseException):
            raise report
        self._is_waiting = report is not None
        return report

    def take_steps(self) -> Finished:
        self.is_saved = False
        report = self._report_after("go on")
        assert report, "TPUEstimator ended before its last step"
        return report

    def save(self) -> None:
        self._saving.save(self._session)
        self.is_saved = True

    def close(self) -> None:
        if self._is_waiting:
            self._report_after("stop" if self.is_saved else "abandon")
        else:
            self._orders.put("abandon")


class TpuExecutor(Executor):
    _training: _Training | None = None

    def prepare_training(self, feed: Feed) -> None:
        """`TPUEstimator` builds its graph as it trains."""

    def train(self, feed: Feed, until_step: int) -> list[Finished]:
        if self._training is None or self._training.until_step != until_step:
            self.close()
            self._training = _Training(self.program, feed, self.step, until_step)
        finished = self._training.take_steps()
        self.step += len(finished.metrics)
        return [finished]

    def save(self, waits: bool) -> None:
        assert self._training
        if self.program.monitor:
            self.program.monitor.record_save()()
        self._training.save()

    def outputs(self, feed: Feed, checkpoint: str | None) -> Iterator[Outputs]:
        self.close()  # the TPU runs one program at a time
        return make_estimator(feed.program(self.program), feed.batch_size).predict(
            _input_fn(feed, 0), checkpoint_path=checkpoint and literal_prefix(checkpoint), yield_single_examples=False
        )

    def close(self, but: Feed | None = None) -> None:
        training, self._training = self._training, None
        if training:
            training.close()
