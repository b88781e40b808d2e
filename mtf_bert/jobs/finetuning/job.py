"""Fine-tuning: any task or several, from any source of weights."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mtf_bert.config.finetuning import FinetuneSettings, TaskSettings
from mtf_bert.jobs.finetuning.head_choice import with_heads_of
from mtf_bert.jobs.finetuning.reading import read_problems, tables_in_memory, tasks_asked
from mtf_bert.layout.hardware import plan_for
from mtf_bert.layout.plan import Plan
from mtf_bert.messages import UserError, quote, warn
from mtf_bert.runs.claim import FolderClaim
from mtf_bert.runs.processes import run_job
from mtf_bert.runs.request import Request, RunResult
from mtf_bert.runs.resolution import Model, check_frozen, check_model, open_weights, resolve_config, resolve_vocabulary
from mtf_bert.tasks.kind import TaskKind
from mtf_bert.tasks.problem import Problem
from mtf_bert.tasks.registry import kind_of_head, with_task_settings
from mtf_bert.text.memory import InMemory
from mtf_bert.tokenization.tokenizer import Tokenizer
from mtf_bert.weights.source import Source

if TYPE_CHECKING:
    from mtf_bert.training.task import Task

_RATES_BY_WIDTH = ((256, 2e-4), (512, 1e-4), (768, 3e-5))


def finetune(
    task: "Task | None" = None,
    train_examples: Any = (),
    eval_examples: Any = (),
    predict_examples: Any = (),
    **settings: Any,
) -> RunResult:
    """Does what `mtf-bert finetune` does. Settings have the flags' names, and `config` names a YAML file of more.

    For the built-in tasks, the examples stand in for files. Each is a list of dicts, a data frame or a
    `datasets.Dataset`, with the columns that a file would have. A `task` of your own takes lists of what it encodes.
    """
    examples = {"train_examples": train_examples, "eval_examples": eval_examples, "predict_examples": predict_examples}
    own, tables = None, {}
    if task:
        evaluations, tests = ({"": each} if each else {} for each in (eval_examples, predict_examples))
        own = Problem(type(task).__name__, TaskSettings(), train_examples, evaluations, tests, own_task=task)
    else:
        tables = tables_in_memory(examples, settings)
        examples = {str(table): table.rows for table in tables.values()}
    job = functools.partial(_finetune, own, tables)
    return run_job(with_task_settings(FinetuneSettings), settings, "finetuning", ("tasks", "task_name"), job, examples)


def _finetune(
    own: Problem | None, tables: Mapping[str, InMemory], run: Request[FinetuneSettings], claim: FolderClaim
) -> RunResult:
    if own and run.settings.held_out_fraction:
        raise UserError("held_out_fraction is for the built-in tasks. Give a `task` of your own its eval_examples.")
    if run.settings.cached_train_file:
        warn("--cached_train_file does nothing: records are kept in the run folder.")
    tasks = [] if own else tasks_asked(run, tables)
    kinds = [kind for _, kind in tasks]
    if kinds[1:] and (alone := next((kind for kind in kinds if kind.trains_alone), None)):
        raise UserError(
            f"{alone.name} has rows of its own form, and can't share batches with other tasks. Train it alone."
        )
    if whole := any(kind.has_document_rows for kind in kinds):
        run = _with_fewest_documents(run, plan_for(run.settings))
    run.check_batch_sizes()
    source = open_weights(run)
    problems = [own] if own else read_problems(run, [settings for settings, _ in tasks], source)
    trains = any(problem.train for problem in problems)
    if not (trains or any(problem.evaluations or problem.tests for problem in problems)):
        raise UserError("there is nothing to train on, evaluate or predict. Give data, and check the do_ flags.")
    if source is None and not trains:
        raise UserError("there are no weights to use. Give --init_checkpoint, or data to train on.")

    for problem in problems:
        run = run.with_defaults(**kind_of_head(problem.head).run_defaults(problem, run)) if problem.head else run
    if any(getattr(each.settings, "class_weights", ()) for each in problems):
        run = run.with_defaults(clip_gradients=False)  # it would scale a rare class's steps back down
    run.check_evaluates(any(problem.evaluations for problem in problems))
    if trains:
        metric = run.settings.best_metric
        if metric and "eval_" not in metric and not (own or run.scorer):
            raise UserError(
                f"--best_metric {quote(metric)} is not a result such as eval_f1. Correct it, or give its --scorer."
            )
        claim.for_training(run, source)
    model = _resolve_model(
        run, source, problems, max((kind.training_length for kind in kinds), default=TaskKind.training_length)
    )
    assert model.vocabulary
    tokenizer = Tokenizer(model.vocabulary, model.max_seq_length)
    problems = [kind_of_head(each.head).with_tokenizer(each, tokenizer) if each.head else each for each in problems]
    rate = next((rate for width, rate in _RATES_BY_WIDTH if model.config.d_model <= width), 2e-5)
    rate *= run.settings.rate_factor * max((kind.learning_rate_factor for kind in kinds), default=1)
    run = run.with_defaults(learning_rate=rate)

    from mtf_bert.jobs.finetuning.steps import FineTuning
    from mtf_bert.runs.execution import plan_on_devices

    if whole and not run.settings.mesh_shape and "train_batch_size" not in run.given:
        run = _with_fewest_documents(run, plan_on_devices(run))  # looking for devices is slow, so it comes last
    return FineTuning(run, model, problems).execute(claim)


def _with_fewest_documents(run: Request[FinetuneSettings], plan: Plan) -> Request[FinetuneSettings]:
    return run.with_defaults(train_batch_size=plan.parts("batch") * run.settings.num_accumulation_steps, pack=False)


def _resolve_model(run: Request[Any], source: Source | None, problems: Sequence[Problem], usual_length: int) -> Model:
    source, vocabulary = resolve_vocabulary(run, source)
    vocabulary = vocabulary or (source.required_vocabulary() if source else None)
    if vocabulary is None:
        raise UserError("give weights to start from with --init_checkpoint, or a --vocab_file to train from nothing.")
    if source is None:
        warn("there is no --init_checkpoint, so this model starts from random weights.")
    source, config = resolve_config(run, source, len(vocabulary))
    trained_at = source.max_seq_length if source and all(problem.head_in_source for problem in problems) else None
    length = run.settings.max_seq_length or trained_at or min(usual_length, config.max_position_embeddings)
    model = Model(
        source and (source if run.saved_step else with_heads_of(source, problems)), config, vocabulary, length
    )
    check_model(run, model)
    for problem in problems:
        if problem.head:
            kind_of_head(problem.head).check_model(problem, config)
    heads = {problem.name: problem.head for problem in problems if problem.head and problem.head.labels}
    if len(heads) == len(problems):  # the variables of other heads are known only from the graph
        check_frozen(run, config, heads)
    return model
