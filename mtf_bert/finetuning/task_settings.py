"""Checks that each task's settings have an effect, whether a flag or the task's own file gives them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mtf_bert.config.declare import Setting, declared
from mtf_bert.config.effects import Facts, Need
from mtf_bert.config.finetuning import FinetuneSettings, TaskSettings
from mtf_bert.layout.backend_choice import backend_name
from mtf_bert.messages import UserError, warn
from mtf_bert.run_setup.earlier import Earlier, from_json
from mtf_bert.run_setup.idle_settings import check_needs, unmet_needs, warn_of_repeats
from mtf_bert.run_setup.request import Request
from mtf_bert.tasks.problem import Problem
from mtf_bert.tasks.registry import KINDS, kind_named

Run = Request[FinetuneSettings]

_BUILT_IN = Need("a built-in task, and not a `task` of your own", lambda facts: not facts.has_own_task)
_RESPELT = ("task_name", "decision_threshold")  # a task has these as we spell them, and not as they were given


def needs_of(setting: Setting) -> Sequence[Need]:
    """Returns a setting's own needs. One that only some kinds of task declare also needs such a task."""
    kinds = [kind.name for kind in KINDS if setting.name in declared(kind.settings)]
    if setting.name in declared(TaskSettings) or setting.name == "tasks":
        return [_BUILT_IN, *(_met_by(kinds, need) for need in setting.needs)]
    if kinds:
        return [Need(f"--task_name {' or '.join(kinds)}", lambda facts: facts.kind in kinds), *setting.needs]
    return setting.needs


def _met_by(kinds: Sequence[str], need: Need) -> Need:
    """A kind that declares a shared setting again says that it follows it."""
    return replace(need, holds=lambda facts: facts.kind in kinds or need.holds(facts))


def _name(task: TaskSettings) -> str:
    return task.name or task.task_name[0]


def _facts(run: Run, task: TaskSettings, task_count: int) -> Facts:
    name, kind = kind_named(task.task_name[0])
    return Facts(
        replace(run.settings, **vars(task)),
        backend_name(run.settings),
        has_several_tasks=task_count > 1,
        has_dev_set=bool(kind.files.paths(task).evaluations),
        kind=kind.name,
        is_benchmark=name in kind.files.benchmarks,
        columns=kind.files.column_flags(task),
    )


def _check_task_file(run: Run, task: TaskSettings, facts: Facts, warns: bool) -> None:
    own = {name: value for name, value in vars(task).items() if value != getattr(run.settings, name)}
    if run.saved_step:  # what the run already has is never refused
        changed = {each.setting.name for each in run.task_changes if each.task == _name(task)}
        own = {name: value for name, value in own.items() if name in changed}
    for name, needs in unmet_needs(own, [facts], needs_of).items():
        for need in needs:
            message = f"{name} has no effect in the file of the task {_name(task)}: it needs {need.words}."
            if need.switches:  # the file serves launches with any stages
                continue
            if not run.chosen.keys() & need.decided_by:
                raise UserError(f"{message} Leave it out.")
            if warns:
                warn(message)


def check_tasks(run: Run, tasks: Sequence[TaskSettings]) -> None:
    """Refuses the idle settings that can be found before any data is read."""
    facts = [_facts(run, task, len(tasks)) for task in tasks]
    check_needs(run, *facts, needs_of=needs_of, warns=False)
    if not run.settings.tasks:
        return
    warn_of_repeats(run, "tasks")
    for name, value in run.new_values.items():
        if name in vars(tasks[0]) and name not in _RESPELT and all(getattr(task, name) != value for task in tasks):
            raise UserError(f"--{name} has no effect here, since each file of --tasks has its own. Leave it out.")
    for task, own in zip(tasks, facts, strict=True):
        _check_task_file(run, task, own, warns=False)


def _check_suits_task(problem: Problem, facts: Facts) -> None:
    kind = f", which is {problem.head.kind}" if problem.head and problem.head.kind != problem.name else ""
    for name, each in declared(type(problem.settings)).items():
        for need in each.needs if getattr(problem.settings, name) != each.default else ():
            if need.in_every_task and not need.holds(facts):
                raise UserError(
                    f"--{name} has no effect on {problem.name}{kind}: it needs {need.words}. "
                    "Leave it out; with --tasks, put it in the files of those that it suits."
                )


def check_problems(run: Run, problems: Sequence[Problem], steps: range | None = None) -> None:
    """Refuses the idle settings, now that the data and the heads are known. It warns once the `steps` are too."""
    all_facts, warns = [], steps is not None
    for problem in problems:
        facts = Facts(run.settings, backend_name(run.settings), has_own_task=True)
        if not problem.own_task:
            facts = _facts(run, problem.settings, len(problems))
        facts = replace(
            facts,
            head=problem.head,
            steps=steps,
            trains=bool(problem.train),
            evaluates=bool(problem.evaluations),
            predicts=bool(problem.tests),
        )
        all_facts.append(facts)
        _check_suits_task(problem, facts)
        if run.settings.tasks and not problem.own_task:
            _check_task_file(run, problem.settings, facts, warns)
    # A launch trains or evaluates if any of its tasks does.
    stages: dict[str, Any] = {
        key: any(getattr(each, key) for each in all_facts) for key in ("trains", "evaluates", "predicts")
    }
    check_needs(run, *(replace(each, **stages) for each in all_facts), needs_of=needs_of, warns=warns)


def _stored(task: TaskSettings) -> dict[str, Any]:
    settings = declared(type(task))
    return {name: x for name, x in vars(task).items() if settings[name].remembered and x != settings[name].default}


def with_task_files(run: Run, tasks: Sequence[TaskSettings]) -> Run:
    """Returns the run with what its task files say, to be stored, and with how that differs from what is stored."""
    if not run.settings.tasks:
        return run
    stored: Mapping[str, Any] = run.description.get("tasks", {})
    changes = []
    for task in tasks if run.saved_step else ():
        name, now, settings = _name(task), _stored(task), declared(type(task))
        heads = {name: run.earlier.heads[name]} if name in run.earlier.heads else {}
        if name in stored:
            now = {key: getattr(task, key) for key in (*now, *stored[name])}
        else:  # an earlier release stored only the files' paths, and the heads
            now = {key: value for key, value in now.items() if heads and settings[key].of_head}
        changes += Earlier(from_json(stored.get(name, {})), heads=heads).differences(type(task), now, name)
    to_store = {**run.to_store, "tasks": {_name(task): _stored(task) for task in tasks}}
    return replace(run, task_changes=changes, to_store=to_store)
