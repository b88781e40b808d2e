"""Fixes a fine-tuning launch's steps, and makes the checks that need them, before anything is written."""

from collections.abc import Sequence

from mtf_bert.config.finetuning import FinetuneSettings
from mtf_bert.jobs.finetuning.batch_sizes import counted_steps
from mtf_bert.jobs.finetuning.task_settings import check_problems
from mtf_bert.runs import resuming
from mtf_bert.runs.request import Request
from mtf_bert.runs.resolution import Model
from mtf_bert.runs.run_plan import RunPlan
from mtf_bert.tasks.problem import Problem
from mtf_bert.tokenization.tokenizer import Row
from mtf_bert.training.task import Task


def planned(
    run: Request[FinetuneSettings],
    model: Model,
    problems: Sequence[Problem],
    tasks: Sequence[Task],
    rows: Sequence[Row],
) -> RunPlan[FinetuneSettings]:
    """Returns the plan of a launch that trains on these `rows`, if any."""
    run, steps = counted_steps(run, len(rows))
    if rows:
        resuming.check_takes_effect(run, steps, run.asked_config)
    check_problems(run, problems, range(run.first_step + 1, steps + 1 if rows else 0))
    return RunPlan.of(run, model, steps, int(steps * run.settings.warmup_proportion))
