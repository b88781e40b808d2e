"""A reader's distributions over the first and the last token of the answer. Both models read the same rows."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mtf_bert.config.bert_config import check_length
from mtf_bert.config.heads import Head
from mtf_bert.distillation.lessons.lesson import Lesson
from mtf_bert.messages import UserError
from mtf_bert.run_setup.resolution import Model
from mtf_bert.tasks.head_task import HeadTask
from mtf_bert.tasks.problem import Problem
from mtf_bert.tasks.squad.reader import Question
from mtf_bert.tokenization.tokenizer import Row, Tokenizer


class AnswerLesson(Lesson):
    def is_labelled(self, example: Question) -> bool:
        return example.answers is not None

    def read_training(self, path: str, settings: Any, encoding: str | None) -> Sequence[Question]:
        return self.kind.read(path, settings, encoding, True)

    def head_for(self, problem: Problem) -> Head | None:
        """A student declines to answer if its teacher does, or else if the data has such questions."""
        assert self.teacher
        return self.kind.head_for(problem) if self.teacher.head.null_threshold is None else self.teacher.head

    def with_student(self, problem: Problem, student: Model) -> Problem:
        assert self.teacher and student.vocabulary
        theirs, ours = self.teacher.source.required_vocabulary(), student.vocabulary
        check_length(self.teacher.source.config, student.max_seq_length, "For this teacher, lower --max_seq_length")
        one, other = (Tokenizer(each, student.max_seq_length) for each in (theirs, ours))
        texts = dict.fromkeys(text for each in problem.train for text in (each.question, each.context))
        if theirs != ours and (
            theirs.template != ours.template or any(one.tokenize(x).ids != other.tokenize(x).ids for x in texts)
        ):
            raise UserError(
                "a reader teaches which token starts and ends the answer, and this student has other tokens than its "
                "teacher.\nUse --keep_blocks, or a student with the teacher's tokenizer."
            )
        self.teacher_model = self.teacher.model(student.max_seq_length)._replace(max_seq_length=student.max_seq_length)
        return super().with_student(problem, student)

    @property
    def teacher_head(self) -> Head:
        assert self._problem.head
        return replace(super().teacher_head, null_threshold=self._problem.head.null_threshold)

    def teacher_rows(self, example: Question, rows: Sequence[Row]) -> Sequence[Row]:
        return rows

    def targets(
        self, example: Any, rows: Sequence[Row], teacher_rows: Sequence[Row], outputs: Sequence[np.ndarray]
    ) -> Sequence[np.ndarray]:
        return outputs

    def imitation(self, task: HeadTask, temperature: float, label_weight: float) -> Any:
        from mtf_bert.distillation.losses import SpanImitation

        return SpanImitation(task, temperature, label_weight)

    def agreement(self, examples: Sequence[Any], teacher: Sequence[Any], student: Sequence[Any]) -> dict[str, float]:
        pairs = zip(teacher, student, strict=True)
        return {"same_as_teacher": statistics.fmean(a["answer"] == b["answer"] for a, b in pairs)}
