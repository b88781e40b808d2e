"""The part of a training job that needs TensorFlow: opening the backend, and doing so again when it is lost."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any, TypeVar

from mtf_bert import world
from mtf_bert.backends.backend import Backend
from mtf_bert.backends.local import open_local
from mtf_bert.backends.pjrt import PjrtBackend, open_pjrt
from mtf_bert.backends.simulator import open_simulated_tpu
from mtf_bert.backends.tpu import TpuBackend, open_tpu
from mtf_bert.compat import environment, tf2
from mtf_bert.config.mesh import MeshSettings
from mtf_bert.executors.checkpointer import Keeping
from mtf_bert.executors.errors import plain_errors
from mtf_bert.executors.executor import Executor
from mtf_bert.executors.pjrt import PjrtExecutor
from mtf_bert.executors.program import Program
from mtf_bert.executors.session import SessionExecutor
from mtf_bert.executors.tpu import TpuExecutor
from mtf_bert.graph.task import Task
from mtf_bert.graph.task_graph import Batching
from mtf_bert.hardware.machines import Machine
from mtf_bert.layout.backend_choice import backend_name, plan_for
from mtf_bert.layout.plan import Plan
from mtf_bert.messages import DeviceLost, warn
from mtf_bert.optim.schedule import Recipe
from mtf_bert.reporting.monitor import Monitor
from mtf_bert.run_setup.request import Request
from mtf_bert.run_setup.resolution import check_model
from mtf_bert.run_setup.run_plan import RunPlan
from mtf_bert.storage.literal import require_tensorflows
from mtf_bert.trainer.auto_layout import machine_of, settled_plan
from mtf_bert.trainer.workloads import workload_of

T = TypeVar("T")

_BACKENDS: dict[str, Callable[[MeshSettings], Backend]] = {
    "local": open_local,
    "tpu": open_tpu,
    "simulated_tpu": open_simulated_tpu,
}
_EXECUTORS: dict[type, Callable[[Program], Executor]] = {
    Backend: SessionExecutor,
    TpuBackend: TpuExecutor,
    PjrtBackend: PjrtExecutor,
}
_PAUSE_SECONDS = 2.0


def _recipe(run: RunPlan[Any], plan: Plan) -> Recipe:
    settings = run.settings
    return Recipe(
        settings.learning_rate * (plan.parts("batch") if settings.scale_lr else 1),
        run.steps,
        run.warmup_steps,
        settings,
        num_blocks=run.model.config.num_blocks,
        scales_loss=settings.precision == "float16",
        plan=plan,
    )


def _program(run: RunPlan[Any], task: Task, backend: Backend, machine: Machine, monitor: Monitor | None) -> Program:
    settings = run.settings
    return Program(
        task,
        run.model.config,
        backend,
        run.folder,
        _recipe(run, backend.plan),
        seed=settings.seed,
        precision=settings.precision,
        keeping=Keeping(settings.keep_checkpoint_max, settings.keep_checkpoint_every_n_hours),
        source=run.model.source,
        monitor=monitor,
        batching=Batching(settings.num_accumulation_steps),
        recompute=settings.recompute,
        local_start=bool(getattr(settings, "local_start", False)),
        peak_flops=machine.peak_flops(settings.precision, backend.plan.size),
        lora=run.lora,
    )


def _open_backend(run: Request[Any]) -> Backend:
    name = backend_name(run.settings)
    if name == "pjrt":
        return open_pjrt(run.settings, functools.partial(plan_for, run.settings))
    return _BACKENDS[name](run.settings)


def plan_on_devices(run: Request[Any]) -> Plan:
    """Opens the backend and returns its plan, for defaults that depend on the number of devices."""
    with environment.defaults():
        return retrying(lambda: _open_backend(run).plan, run.settings, lambda: 0)


def execute(
    run: RunPlan[Any], task: Task, work: Callable[[Executor], T], record_paths: Sequence[str] = (), segments: int = 1
) -> T:
    """Opens the backend, and calls `work` with its executor.

    `work` may be called again after a device is lost, and must then go on from the latest checkpoint.
    """
    settings = run.settings
    if backend_name(settings).endswith("tpu"):
        for path in record_paths:
            require_tensorflows(path)
    if settings.verbose_logging:
        tf2.get_logger().setLevel("INFO")
    workload = replace(workload_of(settings, run.model.config, task), segments=segments, lora=run.lora)
    monitor = None
    if world.current().index == 0:
        monitor = Monitor(
            run.folder, run.steps, settings.log_every_steps, run.started, settings.profile_step, run.followers
        )

    def attempt() -> T:
        backend = _open_backend(run)
        if isinstance(backend, PjrtBackend):
            machine = backend.machine()
        else:
            machine = machine_of(settings, backend.plan, backend.devices)
        has_steps = run.steps > run.saved_step
        machine = Machine(**world.on_first(asdict)(machine))  # or unlike machines would choose unlike layouts
        backend.plan, split_weights = settled_plan(settings, workload, backend.plan, machine, has_steps)
        check_model(run, run.model, workload.extra_encoders, backend.plan)  # again, now that the devices are known
        backend.plan.warn_of_idle_axes()
        if split_weights and backend.plan.parts("batch") == 1:
            warn("--split_weights has no effect, since the layout does not split the batch over several processors.")
        program = _program(run.with_settings(split_weights=split_weights), task, backend, machine, monitor)
        if isinstance(backend, TpuBackend):
            backend.iterations_per_loop = min(backend.iterations_per_loop, settings.save_checkpoints_steps)
        with backend.active(), contextlib.closing(_EXECUTORS[type(backend)](program)) as executor:
            return work(executor)

    with environment.defaults(), plain_errors(record_paths), contextlib.ExitStack() as closing:
        if monitor:
            closing.callback(monitor.close)
        return retrying(attempt, settings, lambda: monitor.furthest_step if monitor else 0)


def retrying(attempt: Callable[[], T], settings: MeshSettings, progress: Callable[[], int]) -> T:
    """Retries `attempt` for --retry_seconds after a device is lost. Any `progress` restarts the clock."""
    if settings.platform:  # its processes start and end together
        return attempt()
    seconds, deadline, progress_at_loss = settings.retry_seconds, 0.0, -1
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
