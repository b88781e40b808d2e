"""The part of a training job that needs TensorFlow: opening the backend, and doing so again when it is lost."""

import contextlib
import time
from collections.abc import Callable
from typing import Any, TypeVar

from mtf_bert.compat import tf2
from mtf_bert.config.bert import BertConfig
from mtf_bert.config.settings import MeshSettings, RunSettings
from mtf_bert.jobs.run import Run
from mtf_bert.layout.hardware import backend_name
from mtf_bert.messages import DeviceLost, warn
from mtf_bert.optim.update import Recipe
from mtf_bert.sharding.backend import Backend
from mtf_bert.sharding.cluster import open_cluster
from mtf_bert.sharding.local import open_local
from mtf_bert.sharding.simulator import open_simulated_tpu
from mtf_bert.sharding.tpu import TpuBackend, open_tpu
from mtf_bert.training.loop import plain_errors
from mtf_bert.training.monitor import Monitor
from mtf_bert.training.program import Program
from mtf_bert.training.runner import Runner
from mtf_bert.training.saving import Saving
from mtf_bert.training.task import Task
from mtf_bert.training.tpu_runner import TpuRunner

T = TypeVar("T")

_BACKENDS: dict[str, Callable[[MeshSettings], Backend]] = {
    "local": open_local,
    "cluster": open_cluster,
    "tpu": open_tpu,
    "simulated_tpu": open_simulated_tpu,
}
_PAUSE_SECONDS = 2.0


def _recipe(settings: RunSettings, steps: int, warmup_steps: int) -> Recipe:
    return Recipe(
        settings.learning_rate or 0.0,
        steps,
        warmup_steps,
        settings.optimizer,
        settings.weight_decay_rate,
        settings.clip_gradients,
        settings.max_optimized_variable_size,
    )


def _saving(settings: RunSettings) -> Saving:
    return Saving(
        settings.save_checkpoints_steps,
        settings.keep_checkpoint_max,
        settings.keep_checkpoint_every_n_hours,
        settings.save_checkpoints_secs,
    )


def execute(
    run: Run[Any], task: Task, config: BertConfig, steps: int, warmup_steps: int, work: Callable[[Runner], T]
) -> T:
    """`work` may be called again after a device is lost, and must then go on from the latest checkpoint."""
    settings = run.settings
    if settings.verbose_logging:
        tf2.get_logger().setLevel("INFO")
    monitor = Monitor(run.folder, steps, settings.log_every_steps, run.started)

    def attempt() -> T:
        backend = _BACKENDS[backend_name(settings)](settings)
        run.check_plan(backend.plan)  # again, now that the devices are known
        run.check_model(config, settings.max_seq_length, backend.plan)
        backend.plan.warn_of_idle_axes()
        recipe = _recipe(settings, steps, warmup_steps)
        program = Program(
            task,
            config,
            backend,
            run.folder,
            recipe,
            settings.seed,
            settings.precision,
            _saving(settings),
            run.source,
            monitor,
        )
        runner = TpuRunner(program) if isinstance(backend, TpuBackend) else Runner(program)
        with backend.active(), contextlib.closing(runner):
            return work(runner)

    with plain_errors(), contextlib.closing(monitor):
        return retrying(attempt, settings.retry_seconds, lambda: monitor.furthest_step)


def retrying(attempt: Callable[[], T], seconds: float, progress: Callable[[], int]) -> T:
    """Try for `seconds` after a loss. The clock starts afresh once there has been `progress`."""
    deadline, progress_at_loss = 0.0, -1
    while True:
        try:
            return attempt()
        except DeviceLost as loss:
            if progress() > progress_at_loss:
                deadline, progress_at_loss = time.monotonic() + seconds, progress()
                if seconds:
                    warn(f"{loss}. Retrying for {seconds:g} s.")
            if time.monotonic() >= deadline:
                raise DeviceLost(
                    f"{loss}.\nStart it again, then run the same command: it resumes from the last checkpoint."
                ) from None
            time.sleep(_PAUSE_SECONDS)
