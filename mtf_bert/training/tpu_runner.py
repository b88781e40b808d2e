"""Drives the `model_fn` with a real `TPUEstimator`."""

import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

from mtf_bert.compat import internals, tf
from mtf_bert.sharding.tpu import TpuBackend
from mtf_bert.storage.literal import literal_folder, literal_prefix
from mtf_bert.training.interruptions import held_signals
from mtf_bert.training.model_fn import make_model_fn
from mtf_bert.training.program import Program
from mtf_bert.training.runner import Feed, Runner
from mtf_bert.training.task import Outputs


def make_estimator(program: Program, batch_size: int) -> Any:
    """Returns a `TPUEstimator` that sends every core the whole batch.

    The layout decides what a core keeps. Our hooks do all saving and logging.
    """
    backend, tpu = program.backend, tf.estimator.tpu
    assert isinstance(backend, TpuBackend)
    tpu_config = tpu.TPUConfig(
        iterations_per_loop=min(backend.iterations_per_loop, program.saving.every_steps),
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
    return tpu.TPUEstimator(make_model_fn(program), config=config, use_tpu=True, export_to_tpu=False, **sizes)


def _input_fn(feed: Feed, first_step: int) -> Callable[..., Any]:
    def input_fn(params: Mapping[str, Any]) -> Any:
        return feed.dataset(params["batch_size"], first_step + feed.skipped_batches).take(feed.max_batches or -1)

    return input_fn


class _Pause(tf.train.SessionRunHook):
    def __init__(self, seconds: float, is_interrupted: Callable[[], bool]) -> None:
        self._seconds, self._is_interrupted = seconds, is_interrupted

    def after_create_session(self, session: tf.Session, coord: Any) -> None:
        self._deadline = time.monotonic() + self._seconds

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if self._is_interrupted() or time.monotonic() >= self._deadline:
            run_context.request_stop()


class TpuRunner(Runner):
    def train(self, feed: Feed, until_step: int, seconds: float = math.inf) -> None:
        input_fn = _input_fn(feed, self.program.folder.saved_step())
        estimator = make_estimator(feed.program(self.program), feed.batch_size)
        with held_signals(self.program.folder) as is_interrupted, internals.own_signal_handlers():
            estimator.train(input_fn, [_Pause(seconds, is_interrupted)], max_steps=until_step)

    def outputs(self, feed: Feed, checkpoint: str | None = None) -> Iterator[Outputs]:
        return make_estimator(feed.program(self.program), feed.batch_size).predict(
            _input_fn(feed, 0), checkpoint_path=checkpoint and literal_prefix(checkpoint), yield_single_examples=False
        )
