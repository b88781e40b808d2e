"""The scores, sizes and speeds of the teacher and the student, on the same examples and the same devices."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mtf_bert import world
from mtf_bert.compat.environment import no_collection
from mtf_bert.config.limits import MAX_SEQ_LENGTH
from mtf_bert.config.weight_record import Part
from mtf_bert.distillation.lessons.lesson import Lesson, scores_of
from mtf_bert.finetuning.passes import Pass, forward
from mtf_bert.finetuning.scoring import evaluation_named
from mtf_bert.graph.task import decoded, in_order
from mtf_bert.messages import aligned, say
from mtf_bert.plain.weights import embedder_weights, encoder_weights, served_weights
from mtf_bert.run_setup.resolution import Model
from mtf_bert.run_setup.run_plan import RunPlan
from mtf_bert.storage.structured import write_json
from mtf_bert.tasks.head_task import HeadTask
from mtf_bert.tasks.problem import Problem
from mtf_bert.tasks.registry import kind_of_head
from mtf_bert.tokenization.tokenizer import Tokenizer
from mtf_bert.weights.finding import open_run

COMPARISON = "comparison.json"
_SAMPLE = 128
_COUNTS = ("blocks", "parameters", "megabytes", "inputs_per_second")


class _Measured(NamedTuple):
    predictions: list[Any]
    metrics: dict[str, float]


def _size(model: Model, task: HeadTask) -> dict[str, float]:
    assert model.source
    if task.head.embedder:
        names = {each.name for each in encoder_weights(model.config)}
        names.update(embedder_weights(task.head.embedder, model.config.d_model))
    else:
        served = served_weights(model.config, {task.name: task.head}).values()
        names = {each.name for each in served if not (task.reads_tokens and each.place.part is Part.POOLER)}
    count = sum(math.prod(stored.shape) for name, stored in model.source.tensors().items() if name in names)
    return {"blocks": model.config.num_blocks, "parameters": count, "megabytes": 4 * count / 1e6}


def _measure(
    run: RunPlan[Any], model: Model, task: HeadTask, examples: Sequence[Any], done: Pass | None = None
) -> _Measured:
    assert model.vocabulary
    tokenizer = Tokenizer(model.vocabulary, model.max_seq_length)
    with no_collection():
        rows = [task.encode(example, tokenizer) for example in examples]
    outputs, seconds = done or forward(run, model, task, [row for own in rows for row in own], is_timed=True)
    predictions = in_order(decoded(task, examples, rows, enumerate(outputs)))
    inputs = len(outputs) if task.head.kind == "reranking" else len(examples)  # a ranking has a row for each pair
    speed = {"inputs_per_second": inputs / seconds}
    return _Measured(predictions, _size(model, task) | speed)


def _shown(scores: Mapping[str, float]) -> dict[str, float]:
    """Leaves out losses and thresholds, whose ratio means nothing."""
    return {name: float(x) for name, x in scores.items() if not name.startswith("eval_loss") and "thresh" not in name}


def _examples(problem: Problem, lesson: Lesson) -> tuple[Sequence[Any], str]:
    """Returns what to compare the models on, and its name."""
    for prefix, examples in problem.evaluations.items():
        return examples, "{} ({})".format(*evaluation_named(problem, prefix))
    if lesson.held_out:
        return lesson.to_compare(lesson.held_out), f"{len(lesson.held_out):,} held-out examples, which have no labels"
    sample = problem.train[:: max(len(problem.train) // _SAMPLE, 1)]
    return lesson.to_compare(sample), f"{len(sample):,} of the training examples. For scores, give an --eval_file"


def table(results: Mapping[str, Mapping[str, float]]) -> str:
    """Returns a line for each metric, with the student's value over the teacher's."""

    def cell(name: str, value: float | None) -> str:
        if value is None:
            return ""
        return f"{value:,.0f}" if name in _COUNTS and (value >= 10 or value == int(value)) else f"{value:.4f}"

    teacher, student = results.get("teacher", {}), results["student"]
    lines = [["", "teacher", "student", "student / teacher"] if teacher else ["", "", "student", ""]]
    for name, value in student.items():
        ratio = f"{value / teacher[name]:.3f}" if teacher.get(name, 0) > 0 <= value else ""
        lines.append([name, cell(name, teacher.get(name)), cell(name, value), ratio])
    return textwrap.indent(aligned(lines), "  ")


def compare(
    run: RunPlan[Any], problem: Problem, lesson: Lesson, evaluated: Mapping[str | None, Pass]
) -> dict[str, dict[str, float]]:
    """Prints and stores the comparison, for the weights that the run predicts with.

    `evaluated` has the last pass of the run's own evaluation, under its checkpoint.
    """
    best = run.folder.best_checkpoint() if run.settings.keeps_best else None
    checkpoint = best or run.folder.latest_checkpoint()
    if not (problem.train or problem.evaluations):
        return {}
    assert problem.head
    model = run.model._replace(source=open_run(run.folder, checkpoint)) if checkpoint else run.model
    task = kind_of_head(problem.head).task_class()(problem.name, problem.head, problem.settings, model.max_seq_length)
    examples, data = _examples(problem, lesson)

    student = _measure(run, model, task, examples, evaluated.get(checkpoint))
    results = {"student": _shown(scores_of(task, examples, student.predictions)) if problem.evaluations else {}}
    if lesson.teacher:
        asked = lesson.for_teacher(examples, student.predictions)
        whole = lesson.teacher.model(model.max_seq_length if run.is_choice("max_seq_length") else MAX_SEQ_LENGTH)
        teacher = _measure(run, whole, replace(lesson.own_task, max_seq_length=whole.max_seq_length), asked)
        scores = lesson.teacher_scores(asked, teacher.predictions) if problem.evaluations else {}
        results["teacher"] = _shown(scores) | teacher.metrics
        results["student"] |= lesson.agreement(asked, teacher.predictions, student.predictions)
    results["student"] |= student.metrics
    return _report(run, results, data, lesson.remark if lesson.teacher else "")


@world.on_first
def _report(run: RunPlan[Any], results: dict[str, dict[str, float]], data: str, remark: str) -> Any:
    write_json(run.folder.file(COMPARISON), {"data": data, "step": run.folder.saved_step(), **results})
    say("\n".join(filter(None, [f"\nOn {data}:", table(results), remark])))
    return results
