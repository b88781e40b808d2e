"""A kind of task whose training examples need no labels, since a teacher answers them."""

import abc
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mtf_bert.config.heads import Head
from mtf_bert.distillation.teacher import Teacher
from mtf_bert.graph.task import Outputs
from mtf_bert.messages import UserError, quote, say
from mtf_bert.run_setup.resolution import Model
from mtf_bert.serving.label_order import LabelOrder
from mtf_bert.tasks.head_task import HeadTask
from mtf_bert.tasks.inspection import HeadLogits
from mtf_bert.tasks.kind import TaskKind
from mtf_bert.tasks.parts import TrainingRules
from mtf_bert.tasks.problem import Paths, Problem
from mtf_bert.tasks.registry import kind_of_head
from mtf_bert.text.cells import is_number
from mtf_bert.text.retrieval import score_in
from mtf_bert.tokenization.tokenizer import Row, Tokenizer
from mtf_bert.weights.source import Source

if TYPE_CHECKING:
    from mtf_bert.distillation.losses import Imitation

KNOWN = "_known"
"""A teacher's row holds only this, its output, where the table has that already."""


def scores_in(cells: Sequence[Any], place: str) -> np.ndarray:
    if wrong := [cell for cell in cells if not is_number(cell)]:
        raise UserError(f"{place} has {quote(wrong[0])} among the teacher's scores. Give a number.")
    return np.array([score_in(cell, place) for cell in cells], np.float32)


def scores_of(task: HeadTask, examples: Sequence[Any], predictions: Sequence[Any]) -> Mapping[str, float]:
    scores = task.score(examples, list(map(task.verdict, examples, predictions)))
    if not (breakdown := task.breakdown(examples)):
        return scores
    for number, prediction in enumerate(predictions):
        breakdown.add(number, prediction)
    return {**scores, **breakdown.scores()}


class _Training(TrainingRules):
    def __init__(self, lesson: "Lesson") -> None:
        self._lesson = lesson

    def prepare(self, problem: Problem, head: Head, paths: Paths, is_resumed: bool) -> Problem:
        return self._lesson.prepare(problem, head, paths, is_resumed)

    def counted(self, examples: Sequence[Any]) -> str:
        return self._lesson.kind.training.counted(examples)


class Lesson(TaskKind):
    """Stands in for the student's `kind` while the data is read. It serves one launch."""

    takes_scores = False
    """Whether a table can hold the teacher's outputs."""
    uses_temperature = True
    remark = ""
    """What a reader of the closing table must know."""

    def __init__(self, kind: TaskKind, settings: Any, teacher: Teacher | None) -> None:
        self.kind, self.launch_settings, self.teacher = kind, settings, teacher
        self.name, self.takes_pairs, self.training = kind.name, kind.takes_pairs, _Training(self)
        self.files, self.splitting, self.heads = kind.files, kind.splitting, kind.heads
        self.has_labels = False
        self.held_out: Sequence[Any] = ()
        """Held-out examples without labels, which can only show how far the two models agree."""
        self.label_order: LabelOrder | None = None
        """Checks labels that were matched to the teacher's outputs by position, as `evaluate` does."""

    # Reading

    @abc.abstractmethod
    def read_training(self, path: str, settings: Any, encoding: str | None) -> Sequence[Any]:
        """Returns a file's examples, with or without labels."""

    @abc.abstractmethod
    def is_labelled(self, example: Any) -> bool: ...

    def read(self, path: str, settings: Any, encoding: str | None, has_labels: bool) -> Sequence[Any]:
        if has_labels and path in self.files.paths(settings).train.values():
            return self.read_training(path, settings, encoding)
        return self.kind.read(path, settings, encoding, has_labels)

    def head_for(self, problem: Problem) -> Head | None:
        return replace(self.teacher.head, threshold=None, modules=None) if self.teacher else None

    def task_class(self) -> type[HeadTask]:
        return self.kind.task_class()

    def as_example(self, value: Any, number: int) -> Any:
        return self.kind.as_example(value, number)

    def adapted(self, student: Source) -> Source:
        """Returns a new student without the heads whose outputs are not the teacher's, in its order."""
        labels = self.teacher.head.labels if self.teacher else None
        return replace(student, heads={name: head for name, head in student.heads.items() if head.labels == labels})

    def prepared(self, unlabelled: Sequence[Any]) -> Sequence[Any]:
        """Returns examples without labels as the student's task takes them."""
        return unlabelled

    def prepare(self, problem: Problem, head: Head, paths: Paths, is_resumed: bool) -> Problem:
        """Has the student's kind prepare the examples that have labels, and adds the others."""
        labelled = list(filter(self.is_labelled, problem.train))
        unlabelled = [each for each in problem.train if not self.is_labelled(each)]
        evaluations = problem.evaluations
        if evaluations and paths.evaluations == self.files.paths(problem.settings).train:  # a held-out share
            evaluations = {"": scored} if (scored := list(filter(self.is_labelled, evaluations[""]))) else {}
            self.held_out = () if scored else self.prepared(problem.evaluations[""])
        if labelled and unlabelled:
            say(f"Of the examples to train on, {len(labelled):,} have labels, and {len(unlabelled):,} have none.")
        elif unlabelled:
            say(f"{paths.train['']} has no labels, so the student learns from the teacher alone.")
        self.has_labels = bool(labelled)
        given = {name.casefold() for name in self.kind.evaluation.labels_in(labelled)} if head.labels[1:] else set()
        if self.teacher and not given <= (own := {name.casefold() for name in head.labels}):
            is_guess = not (problem.settings.labels or given <= {name.removeprefix("label_") for name in own})
            self.label_order = LabelOrder(self.teacher.source.name, head, is_guess)
        problem = replace(problem, head=head, train=labelled, evaluations=evaluations)
        problem = self.kind.training.prepare(problem, head, paths, is_resumed)
        if problem.head and self.teacher and not (is_resumed or problem.head.embedder):  # it learns the same logits
            problem = replace(problem, head=replace(problem.head, activation=self.teacher.head.activation))
        return replace(problem, train=[*problem.train, *self.prepared(unlabelled)])

    def refuse_idle(self, given: Collection[str]) -> None:
        """Refuses the settings that this teacher and these examples leave without effect."""
        needs = {}
        if not self.has_labels:
            needs = dict.fromkeys(("label_weight", "class_weights", "random_negatives"), "examples with labels")
        elif not self.launch_settings.label_weight:
            needs["class_weights"] = "a --label_weight above 0"
        if not self.uses_temperature:
            needs["temperature"] = "a student that learns distributions"
        for name in needs.keys() & given:
            raise UserError(f"--{name} has no effect here: it needs {needs[name]}. Leave it out.")

    def with_student(self, problem: Problem, student: Model) -> Problem:
        """Returns the problem once the student is known, and refuses a student that can't take this lesson."""
        self._problem, self._student = problem, student
        return problem

    # Teaching

    @functools.cached_property
    def teacher_model(self) -> Model:
        assert self.teacher
        return self.teacher.model(self._student.max_seq_length)

    @functools.cached_property
    def teacher_tokenizer(self) -> Tokenizer:
        assert self.teacher_model.vocabulary
        return Tokenizer(self.teacher_model.vocabulary, self.teacher_model.max_seq_length)

    @property
    def teacher_head(self) -> Head:
        assert self.teacher
        return self.teacher.head

    @functools.cached_property
    def own_task(self) -> HeadTask:
        """The teacher's own task, which makes its rows and its predictions."""
        assert self.teacher
        head, length = self.teacher_head, self.teacher_model.max_seq_length
        return kind_of_head(head).task_class()(self.teacher.name, head, self._problem.settings, length)

    def output_task(self) -> HeadTask:
        """Returns the task whose one output the student learns."""
        return HeadLogits(self.own_task.name, self.own_task.head, of_tokens=self.own_task.reads_tokens)

    def teacher_rows(self, example: Any, rows: Sequence[Row]) -> Sequence[Row]:
        """Returns what the teacher reads for an example, of which the student reads `rows`."""
        return self.own_task.encode(example, self.teacher_tokenizer)

    def kept(self, row: Row, outputs: Outputs) -> np.ndarray:
        """Returns the teacher's output for a row, without padding."""
        (values,) = outputs.values()
        return values[: len(row["input_ids"])] if self.own_task.reads_tokens else values

    @abc.abstractmethod
    def targets(
        self, example: Any, rows: Sequence[Row], teacher_rows: Sequence[Row], outputs: Sequence[np.ndarray]
    ) -> Sequence[np.ndarray]:
        """Returns what each of the student's rows learns, from the outputs of the teacher's."""

    @abc.abstractmethod
    def imitation(self, task: HeadTask, temperature: float, label_weight: float) -> "Imitation":
        """Returns the task that trains the student. It loads TensorFlow."""

    # Comparing

    def to_compare(self, examples: Sequence[Any]) -> Sequence[Any]:
        """Returns prepared training examples in the form that predictions take."""
        return examples

    def for_teacher(self, examples: Sequence[Any], student: Sequence[Any]) -> Sequence[Any]:
        """Returns the examples that the teacher is scored on, given the student's and its predictions."""
        return examples

    def teacher_scores(self, examples: Sequence[Any], predictions: Sequence[Any]) -> Mapping[str, float]:
        return scores_of(self.own_task, examples, predictions)

    @abc.abstractmethod
    def agreement(self, examples: Sequence[Any], teacher: Sequence[Any], student: Sequence[Any]) -> dict[str, float]:
        """Says how near the student's predictions are to the teacher's."""
