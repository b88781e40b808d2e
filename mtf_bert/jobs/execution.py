"""The part of a training job that needs TensorFlow."""

import contextlib
from collections.abc import Iterator
from typing import Any

from mtf_bert.compat import tf2
from mtf_bert.config.bert import BertConfig
from mtf_bert.jobs.run import Run
from mtf_bert.layout.plan import make_plan
from mtf_bert.optim.update import Recipe
from mtf_bert.sharding.backend import Backend, local_devices
from mtf_bert.training.loop import plain_errors
from mtf_bert.training.monitor import Monitor
from mtf_bert.training.program import Program
from mtf_bert.training.runner import Runner
from mtf_bert.training.saving import Saving
from mtf_bert.training.task import Task


@contextlib.contextmanager
def running(run: Run[Any], task: Task, config: BertConfig, steps: int, warmup_steps: int) -> Iterator[Runner]:
    settings = run.settings
    if settings.verbose_logging:
        tf2.get_logger().setLevel("INFO")
    devices = local_devices()
    backend = Backend("local", make_plan(settings.mesh_shape, settings.layout, len(devices)), devices)
    run.check_plan(backend.plan)  # again, now that the devices are known
    run.check_model(config, settings.max_seq_length, backend.plan)
    backend.plan.warn_of_idle_axes()
    recipe = Recipe(
        settings.learning_rate,
        steps,
        warmup_steps,
        settings.optimizer,
        settings.weight_decay_rate,
        settings.clip_gradients,
        settings.max_optimized_variable_size,
    )
    saving = Saving(
        settings.save_checkpoints_steps, settings.keep_checkpoint_max, settings.keep_checkpoint_every_n_hours
    )
    monitor = Monitor(run.folder, steps, settings.log_every_steps, run.started)
    program = Program(task, config, backend, run.folder, recipe, settings.seed, saving, run.source, monitor)
    with plain_errors(), contextlib.closing(monitor), contextlib.closing(Runner(program)) as runner:
        yield runner
