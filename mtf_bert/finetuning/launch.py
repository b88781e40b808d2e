"""Fixes a fine-tuning launch's steps, and makes the checks that need them, before anything is written."""

import math
from collections.abc import Sequence

from mtf_bert.config.finetuning import FinetuneSettings
from mtf_bert.finetuning import from_vectors
from mtf_bert.finetuning.batch_sizes import counted_steps
from mtf_bert.finetuning.task_settings import check_problems
from mtf_bert.graph.accumulation_check import check_accumulation
from mtf_bert.graph.task import Task
from mtf_bert.messages import UserError, quote, say, warn
from mtf_bert.run_setup import resuming
from mtf_bert.run_setup.request import Request
from mtf_bert.run_setup.resolution import Model
from mtf_bert.run_setup.run_plan import RunPlan
from mtf_bert.tasks.multitask import MultiTask
from mtf_bert.tasks.problem import Problem
from mtf_bert.tasks.registry import kind_of_head
from mtf_bert.tokenization.tokenizer import Row

_MOST_EPOCHS, _MOST_EVALUATIONS = 30, 5
_UNCHECKED = "If it compares the rows of a batch, it sees one micro-batch at a time, unless it uses whole_batch_loss."


def _check_own_losses(run: Request[FinetuneSettings], model: Model, tasks: Sequence[Task], rows: Sequence[Row]) -> None:
    """Refuses accumulation where it would change a loss of the user's."""
    task, defaults = tasks[0], tasks[0].feature_examples()
    if tasks[1:]:
        task = together = MultiTask(tasks, [1.0] * len(tasks))
        defaults = {
            k: v for n, each in enumerate(tasks) for k, v in together.row_of(n, each.feature_examples()).items()
        }
    try:
        changed, unrepeatable = check_accumulation(task, model.config, rows, defaults, model.max_seq_length)
    except UserError:
        raise
    except Exception as error:  # the user's code may count on its own batch size; a real fault shows in training
        warn(f"the task's loss could not be tried on a small batch ({quote(error, 200)}). {_UNCHECKED}")
        return
    for name in unrepeatable:
        warn(f"the loss {quote(name)} draws random numbers of its own, so it can't be checked. {_UNCHECKED}")
    if not changed:
        return
    message = (
        f"--num_accumulation_steps changes the loss {quote(changed[0])}, which is no sum over single rows. "
        "If it compares rows, compute it with context.whole_batch_loss; if not, return Loss.of(losses, weights). "
        "Or pass --num_accumulation_steps 1."
    )
    if run.saved_step and "num_accumulation_steps" not in run.new_values:  # a run goes on as it began
        warn(message)
    else:
        raise UserError(message)


def _long_enough(run: Request[FinetuneSettings], problems: Sequence[Problem], rows: int) -> Request[FinetuneSettings]:
    """Gives a new head on a small set more epochs. Three would end before it has learned (Mosbach et al., 2021)."""
    settings = run.settings
    heads = [each.head for each in problems if each.head and each.train and not each.head_in_source]
    if run.saved_step or run.given.keys() & {"num_train_epochs", "num_train_steps"} or not (rows and heads):
        return run
    fewest = max(kind_of_head(head).training.fewest_steps for head in heads)
    if from_vectors.starts_from_vectors(problems):
        fewest = from_vectors.FEWEST_STEPS
    an_epoch = math.ceil(rows / settings.train_batch_size)
    epochs = min(math.ceil(fewest / an_epoch), _MOST_EPOCHS)
    if epochs <= settings.num_train_epochs:
        return run
    say(f"There are few examples, so this run takes {epochs} epochs. --num_train_epochs changes that.")
    if settings.keeps_best:  # each evaluation saves, and counts against any patience
        run = run.with_defaults(steps_per_eval=an_epoch * math.ceil(epochs / _MOST_EVALUATIONS))
    return run.with_settings(num_train_epochs=float(epochs))


def planned(
    run: Request[FinetuneSettings],
    model: Model,
    problems: Sequence[Problem],
    tasks: Sequence[Task],
    rows: Sequence[Row],
) -> RunPlan[FinetuneSettings]:
    """Returns the plan of a launch that trains on these `rows`, if any."""
    run, steps = counted_steps(_long_enough(run, problems, len(rows)), len(rows))
    if rows:
        resuming.check_takes_effect(run, steps, run.asked_config)
    check_problems(run, problems, range(run.first_step + 1, steps + 1 if rows else 0))
    is_users = any(not type(task).__module__.startswith("mtf_bert.") for task in tasks)
    if is_users and rows and steps > run.first_step and run.settings.num_accumulation_steps > 1:
        _check_own_losses(run, model, tasks, rows)
    return RunPlan.of(run, model, steps, int(steps * run.settings.warmup_proportion))
