"""Reads and checks the data of each fine-tuning task. No TensorFlow."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mtf_bert.config.declare import chosen_values, declared, parse_values
from mtf_bert.config.finetuning import FinetuneSettings, TaskSettings
from mtf_bert.finetuning.scoring import metrics_of
from mtf_bert.finetuning.splitting import Splitter
from mtf_bert.messages import UserError, quote, say
from mtf_bert.run_setup.lineage import Lineage
from mtf_bert.run_setup.request import Request
from mtf_bert.storage import files
from mtf_bert.storage.run_folder import is_prediction_file
from mtf_bert.storage.structured import read_yaml
from mtf_bert.tasks.head_choice import with_head
from mtf_bert.tasks.kind import TaskKind
from mtf_bert.tasks.problem import Paths, Problem
from mtf_bert.tasks.reading import examples_in
from mtf_bert.tasks.registry import kind_named, kind_of_file, with_task_settings
from mtf_bert.text.memory import InMemory
from mtf_bert.weights.source import Source


class Stages(NamedTuple):
    train: bool
    evaluate: bool
    predict: bool


def named_task(settings: TaskSettings, encoding: str | None) -> tuple[TaskSettings, TaskKind]:
    """Returns the settings with one `task_name`, which is found from the files if none was given, and its kind."""
    path = settings.train_file or settings.eval_file or settings.predict_file
    if not (settings.task_name or path):
        raise UserError("give data: --task_name with --data_dir, or --train_file, --eval_file or --predict_file.")
    name, kind = kind_named((settings.task_name or [kind_of_file(path or "", encoding, settings).name])[0])
    return kind.training.checked_settings(replace(settings, task_name=(name,))), kind


def tables_in_memory(examples: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, InMemory]:
    """Returns the rows that `finetune` was given, each under the setting of the file that it stands for."""
    text_column, tables = chosen_values(with_task_settings(FinetuneSettings), given).get("text_column", "text"), {}
    for name, rows in examples.items():
        if rows is None or (isinstance(rows, tuple) and not rows):
            continue
        table = InMemory.of(rows, name, text_column)
        if table.rows:
            tables[name.replace("examples", "file")] = table
        elif not isinstance(rows, list):
            raise UserError(f"{name} has no rows. Give it some, or leave it out.")
    return tables


def tasks_asked(run: Request[FinetuneSettings], tables: Mapping[str, InMemory]) -> list[tuple[TaskSettings, TaskKind]]:
    """Returns each task's settings and kind. A task's file overrides the flags, and its paths are relative to it."""
    for name, table in tables.items():
        if name in run.chosen:
            raise UserError(f"give {table} or {name}, not both.")
        if run.settings.tasks or run.settings.task_name[1:]:
            raise UserError(f"several tasks can't share {table}. Give each its files, in a YAML file in `tasks`.")
    settings = run.with_settings(**tables).settings
    cls = with_task_settings(TaskSettings)
    shared = cls(**{name: getattr(settings, name) for name in declared(cls)})
    if len(settings.task_name) > 1 and (settings.train_file or settings.eval_file or settings.predict_file):
        raise UserError("several tasks can't share --train_file and the like. Give each a YAML file, with --tasks.")
    tasks = [replace(shared, task_name=(name,)) for name in settings.task_name]
    for path in files.match(settings.tasks, "tasks"):
        folder, name = os.path.split(path)
        own = _with_paths_under(folder, read_yaml(path))
        defaults = replace(shared, task_name=(), name=os.path.splitext(name)[0].replace("-", "_"))
        tasks.append(replace(defaults, **parse_values(cls, own, source=path)))
    return [named_task(each, settings.encoding) for each in tasks or [shared]]


def _with_paths_under(folder: str, values: Mapping[str, Any]) -> dict[str, Any]:
    def is_relative(value: Any) -> bool:
        return isinstance(value, str) and not files.is_remote(value) and value[:1] != "~"

    relative = [key for key, value in values.items() if key.endswith(("file", "dir")) and is_relative(value)]
    return {**values, **{key: files.join(folder, values[key]) for key in relative}}


def _holds_out(settings: TaskSettings, kind: TaskKind) -> bool:
    if not settings.held_out_fraction:
        return False
    paths = kind.files.paths(settings)
    return bool(paths.train and not paths.evaluations)


def read_problem(
    settings: TaskSettings,
    stages: Stages,
    encoding: str | None,
    source: Source | None,
    is_resumed: bool,
    splitter: Splitter | None = None,
    kind: TaskKind | None = None,
) -> Problem | None:
    """Returns None if the task has no data for these stages. A `kind` stands in for the one that the settings name."""
    settings, named = named_task(settings, encoding)
    kind = kind or named
    name = settings.name or settings.task_name[0]
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise UserError(f"a task's name is made of letters, digits and underscores, unlike {quote(name)}.")
    if not any(given := kind.files.paths(settings)):
        raise UserError(f"give the data of {kind.name}: --train_file.")
    holds_out, splitter = _holds_out(settings, kind), splitter or Splitter(Lineage())
    given = given._replace(evaluations=given.train) if holds_out else given
    if not any(paths := Paths(*(each if is_wanted else {} for each, is_wanted in zip(given, stages, strict=True)))):
        return None
    read = functools.cache(lambda path, has_labels: examples_in(kind, path, settings, encoding, has_labels))
    train, evaluations, tests = (
        {prefix: read(path, has_labels) for prefix, path in each.items()}
        for each, has_labels in zip(paths, (True, True, False), strict=True)
    )
    label_names = getattr(train.get(""), "label_names", ())
    names = paths
    if holds_out and (train or evaluations):
        kept, held = splitter.split(kind, read(given.train[""], True), settings, given.train[""])
        train, evaluations = dict.fromkeys(train, kept), dict.fromkeys(evaluations, held)
        names = paths._replace(evaluations={"": f"the held-out share of {given.train['']}"})
    else:
        train = {prefix: splitter.for_training(kind, each, paths.train[prefix]) for prefix, each in train.items()}
        for prefix, examples in evaluations.items():
            splitter.note_evaluation(kind, examples, paths.evaluations[prefix])
    problem = Problem(name, settings, train.get("", ()), evaluations, tests, label_names=label_names)
    problem = replace(problem, data_names=names, sides=splitter.sides)
    problem, head = with_head(kind, problem, source, is_resumed)
    problem = kind.training.prepare(problem, head, paths, is_resumed)
    counts = [f"{len(problem.train):,} to train on"] if problem.train else []
    counts += [f"{kind.training.counted(each)} to evaluate" for each in problem.evaluations.values()]
    counts += [f"{len(each):,} to predict" for each in problem.tests.values()]
    language = f" ({settings.language})" if problem.name == "xnli" else ""
    say(f"Task {problem.name}{language}: {kind.heads.summary(head)}. Examples: {', '.join(counts)}.")
    return problem


def read_problems(
    run: Request[FinetuneSettings],
    tasks: Sequence[TaskSettings],
    source: Source | None,
    kind: TaskKind | None = None,
    lineage: Lineage | None = None,
) -> list[Problem]:
    settings, splitter, found = run.settings, Splitter(lineage or Lineage.of(run, source)), dict[int, Problem]()
    flags = (settings.do_train, settings.do_eval, settings.do_predict)
    # Those that hold examples out come first, so that the others can leave their texts alone.
    for place, task in sorted(enumerate(tasks), key=lambda each: not _holds_out(*named_task(each[1], None))):
        for path in filter(None, (task.train_file, task.eval_file, task.predict_file)):
            if os.path.dirname(path) == run.folder.path and is_prediction_file(os.path.basename(path)):
                raise UserError(f"{path} has the name of one of this run's outputs, which would replace it. Move it.")
        asks_to_evaluate = run.chosen.keys() & {"eval_file", "held_out_fraction"} or isinstance(
            task.eval_file, InMemory
        )
        defaults = (not any(flags), not any(flags) or bool(asks_to_evaluate), bool(task.predict_file))
        stages = Stages(*(default if flag is None else flag for flag, default in zip(flags, defaults, strict=True)))
        if problem := read_problem(task, stages, settings.encoding, source, bool(run.saved_step), splitter, kind):
            found[place] = problem
    problems = [found[place] for place in sorted(found)]
    names = [problem.name for problem in problems]
    if len(set(names)) < len(names):
        raise UserError(f"two tasks have the same name, among {', '.join(names)}. Give each its own `name`.")
    for is_asked, stage, data in zip(flags, ("train", "eval", "predict"), Paths._fields, strict=True):
        if is_asked and not any(getattr(problem, data) for problem in problems):
            raise UserError(f"--do_{stage} needs --{stage}_file.")
    if any(problem.train for problem in problems) and any(problem.evaluations for problem in problems):
        metrics_of(run, problems).check()
    splitter.warn_of_overlap()
    return problems
