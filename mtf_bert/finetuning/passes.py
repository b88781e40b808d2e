"""Runs a model over rows, without dropout, on the run's own mesh, backend and processes."""

import contextlib
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mtf_bert import world
from mtf_bert.executors.executor import Executor
from mtf_bert.finetuning.feeds import Batches, Feeds
from mtf_bert.graph.task import Outputs, Task, in_order
from mtf_bert.run_setup.resolution import Model
from mtf_bert.run_setup.run_plan import RunPlan
from mtf_bert.storage import files
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.tokenization.tokenizer import Row
from mtf_bert.trainer.execution import execute

_FEWEST_BATCHES_TO_TIME = 8


class Pass(NamedTuple):
    outputs: list[Outputs]
    """Each row's outputs."""
    seconds: float = math.nan
    """The time of all the batches, once the model is built and loaded."""


def timed(batches: Batches, executor: Executor, checkpoint: str | None) -> Pass:
    """The first batch waits for the model, so the others stand for it. If they are few, all run once more."""
    computed = batches.outputs(executor, checkpoint)
    first, count = next(computed), math.ceil(len(batches.row_numbers) / batches.feed.batch_size)
    started = time.perf_counter()
    outputs = in_order([first, *computed])
    if count >= _FEWEST_BATCHES_TO_TIME:
        return Pass(outputs, (time.perf_counter() - started) * count / (count - 1))
    started = time.perf_counter()
    list(batches.outputs(executor, checkpoint))
    return Pass(outputs, time.perf_counter() - started)


def forward(run: RunPlan[Any], model: Model, task: Task, rows: Sequence[Row], is_timed: bool = False) -> Pass:
    def work(executor: Executor) -> Pass:
        feeds, monitor = Feeds(launch, executor.program.backend.plan, launch.folder.path), executor.program.monitor
        batches = feeds.in_order(
            task, [list(rows)], task.feature_examples(), "rows", run.settings.evaluation_batch_size
        )
        with monitor.without_warm_start_report() if monitor else contextlib.nullcontext():
            return timed(batches, executor, None) if is_timed else Pass(in_order(batches.outputs(executor, None)))

    with contextlib.ExitStack() as stack:
        # An empty folder has no checkpoint, so the weights come from the model's source.
        folder = world.on_first(stack.enter_context)(files.scratch_folder(run.folder.file("records/pass")))
        launch = replace(run, folder=RunFolder(folder), model=model, saved_step=0, steps=0, warmup_steps=0)
        return execute(launch.with_settings(max_seq_length=model.max_seq_length, lora_rank=None), task, work)
