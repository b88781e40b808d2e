"""Fine-tuning: any task or several, from any source of weights."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mtf_bert.config.declare import declared, parse_values
from mtf_bert.config.finetuning import SQUAD_LENGTH, FinetuneSettings, TaskSettings
from mtf_bert.jobs.finetuning import coreference
from mtf_bert.jobs.finetuning.heads import with_heads_of
from mtf_bert.jobs.finetuning.problem import Problem
from mtf_bert.jobs.finetuning.reading import Stages, read_problem, task_kind
from mtf_bert.jobs.training.model import check_frozen, check_model, settle_config, settle_vocabulary
from mtf_bert.jobs.training.processes import run_job
from mtf_bert.jobs.training.run import Run, RunResult
from mtf_bert.messages import UserError, quote, warn
from mtf_bert.storage import files
from mtf_bert.storage.run_folder import is_prediction_file
from mtf_bert.storage.structured import read_yaml

if TYPE_CHECKING:
    from mtf_bert.training.task import Task

_LENGTH = 128
_RATES_BY_WIDTH = ((256, 2e-4), (512, 1e-4), (768, 3e-5))


def finetune(
    task: "Task | None" = None,
    train_examples: Sequence[Any] = (),
    eval_examples: Sequence[Any] = (),
    predict_examples: Sequence[Any] = (),
    **settings: Any,
) -> RunResult:
    """Do what `mtf-bert finetune` does. Settings have the flags' names; `config` names a YAML file of more.

    A `task` of your own takes its examples from the three lists, not from files.
    """
    examples = {"train_examples": train_examples, "eval_examples": eval_examples, "predict_examples": predict_examples}
    job = functools.partial(_finetune, task, train_examples, eval_examples, predict_examples)
    return run_job(FinetuneSettings, settings, "finetuning", ("tasks", "task_name"), job, examples)


def _finetune(
    task: "Task | None",
    train_examples: Sequence[Any],
    eval_examples: Sequence[Any],
    predict_examples: Sequence[Any],
    run: Run[FinetuneSettings],
) -> RunResult:
    if task is None and (train_examples or eval_examples or predict_examples):
        raise UserError("lists of examples go with a `task` of your own. For the built-in tasks, give files.")
    if run.settings.cached_train_file:
        warn("--cached_train_file does nothing: records are kept in the run folder.")
    task_settings = _task_settings(run.settings) if task is None else []
    coreference.settle_batches(run, task_settings)
    run.check_batch_sizes()
    run.open_source()
    if task is not None:
        evaluations, tests = ({"": examples} if examples else {} for examples in (eval_examples, predict_examples))
        problems = [
            Problem(type(task).__name__, TaskSettings(), None, train_examples, evaluations, tests, own_task=task)
        ]
    else:
        problems = _read_problems(run, task_settings)
    if not any(problem.train or problem.evaluations or problem.tests for problem in problems):
        raise UserError("there is nothing to train on, evaluate or predict. Give data, and check the do_ flags.")
    if run.source is None and not any(problem.train for problem in problems):
        raise UserError("there are no weights to use. Give --init_checkpoint, or data to train on.")

    kinds = {problem.head.kind for problem in problems if problem.head}
    if "coreference" in kinds:
        coreference.settle(run, problems[0])
    run.check_evaluates(any(problem.evaluations for problem in problems))
    if any(problem.train for problem in problems):
        metric = run.settings.best_metric
        if metric and "eval_" not in metric and not (task or run.scorer):
            raise UserError(
                f"--best_metric {quote(metric)} is not a result such as eval_f1. Correct it, or give its --scorer."
            )
        run.will_train()

    vocabulary = settle_vocabulary(run) or (run.source.required_vocabulary() if run.source else None)
    if vocabulary is None:
        raise UserError("give weights to start from with --init_checkpoint, or a --vocab_file to train from nothing.")
    if run.source is None:
        warn("there is no --init_checkpoint, so this model starts from random weights.")
    config = settle_config(run, len(vocabulary))
    rate = next((rate for width, rate in _RATES_BY_WIDTH if config.d_model <= width), 2e-5)
    if run.source and all(problem.head_in_source for problem in problems):
        run.settle(max_seq_length=run.source.max_seq_length)
    run.settle(
        max_seq_length=min(SQUAD_LENGTH if "squad" in kinds else _LENGTH, config.max_position_embeddings),
        learning_rate=rate * run.settings.rate_factor * (coreference.RATE_FACTOR if "coreference" in kinds else 1),
    )
    check_model(run, config, run.settings.max_seq_length or 0)
    if task is None and "coreference" not in kinds:
        check_frozen(run, config, {problem.name: problem.head for problem in problems if problem.head})
    if run.source and not run.saved_step:
        run.source = with_heads_of(run.source, problems)
    if "coreference" in kinds:
        coreference.fit_batches_to_devices(run)

    from mtf_bert.jobs.finetuning.steps import FineTuning

    return FineTuning(run, problems, config, vocabulary).execute()


def _task_settings(settings: FinetuneSettings) -> list[TaskSettings]:
    """Each with its kind as its `task_name`. A task's file overrides the flags; paths in it are relative to it."""
    shared = TaskSettings(**{name: getattr(settings, name) for name in declared(TaskSettings)})
    if len(settings.task_name) > 1 and (settings.train_file or settings.eval_file or settings.predict_file):
        raise UserError("several tasks can't share --train_file and the like. Give each a YAML file, with --tasks.")
    tasks = [replace(shared, task_name=(name,)) for name in settings.task_name]
    for path in files.match(settings.tasks, "tasks"):
        folder, name = os.path.split(path)
        own = _with_paths_under(folder, read_yaml(path))
        defaults = replace(shared, task_name=(), name=os.path.splitext(name)[0].replace("-", "_"))
        tasks.append(replace(defaults, **parse_values(TaskSettings, own, source=path)))
    return [replace(each, task_name=(task_kind(each, settings.encoding),)) for each in tasks or [shared]]


def _with_paths_under(folder: str, values: Mapping[str, Any]) -> dict[str, Any]:
    def is_relative_path(key: str, value: Any) -> bool:
        return (
            key.endswith(("file", "dir")) and isinstance(value, str) and not files.is_remote(value) and value[:1] != "~"
        )

    return {key: files.join(folder, value) if is_relative_path(key, value) else value for key, value in values.items()}


def _read_problems(run: Run[FinetuneSettings], tasks: Sequence[TaskSettings]) -> list[Problem]:
    settings, problems = run.settings, []
    any_asked = settings.do_train or settings.do_eval or settings.do_predict
    for task in tasks:
        for path in filter(None, (task.train_file, task.eval_file, task.predict_file)):
            if os.path.dirname(path) == run.folder.path and is_prediction_file(os.path.basename(path)):
                raise UserError(f"{path} has the name of one of this run's outputs, which would replace it. Move it.")
        defaults = (not any_asked, not any_asked or "eval_file" in run.chosen, bool(task.predict_file))
        flags = (settings.do_train, settings.do_eval, settings.do_predict)
        stages = Stages(*(default if flag is None else flag for flag, default in zip(flags, defaults, strict=True)))
        if problem := read_problem(task, stages, settings.encoding, run.source, bool(run.saved_step)):
            problems.append(problem)
    names = [problem.name for problem in problems]
    if len(set(names)) < len(names):
        raise UserError(f"two tasks have the same name, among {', '.join(names)}. Give each its own `name`.")
    for flag, file, has_data in (
        ("do_train", "train_file", any(problem.train for problem in problems)),
        ("do_eval", "eval_file", any(problem.evaluations for problem in problems)),
        ("do_predict", "predict_file", any(problem.tests for problem in problems)),
    ):
        if getattr(settings, flag) and not has_data:
            raise UserError(f"--{flag} needs --{file}.")
    return problems
