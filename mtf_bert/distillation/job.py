"""Distillation: from a teacher and the user's texts to a student."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from mtf_bert.cluster.launch import Job
from mtf_bert.cluster.processes import run_job, without_functions
from mtf_bert.config.declare import parsed_apart
from mtf_bert.config.distillation import DistillSettings
from mtf_bert.distillation.lessons.choice import choose_lesson, student_task
from mtf_bert.distillation.student import open_student, with_word_table_frozen
from mtf_bert.distillation.teacher import lineage_of, open_teacher, with_same_teacher
from mtf_bert.finetuning.job import checked_tasks, for_lora, resolved
from mtf_bert.finetuning.reading import read_problems, tables_in_memory, tasks_asked
from mtf_bert.layout.backend_choice import plan_for
from mtf_bert.messages import UserError
from mtf_bert.run_setup.callbacks import Callback
from mtf_bert.run_setup.claim import FolderClaim
from mtf_bert.run_setup.request import Request, RunResult
from mtf_bert.storage import files
from mtf_bert.tasks.registry import with_task_settings
from mtf_bert.text.memory import InMemory

_LEAST_LEARNING_RATE = 1e-4  # a student has more to learn than a model that is fine-tuned


def distill(
    teacher: str | os.PathLike[str] | None = None,
    train_examples: Any = (),
    eval_examples: Any = (),
    predict_examples: Any = (),
    *,
    callbacks: Sequence[Callback] = (),
    **settings: Any,
) -> RunResult:
    """Does what `mtf-bert distill` does. It takes the settings of `finetune`, and those of distillation.

    The examples stand in for files, as in `finetune`. Those to train on may be a list of texts.
    """
    examples = {"train_examples": train_examples, "eval_examples": eval_examples, "predict_examples": predict_examples}
    settings, functions = without_functions(settings, callbacks)
    settings_class = functools.partial(with_task_settings, DistillSettings)
    from_file, flags = parsed_apart(settings_class(), settings | {"teacher": teacher})
    tables = tables_in_memory(examples, {"text_column": (from_file | flags).get("text_column")})
    job = Job("distillation", settings_class, (), functools.partial(_distill, tables))
    return run_job(job, flags | {"config": from_file}, functions, {str(table): table.rows for table in tables.values()})


def _distill(tables: Mapping[str, InMemory], run: Request[Any], claim: FolderClaim) -> RunResult:
    settings = run.with_settings(**tables).settings
    if settings.tasks or settings.task_name[1:]:
        raise UserError("a student learns one task at a time. Leave out --tasks, and choose a head with --name.")
    if settings.from_vectors:
        raise UserError("--from_vectors is for fine-tuning: a student learns from its teacher. Leave it out.")
    if not (settings.train_file or settings.data_dir or run.saved_step):
        raise UserError("give the texts to teach with: --train_file.")
    if settings.teacher and files.exists(settings.teacher):  # so that a resume finds it from any folder
        run = run.with_settings(teacher=files.absolute(settings.teacher))
    teacher = open_teacher(run)
    if teacher:
        teacher = teacher.with_labels(settings)
        plan_for(settings).check_model(teacher.source.config, whose="the teacher's")
    student = open_student(run, teacher)
    run = with_word_table_frozen(run, teacher)
    run = run.with_defaults(task_name=(student_task(settings, teacher, student),))
    ((task, kind),) = tasks_asked(run, tables)
    lesson = choose_lesson(kind, run.settings, teacher)
    run = checked_tasks(run, [task], [kind])

    if student and not run.saved_step:
        student = lesson.adapted(student)
    if settings.lora:
        student = for_lora(run, student, settings.lora)
    problems = read_problems(run, [task], student, lesson, lineage_of(run, student, teacher))
    if any(problem.train for problem in problems):
        lesson.refuse_idle(run.new_values)
    run, model = resolved(run, claim, student, problems, [kind])
    run = run.with_defaults(learning_rate=max(run.settings.learning_rate, _LEAST_LEARNING_RATE * settings.rate_factor))
    problem = lesson.with_student(problems[0], model)
    run = with_same_teacher(run, teacher)

    from mtf_bert.distillation.training import Distillation

    return Distillation(run, model, problem, lesson).execute(claim)
