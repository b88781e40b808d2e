"""Fine-tuning whose rows get the teacher's outputs before the first step."""

import hashlib
import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mtf_bert import world
from mtf_bert.compat.environment import no_collection
from mtf_bert.distillation import comparison
from mtf_bert.distillation.lessons.lesson import KNOWN, Lesson
from mtf_bert.distillation.losses import IS_LABELLED, TEACHER
from mtf_bert.distillation.teacher import lineage_of
from mtf_bert.executors.executor import Executor
from mtf_bert.finetuning.feeds import Batches
from mtf_bert.finetuning.passes import Pass, forward, timed
from mtf_bert.finetuning.training import FineTuning
from mtf_bert.graph.task import Outputs, Task, stacked
from mtf_bert.messages import say
from mtf_bert.run_setup.lineage import Lineage
from mtf_bert.run_setup.request import Request, RunResult
from mtf_bert.run_setup.resolution import Model
from mtf_bert.run_setup.run_plan import RunPlan
from mtf_bert.storage import files
from mtf_bert.tasks.head_task import HeadTask
from mtf_bert.tasks.problem import Problem
from mtf_bert.tokenization.tokenizer import Row

_KEPT = "records/teacher-{}.npz"


def _key(row: Row) -> tuple[Any, ...]:
    return tuple(tuple(row.get(name, ())) for name in ("input_ids", "segment_ids", "ranks"))


@world.on_first
def _keep(path: str, outputs: Sequence[np.ndarray]) -> None:
    with files.writing(path) as file:
        np.savez(file, values=np.concatenate(outputs), ends=np.cumsum(list(map(len, outputs))))


def _teacher_outputs(run: RunPlan[Any], lesson: Lesson, rows: Sequence[Row]) -> list[np.ndarray]:
    """Returns the teacher's output for each row. Equal rows run once, and a resume reads what its run has kept."""
    distinct = {_key(row): row for row in rows if KNOWN not in row}
    outputs = []
    if distinct:
        path = run.folder.file(_KEPT.format(hashlib.sha256(json.dumps(list(distinct)).encode()).hexdigest()[:16]))
        if run.saved_step and world.on_first(files.exists)(path):
            with np.load(io.BytesIO(files.read(path))) as kept:
                outputs = np.split(kept["values"], kept["ends"][:-1])
        else:
            say(f"Running the teacher on {len(distinct):,} different inputs.")
            computed = forward(run, lesson.teacher_model, lesson.output_task(), list(distinct.values())).outputs
            outputs = list(map(lesson.kept, distinct.values(), computed))
            _keep(path, outputs)
    by_key = dict(zip(distinct, outputs, strict=True))
    return [row[KNOWN] if KNOWN in row else by_key[_key(row)] for row in rows]


class Distillation(FineTuning):
    def __init__(self, run: Request[Any], model: Model, problem: Problem, lesson: Lesson) -> None:
        self._lesson = lesson
        self._evaluated: dict[str | None, Pass] = {}
        super().__init__(run, model, [problem])

    def _task_to_train(self) -> Task:
        assert isinstance(self._tasks[0], HeadTask)
        settings = self._lesson.launch_settings
        label_weight = settings.label_weight if self._lesson.has_labels else 0.0
        return self._lesson.imitation(self._tasks[0], settings.temperature, label_weight)

    def _training_rows(self) -> tuple[list[Row], list[Row]]:
        (problem,), (task,), lesson = self._problems, self._tasks, self._lesson
        self._rows_of_examples = self._encode(task, problem.train, f"to train {problem.name} on")
        with no_collection():
            self._teacher_rows = list(map(lesson.teacher_rows, problem.train, self._rows_of_examples))
        for example, own in zip(problem.train, self._rows_of_examples, strict=True):
            for row in own:
                row[IS_LABELLED] = float(lesson.is_labelled(example))
        rows = [row for own in self._rows_of_examples for row in own]
        return rows, [{**(rows[0] if rows else {}), **task.feature_examples()}]

    def _digest(self, as_json: Any) -> str:
        """Covers a table's scores. The teacher's own outputs differ in their last bits from one layout to the next."""
        known = b"".join(row[KNOWN].tobytes() for own in self._teacher_rows for row in own if KNOWN in row)
        return hashlib.sha256(super()._digest(as_json).encode() + known).hexdigest()

    def _add_targets(self) -> None:
        outputs = iter(_teacher_outputs(self._run, self._lesson, [row for own in self._teacher_rows for row in own]))
        examples, order = self._problems[0].train, self._lesson.label_order
        for example, rows, teacher_rows in zip(examples, self._rows_of_examples, self._teacher_rows, strict=True):
            own = [next(outputs) for _ in teacher_rows]
            if order and self._lesson.is_labelled(example) and teacher_rows and KNOWN not in teacher_rows[0]:
                logits = stacked([{"logits": each} for each in own])
                order.add(example, self._lesson.own_task.decode(example, teacher_rows, logits))
            targets = self._lesson.targets(example, rows, teacher_rows, own)
            for row, target in zip(rows, targets, strict=True):
                row[TEACHER] = target
        self._teacher_rows = []
        if order:
            order.check()

    def _lineage(self) -> Lineage:
        return lineage_of(self._run, self._run.model.source, self._lesson.teacher)

    def _outputs(
        self, name: str, batches: Batches, executor: Executor, checkpoint: str | None
    ) -> Iterator[tuple[int, Outputs]]:
        """Keeps the last evaluation's pass, so that the comparison need not run it again."""
        if name != f"evaluate-{self._problems[0].name}":
            return super()._outputs(name, batches, executor, checkpoint)
        done = timed(batches, executor, checkpoint)
        self._evaluated = {checkpoint: done}
        return enumerate(done.outputs)

    def _on_devices(self) -> RunResult:
        if self._train_rows and self._run.steps > self._run.saved_step:
            self._add_targets()
        result = super()._on_devices()
        return replace(
            result, comparison=comparison.compare(self._run, self._problems[0], self._lesson, self._evaluated)
        )
