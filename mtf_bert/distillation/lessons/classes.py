"""A classifier's distribution, or a regression's number. The student may have any tokenizer."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mtf_bert.config.heads import Head
from mtf_bert.distillation.lessons.lesson import KNOWN, Lesson, scores_in
from mtf_bert.distillation.teacher import Teacher
from mtf_bert.messages import UserError, note, quote
from mtf_bert.run_setup.resolution import Model
from mtf_bert.tasks.classification.labels import check_pairs
from mtf_bert.tasks.head_task import HeadTask
from mtf_bert.tasks.kind import TaskKind
from mtf_bert.tasks.parts import SplitRules
from mtf_bert.tasks.problem import Paths, Problem
from mtf_bert.text.cells import container_in, is_empty
from mtf_bert.text.columns import table_of
from mtf_bert.text.inputs import inputs_in, open_inputs
from mtf_bert.text.labelled import LabelledText, texts_in
from mtf_bert.text.rows import RowStream, Table, TableRow, column_key
from mtf_bert.text.tables import USUAL_LABEL
from mtf_bert.tokenization.tokenizer import Row

_LEAST_PROBABILITY = 1e-7


class _Splitting(SplitRules):
    """Stratifies by class, with the examples that have none as one more."""

    def __init__(self, has_classes: bool) -> None:
        self._has_classes = has_classes

    def split_keys(self, examples: Sequence[LabelledText], settings: Any) -> Iterable[tuple[str, Sequence[str]]]:
        return ((f"{x.text}\t{x.pair or ''}", [str(x.label)] if self._has_classes else []) for x in examples)


def _as_logits(scores: np.ndarray, head: Head, path: str) -> np.ndarray:
    """Takes a table's scores as probabilities if all of them can be, and otherwise as logits."""
    if head.kind == "regression" and head.activation == "linear":
        return scores
    if head.activation == "tanh":
        return np.arctanh(scores.clip(_LEAST_PROBABILITY - 1, 1 - _LEAST_PROBABILITY))
    are_probabilities = scores.min() >= 0 and scores.max() <= 1
    note(f"{path}: the teacher's scores are read as {'probabilities' if are_probabilities else 'logits'}.")
    if are_probabilities:
        logits = np.log(np.maximum(scores, _LEAST_PROBABILITY))
        is_binary = head.kind == "multilabel" or head.activation == "sigmoid" or scores.shape[1] == 1
        scores = logits - np.log(np.maximum(1 - scores, _LEAST_PROBABILITY)) if is_binary else logits
    return np.pad(scores, [(0, 0), (len(head.labels) - scores.shape[1], 0)])  # one score is that of the second class


def _check_range(examples: Sequence[LabelledText], activation: str) -> None:
    """A label that the teacher's activation can't reach would pull the student's scores to one end."""
    if activation == "linear":
        return
    least = -1 if activation == "tanh" else 0
    for each in examples:
        if each.label is not None and not all(least <= value <= 1 for value in each.label):
            raise UserError(
                f"the teacher's scores lie from {least} to 1, and the label of {each.place} does not. "
                "Scale the labels to that range, or pass --label_weight 0."
            )


class ClassLesson(Lesson):
    takes_scores = True

    def __init__(self, kind: TaskKind, settings: Any, teacher: Teacher | None) -> None:
        super().__init__(kind, settings, teacher)
        self._head = super().head_for(Problem("", settings))
        self._known: dict[str, np.ndarray] = {}
        self.splitting = _Splitting(bool(self._head and self._head.kind == "classification"))
        if self._head and settings.label_type not in (None, self._head.kind):
            raise UserError(
                f"--label_type is {settings.label_type}, and the teacher's {self._head.kind}. Leave it out."
            )

    def head_for(self, problem: Problem) -> Head | None:
        return self._head

    def is_labelled(self, example: LabelledText) -> bool:
        return example.label is not None

    def read_training(self, path: str, settings: Any, encoding: str | None) -> Sequence[LabelledText]:
        column = self.launch_settings.teacher_column
        if settings.task_name[0] != self.name and not column:  # a benchmark
            return self.kind.read(path, settings, encoding, True)
        with open_inputs(path, settings, encoding) as rows:
            if isinstance(rows, RowStream):
                return self._examples_in(table_of(rows), settings)
            if column:
                raise UserError(f"{path} has lines of text, and no column {quote(column)}. Give a table.")
            takes_pairs = not self._head or self._head.is_pair is not False
            lines = [each.example for each in inputs_in(rows, path, settings, takes_pairs)]
        if not (examples := [each for each in lines if each.text.strip()]):
            raise UserError(f"{path} is empty.")
        return examples

    def _examples_in(self, table: Table, settings: Any) -> list[LabelledText]:
        if column := self.launch_settings.teacher_column:
            self._read_scores(table, table.take(column, "teacher_column"), settings)
        if settings.label_column == (USUAL_LABEL,) and not table.first_of([USUAL_LABEL]):
            return texts_in(table, settings, has_labels=False)
        columns = [table.take(each, "label_column") for each in settings.label_column]

        def has_label(row: TableRow) -> bool:
            """Where a text may have any number of labels, an empty cell says that it has none of them."""
            cells = [row.cells.get(column_key(each)) for each in columns]
            if self._head and self._head.kind == "multilabel" and not columns[1:]:
                return cells[0] is not None
            return not all(map(is_empty, cells))

        parts = {flag: [row for row in table.rows if has_label(row) == flag] for flag in (True, False)}
        if not table.rows:
            raise UserError(f"{table.path} has a header and no rows.")
        return [x for flag, rows in parts.items() if rows for x in texts_in(replace(table, rows=rows), settings, flag)]

    def _read_scores(self, table: Table, column: str, settings: Any) -> None:
        """A cell has a score for each label, as a list or by name. Without a teacher, the first names the labels."""
        cells = {table.place(line): x for line, row in table.rows if not is_empty(x := row.get(column))}
        if not cells:
            raise UserError(f"{table.path} has no scores in {quote(column)}. Name another --teacher_column.")
        held = {place: container_in(cell) or [cell] for place, cell in cells.items()}
        first = next(iter(held.values()))
        if not self._head:
            labels = settings.labels or tuple(map(str, first if isinstance(first, dict) else range(len(first))))
            kind = settings.label_type or ("classification" if labels[1:] else "regression")
            self._head = Head(kind, ("score",) if kind == "regression" and not labels[1:] else labels)
        names = self._head.labels
        count = 1 if self._head.kind == "classification" and len(names) == 2 and len(first) == 1 else len(names)
        scores = []
        for place, cell in held.items():
            if len(cell) != count or (isinstance(cell, dict) and cell.keys() != set(names)):
                raise UserError(
                    f"{place} has {quote(cell)} in {quote(column)}. Give a score for each of {', '.join(names[:20])}."
                )
            scores.append(scores_in([cell[name] for name in names] if isinstance(cell, dict) else cell, place))
        self._known = dict(zip(held, _as_logits(np.array(scores), self._head, table.path), strict=True))

    def prepare(self, problem: Problem, head: Head, paths: Paths, is_resumed: bool) -> Problem:
        if self._head:
            check_pairs(problem.train, self._head)
        if problem.train and not is_resumed:
            head = replace(head, is_pair=problem.train[0].pair is not None)
            if self.teacher and not problem.settings.decision_threshold:  # it learns the same probabilities
                head = replace(head, threshold=self.teacher.head.threshold)
        check_pairs(problem.train, head)
        if not self.teacher and (lacking := [x.place for x in problem.train if x.place not in self._known]):
            raise UserError(f"{lacking[0]} has no teacher's score. Give it one, or give a TEACHER to score such rows.")
        self.uses_temperature = head.kind != "regression"
        problem = super().prepare(problem, head, paths, is_resumed)
        if problem.head and head.kind == "regression" and self.launch_settings.label_weight:
            _check_range(problem.train, problem.head.activation)
        return problem

    def with_student(self, problem: Problem, student: Model) -> Problem:
        assert problem.head
        if self._head and problem.head.labels != self._head.labels:  # a resumed run, whose table has changed
            raise UserError(f"the run has the labels {', '.join(problem.head.labels[:20])}. Give scores for those.")
        return super().with_student(problem, student)

    def teacher_rows(self, example: LabelledText, rows: Sequence[Row]) -> Sequence[Row]:
        if example.place in self._known:
            return [{KNOWN: self._known[example.place]}]
        return super().teacher_rows(example, rows)

    @property
    def teacher_head(self) -> Head:
        return self.heads.as_asked(super().teacher_head, replace(self._problem.settings, decision_threshold=None))

    def targets(
        self, example: Any, rows: Sequence[Row], teacher_rows: Sequence[Row], outputs: Sequence[np.ndarray]
    ) -> Sequence[np.ndarray]:
        """Each window of a long text learns the answer for the whole, as it would learn a label."""
        return [np.mean(outputs, 0)] * len(rows)

    def imitation(self, task: HeadTask, temperature: float, label_weight: float) -> Any:
        from mtf_bert.distillation.losses import ClassImitation

        return ClassImitation(task, temperature, label_weight)

    def agreement(self, examples: Sequence[Any], teacher: Sequence[Any], student: Sequence[Any]) -> dict[str, float]:
        pairs = zip(teacher, student, strict=True)
        if self.teacher_head.kind == "regression":
            return {
                "distance_from_teacher": float(np.mean([np.abs(np.subtract(a["score"], b["score"])) for a, b in pairs]))
            }
        key = "label" if self.teacher_head.kind == "classification" else "labels"
        return {"same_as_teacher": statistics.fmean(a[key] == b[key] for a, b in pairs)}
