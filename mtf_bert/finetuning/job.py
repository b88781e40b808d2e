"""Fine-tuning: any task or several, from any source of weights."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mtf_bert.cluster.launch import Job
from mtf_bert.cluster.processes import run_job, without_functions
from mtf_bert.config.declare import parsed_apart
from mtf_bert.config.finetuning import FinetuneSettings, TaskSettings
from mtf_bert.config.lora import Lora
from mtf_bert.finetuning import batch_sizes, from_vectors, task_settings
from mtf_bert.finetuning.reading import read_problems, tables_in_memory, tasks_asked
from mtf_bert.layout.backend_choice import plan_for
from mtf_bert.messages import UserError, say, warn
from mtf_bert.plain.weights import weight_records
from mtf_bert.run_setup import resuming
from mtf_bert.run_setup.callbacks import Callback
from mtf_bert.run_setup.claim import FolderClaim
from mtf_bert.run_setup.request import Request, RunResult
from mtf_bert.run_setup.resolution import Model, check_model, open_weights, resolve_config, resolve_vocabulary
from mtf_bert.tasks.head_choice import with_heads_of
from mtf_bert.tasks.kind import TaskKind
from mtf_bert.tasks.problem import Problem
from mtf_bert.tasks.registry import kind_of_head, with_task_settings
from mtf_bert.text.memory import InMemory, rows_of_columns
from mtf_bert.tokenization.tokenizer import Tokenizer
from mtf_bert.weights import adapters
from mtf_bert.weights.length import max_length, with_asked_length
from mtf_bert.weights.source import Source

if TYPE_CHECKING:
    from mtf_bert.graph.task import Task

_RATES_BY_WIDTH = ((256, 2e-4), (512, 1e-4), (768, 3e-5))
_LORA_RATE_FACTOR = 10


def finetune(
    task: "Task | None" = None,
    train_examples: Any = (),
    eval_examples: Any = (),
    predict_examples: Any = (),
    *,
    callbacks: Sequence[Callback] = (),
    **settings: Any,
) -> RunResult:
    """Does what `mtf-bert finetune` does. Settings have the flags' names, and `config` names a YAML file of more.

    For the built-in tasks, the examples stand in for files. Each is a list of dicts, a dict of columns, a data frame or
    a `datasets.Dataset`, with the columns that a file would have. A `task` of your own takes lists of what it encodes.

    `callbacks` are as in `pretrain`.
    """
    examples = {"train_examples": train_examples, "eval_examples": eval_examples, "predict_examples": predict_examples}
    settings, functions = without_functions(settings, callbacks)
    settings_class = functools.partial(with_task_settings, FinetuneSettings)
    from_file, flags = parsed_apart(settings_class(), settings)
    settings = flags | {"config": from_file}  # the file may be a pipe, so it is read once
    own, tables = None, {}
    if task:
        examples = {name: rows_of_columns(rows, name) for name, rows in examples.items()}
        own = _own_problem(task, examples, from_file | flags)
    else:
        tables = tables_in_memory(examples, settings)
        examples = {str(table): table.rows for table in tables.values()}
    job = Job("finetuning", settings_class, ("tasks", "task_name"), functools.partial(_finetune, own, tables))
    return run_job(job, settings, functions, examples)


def _own_problem(task: "Task", examples: Mapping[str, Any], chosen: Mapping[str, Any]) -> Problem:
    """Returns the user's own task, with the examples of the stages that the do_ flags ask for."""
    used = {}
    for stage in ("train", "eval", "predict"):
        given, is_asked = examples[f"{stage}_examples"], chosen.get(f"do_{stage}")
        if is_asked and not given:
            raise UserError(f"do_{stage} needs {stage}_examples.")
        if is_asked is None:  # as with files, training is the default only where no other stage is asked for
            is_asked = stage != "train" or not (chosen.get("do_eval") or chosen.get("do_predict"))
        used[stage] = given if is_asked else ()
    evaluations, tests = ({"": used[stage]} if used[stage] else {} for stage in ("eval", "predict"))
    return Problem(type(task).__name__, TaskSettings(), used["train"], evaluations, tests, own_task=task)


def _finetune(
    own: Problem | None, tables: Mapping[str, InMemory], run: Request[FinetuneSettings], claim: FolderClaim
) -> RunResult:
    asked = [] if own else tasks_asked(run, tables)
    tasks, kinds = [settings for settings, _ in asked], [kind for _, kind in asked]
    run = checked_tasks(run, tasks, kinds, own)
    source = open_weights(run)
    if source and not run.saved_step:
        source = with_asked_length(source, run.settings.max_seq_length)
    if lora := run.settings.lora:
        source = for_lora(run, source, lora)
    problems = [own] if own else read_problems(run, tasks, source)
    problems = from_vectors.with_vector_head(run, source, problems)
    run, model = resolved(run, claim, source, problems, kinds)
    if from_vectors.starts_from_vectors(problems):
        run = run.with_defaults(learning_rate=from_vectors.learning_rate(run.settings))
    assert model.vocabulary
    tokenizer = Tokenizer(model.vocabulary, model.max_seq_length)
    problems = [
        kind_of_head(each.head).training.with_tokenizer(each, tokenizer) if each.head else each for each in problems
    ]

    from mtf_bert.finetuning.training import FineTuning

    return FineTuning(run, model, problems).execute(claim)


def checked_tasks(
    run: Request[Any], tasks: Sequence[TaskSettings], kinds: Sequence[TaskKind], own: Problem | None = None
) -> Request[Any]:
    """Makes the checks that need no data and no weights, and returns the run with its batch sizes."""
    if kinds[1:] and (alone := next((kind for kind in kinds if kind.training.trains_alone), None)):
        raise UserError(
            f"{alone.name} has rows of its own form, and can't share batches with other tasks. Train it alone."
        )
    run = task_settings.with_task_files(run, tasks)
    resuming.check_fixed(run)
    if own:
        task_settings.check_problems(run, [own])
    else:
        task_settings.check_tasks(run, tasks)
    run = batch_sizes.with_batch_defaults(run, kinds, plan_for(run.settings))
    run.check_batch_sizes()
    return run


def resolved(
    run: Request[Any], claim: FolderClaim, source: Source | None, problems: Sequence[Problem], kinds: Sequence[TaskKind]
) -> tuple[Request[Any], Model]:
    """Makes the checks that need the data, and returns the run with its last defaults, and its model."""
    trains = any(problem.train for problem in problems)
    if not (trains or any(problem.evaluations or problem.tests for problem in problems)):
        raise UserError("there is nothing to train on, evaluate or predict. Give data, and check the do_ flags.")
    if source is None and not trains:
        raise UserError("there are no weights to use. Give --init_checkpoint, or data to train on.")

    for problem in problems:
        run = (
            run.with_defaults(**kind_of_head(problem.head).training.run_defaults(problem, run)) if problem.head else run
        )
    if trains:
        resuming.check_for_training(run)
        claim.for_training(run, source)
    else:
        resuming.check_without_training(run)
    task_settings.check_problems(run, problems)
    lengths = [kind.training.training_length if trains else kind.heads.serving_length for kind in kinds]
    model = _resolve_model(run, source, problems, max(lengths, default=TaskKind.training.training_length))
    rate = next((rate for width, rate in _RATES_BY_WIDTH if model.config.d_model <= width), 2e-5)
    rate *= _LORA_RATE_FACTOR if run.settings.lora else run.settings.rate_factor
    rate *= max((kind.training.learning_rate_factor for kind in kinds), default=1)
    run = run.with_defaults(learning_rate=rate)

    if not run.settings.mesh_shape and batch_sizes.depends_on_devices(run, kinds):
        from mtf_bert.trainer.execution import plan_on_devices

        run = batch_sizes.with_batch_defaults(run, kinds, plan_on_devices(run))  # which is slow, so it comes last
    if trains and (count := run.mesh_defaults.get("num_accumulation_steps", 1)) > 1:
        say(f"Each step runs as {count} micro-batches, to save memory. --num_accumulation_steps changes that.")
    return run, model


def for_lora(run: Request[FinetuneSettings], source: Source | None, lora: Lora) -> Source:
    if source is None:
        raise UserError("--lora_rank freezes the weights that a run starts from. Give them with --init_checkpoint.")
    if not run.saved_step:
        return adapters.for_lora(source, lora)
    if source.adapter:
        source.adapter.base()  # so that one which has gone is named at once
    return source


def _resolve_model(run: Request[Any], source: Source | None, problems: Sequence[Problem], usual_length: int) -> Model:
    source, vocabulary = resolve_vocabulary(run, source)
    vocabulary = vocabulary or (source.required_vocabulary() if source else None)
    if vocabulary is None:
        raise UserError("give weights to start from with --init_checkpoint, or a --vocab_file to train from nothing.")
    if source is None:
        warn("there is no --init_checkpoint, so this model starts from random weights.")
    source, config = resolve_config(run, source, len(vocabulary))
    goes_on = all(problem.head_in_source for problem in problems)
    length = max_length(config, source if goes_on else None, run.settings.max_seq_length, usual_length)
    if source and not run.saved_step:
        source = with_heads_of(source, problems)
    model = Model(source, config, vocabulary, length)
    check_model(run, model, [each for x in problems if x.own_task for each in x.own_task.extra_encoders(config)])
    for problem in problems:
        if problem.head:
            kind_of_head(problem.head).training.check_model(problem, config)
    heads = {problem.name: problem.head for problem in problems if problem.head and problem.head.labels}
    if len(heads) == len(problems):  # the variables of other heads are known only from the graph
        weights, lora = list(weight_records(config, heads).values()), run.settings.lora
        if lora:
            weights += [each for kernel in weights if lora.adapts(kernel) for each in lora.matrices(kernel)]
        run.settings.check_frozen(weights)
    return model
