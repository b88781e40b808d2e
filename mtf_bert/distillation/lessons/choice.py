"""Chooses the student's task and its lesson. The teacher says what is learned."""

from typing import Any

from mtf_bert.config.heads import TEXT_KINDS
from mtf_bert.distillation.lessons.answers import AnswerLesson
from mtf_bert.distillation.lessons.classes import ClassLesson
from mtf_bert.distillation.lessons.lesson import Lesson
from mtf_bert.distillation.lessons.rankings import EmbedderLesson, RerankerLesson
from mtf_bert.distillation.lessons.tags import TagLesson
from mtf_bert.distillation.lessons.vectors import VectorLesson
from mtf_bert.distillation.teacher import Teacher
from mtf_bert.messages import UserError
from mtf_bert.storage import files
from mtf_bert.tasks.kind import TaskKind
from mtf_bert.tasks.registry import kind_of_file, kind_of_head
from mtf_bert.text.memory import InMemory
from mtf_bert.text.pairs import QUERIES, is_pairs_header
from mtf_bert.text.rows import Wanted
from mtf_bert.text.tables import peek
from mtf_bert.weights.source import Source

# By the kind of the teacher's head, and then by the student's task.
_LESSONS: dict[str, dict[str, type[Lesson]]] = {
    **{kind: {"classification": ClassLesson} for kind in TEXT_KINDS},
    "tagging": {"tagging": TagLesson},
    "squad": {"squad": AnswerLesson},
    "embedding": {"embedding": VectorLesson},
    "reranking": {"reranking": RerankerLesson, "embedding": EmbedderLesson},
}
_OF_ONE_SCORE = _LESSONS["regression"] | _LESSONS["reranking"]


def _gives_one_score(teacher: Teacher | None) -> bool:
    """Released rerankers are stored as regressions, and a table's scores may be either's."""
    return not teacher or (teacher.head.kind == "regression" and not teacher.head.labels[1:])


def _has_queries(settings: Any) -> bool:
    path = settings.train_file
    if not path or (not isinstance(path, InMemory) and files.is_stream(path)):
        return False
    if kind_of_file(path, settings.encoding, settings).name == "embedding":
        return True
    _, row = peek(path, settings.encoding, Wanted("text", is_header=is_pairs_header)) or ("", {})
    return is_pairs_header(row) and any(name in row for name in QUERIES)


def student_task(settings: Any, teacher: Teacher | None, student: Source | None) -> str:
    """Returns the student's task. A reranker teaches a reranker, unless the student is an embedding model."""
    if settings.task_name:
        return settings.task_name[0]
    is_reranker = teacher and teacher.head.kind == "reranking"
    if is_reranker or (_gives_one_score(teacher) and _has_queries(settings)):
        return "embedding" if student and student.embedder and settings.init_checkpoint else "reranking"
    return kind_of_head(teacher.head).name if teacher else "classification"


def choose_lesson(kind: TaskKind, settings: Any, teacher: Teacher | None) -> Lesson:
    theirs = teacher.head.kind if teacher else "a table"
    lessons = _OF_ONE_SCORE if _gives_one_score(teacher) else _LESSONS.get(theirs)
    if not lessons:
        raise UserError(f"a {theirs} model can't teach. Classifiers, taggers, readers, embedders and rerankers can.")
    if kind.name not in lessons:
        raise UserError(
            f"the teacher's scores are those of {theirs}, so it can't teach {kind.name}. "
            f"Leave out --task_name, or give {' or '.join(lessons)}."
        )
    if settings.teacher_column and not lessons[kind.name].takes_scores:
        raise UserError("--teacher_column is for the scores of a classifier or a reranker. Leave it out.")
    return lessons[kind.name](kind, settings, teacher)
