"""A reranker's scores of each query's passages, for a smaller reranker or for an embedder. Any tokenizer will do."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mtf_bert.config.heads import Head
from mtf_bert.distillation.lessons.lesson import KNOWN, Lesson, scores_in
from mtf_bert.distillation.lessons.vectors import search_texts
from mtf_bert.distillation.teacher import Teacher
from mtf_bert.messages import UserError, each_warning_once, quote
from mtf_bert.run_setup.resolution import Model
from mtf_bert.tasks.head_task import HeadTask, correlations
from mtf_bert.tasks.kind import TaskKind
from mtf_bert.tasks.problem import Problem
from mtf_bert.tasks.retrieval.examples import Group, Ranking
from mtf_bert.tasks.retrieval.scores import ranking_scores
from mtf_bert.tasks.vectors import best_first, similarities
from mtf_bert.text import qrels
from mtf_bert.text.cells import is_empty, items_in, mostly
from mtf_bert.text.pairs import pairs_in, passages_by_row, read_pairs_table
from mtf_bert.text.retrieval import MOST_NEGATIVES, SearchText, Triplet
from mtf_bert.text.rows import Table
from mtf_bert.tokenization.tokenizer import Row, Tokenizer
from mtf_bert.weights.source import Source

_RERANKED = 10


class Candidates(Triplet):
    """A query's passages, of which nobody has said which answer it. Its `positive` is merely the first."""


def _ranking(example: Group) -> Ranking:
    """With a positive, its prediction has every passage's score."""
    return Ranking(example.query, tuple(x for x in example.passages if x is not None), positives=1)


class RerankerLesson(Lesson):
    takes_scores = True
    uses_temperature = False

    def __init__(self, kind: TaskKind, settings: Any, teacher: Teacher | None) -> None:
        super().__init__(kind, settings, teacher)
        self._known: dict[tuple[str, str], np.ndarray] = {}

    def is_labelled(self, example: Triplet | Group) -> bool:
        return self.has_labels if isinstance(example, Group) else not isinstance(example, Candidates)

    def read_training(self, path: str, settings: Any, encoding: str | None) -> Sequence[Any]:
        column = self.launch_settings.teacher_column
        if qrels.is_collection(path):
            if column:
                raise UserError(f"{path} is a collection, and --teacher_column needs a table of queries and passages.")
            return qrels.read_judged_triplets(path, encoding)[0]
        table = read_pairs_table(path, settings, encoding)
        column = column and table.take(column, "teacher_column")
        with each_warning_once():
            copy = replace(table, taken=dict(table.taken))
            rows, has_roles = passages_by_row(copy, settings)
            if column:
                self._read_scores(table, column, rows)
            by_query: dict[str, dict[str, None]] = {}
            for query, passages in rows:
                by_query.setdefault(query, {}).update(dict.fromkeys(passages))
            if has_roles or not (column or mostly(len(each) > 1 for each in by_query.values())):
                return pairs_in(table, settings, needs_triplets=True)
        table.taken.update(copy.taken)
        for query, own in by_query.items():
            if not 0 < len(own) <= MOST_NEGATIVES:
                raise UserError(f"{path} has {len(own):,} passages for {quote(query)}. Give 1 to {MOST_NEGATIVES}.")
        return [Candidates(query, first, tuple(rest)) for query, (first, *rest) in by_query.items()]

    def _read_scores(self, table: Table, column: str, rows: Sequence[tuple[str, Sequence[str]]]) -> None:
        for (line, cells), (query, passages) in zip(table.rows, rows, strict=True):
            if is_empty(cells.get(column)):
                continue
            scores = scores_in(items_in([cells[column]]), table.place(line))
            if len(scores) != len(passages):
                raise UserError(
                    f"{table.place(line)} has {len(passages)} passages, and {len(scores)} scores in {quote(column)}. "
                    "Give a score for each, positives first."
                )
            self._known.update({(query, text): score[None] for text, score in zip(passages, scores, strict=True)})

    def head_for(self, problem: Problem) -> Head | None:
        return self.kind.head_for(problem)

    def adapted(self, student: Source) -> Source:
        return student

    def prepared(self, unlabelled: Sequence[Candidates]) -> Sequence[Group]:
        most = max((len(each.negatives) for each in unlabelled), default=0)
        return [
            Group(x.anchor, (x.positive, *x.negatives, *[None] * (most - len(x.negatives))), (0,) * (most + 2))
            for x in unlabelled
        ]

    def with_student(self, problem: Problem, student: Model) -> Problem:
        assert student.vocabulary
        problem = self.kind.training.with_tokenizer(problem, Tokenizer(student.vocabulary, student.max_seq_length))
        pairs = ((each.query, text) for each in problem.train for text in _ranking(each).passages)
        if not self.teacher and (lacking := next((pair for pair in pairs if pair not in self._known), None)):
            raise UserError(
                f"there is no teacher's score for {quote(lacking[0], 40)} with {quote(lacking[1], 40)}. "
                "Give every row its negatives and their scores, or give a TEACHER to score such pairs."
            )
        return super().with_student(problem, student)

    @property
    def teacher_head(self) -> Head:
        return replace(super().teacher_head, kind="reranking", windowed=False)

    def teacher_rows(self, example: Group, rows: Sequence[Row]) -> Sequence[Row]:
        def row(passage: str) -> Row:
            if (known := self._known.get((example.query, passage))) is not None:
                return {KNOWN: known}
            return self.own_task.encode(Ranking(example.query, (passage,)), self.teacher_tokenizer)[0]

        return list(map(row, _ranking(example).passages))

    def targets(
        self, example: Group, rows: Sequence[Row], teacher_rows: Sequence[Row], outputs: Sequence[np.ndarray]
    ) -> Sequence[np.ndarray]:
        return [np.pad(np.concatenate(outputs), (0, len(example.passages) - len(outputs)))]

    def imitation(self, task: HeadTask, temperature: float, label_weight: float) -> Any:
        from mtf_bert.distillation.losses import ScoreImitation

        return ScoreImitation(task, temperature, label_weight)

    def to_compare(self, examples: Sequence[Group]) -> Sequence[Any]:
        return list(map(_ranking, examples))

    def agreement(self, examples: Sequence[Any], teacher: Sequence[Any], student: Sequence[Any]) -> dict[str, float]:
        pairs = zip(teacher, student, strict=True)
        return {"same_as_teacher": statistics.fmean(np.argmax(a["scores"]) == np.argmax(b["scores"]) for a, b in pairs)}


@dataclass(frozen=True)
class _Found(Ranking):
    """What the student has found for a query, best first."""

    gains: tuple[float, ...] = ()
    relevant: tuple[float, ...] = ()
    """The gains of all the query's relevant documents; or a scored pair's one score."""


class EmbedderLesson(RerankerLesson):
    uses_temperature = True
    remark = f"The teacher reranks the student's best {_RERANKED} for each query. Its inputs are pairs of texts."

    def head_for(self, problem: Problem) -> Head | None:
        return self.kind.head_for(problem)

    def with_student(self, problem: Problem, student: Model) -> Problem:
        if problem.train and not any(each.passages[1:] for each in problem.train):
            raise UserError(
                f"a reranker teaches the order of a query's passages, and {problem.data_names.train['']} has one for "
                "each. Add more with `mtf-bert mine-negatives`."
            )
        assert problem.head and problem.head.embedder
        head = replace(problem.head, embedder=replace(problem.head.embedder, similarity="cosine"))
        return super().with_student(replace(problem, head=head), student)

    def targets(
        self, example: Group, rows: Sequence[Row], teacher_rows: Sequence[Row], outputs: Sequence[np.ndarray]
    ) -> Sequence[np.ndarray]:
        """The student's row starts with the query, which has no score."""
        return [np.pad(scores, (1, 0)) for scores in super().targets(example, rows, teacher_rows, outputs)]

    def imitation(self, task: HeadTask, temperature: float, label_weight: float) -> Any:
        from mtf_bert.distillation.losses import OrderImitation

        return OrderImitation(task, temperature, label_weight)

    def to_compare(self, examples: Sequence[Group]) -> Sequence[SearchText]:
        texts = dict.fromkeys((x.text, x.role) for example in examples for x in search_texts(example))
        return [SearchText(text, role) for text, role in texts]

    def for_teacher(self, examples: Sequence[SearchText], student: Sequence[Any]) -> Sequence[_Found]:
        """A reranker can't search a corpus, so it reranks what the student finds there."""
        if examples[0].score is not None:
            pairs = zip(examples[::2], examples[1::2], strict=True)
            return [_Found(first.text, (second.text,), 1, relevant=(first.score or 0.0,)) for first, second in pairs]
        vectors = np.array([each["embedding"] for each in student], np.float32)
        is_query = np.array([each.role == "query" for each in examples])
        queries, documents = ([x for x in examples if x.role == role] for role in ("query", "document"))
        found = []
        for query, scores in zip(queries, similarities(vectors[is_query], vectors[~is_query]), strict=True):
            gains, nearest = query.relevant or {}, [documents[n] for n in best_first(scores, _RERANKED + 1)]
            best = [x for x in nearest if not query.id or x.id != query.id or x.id in gains][:_RERANKED]
            own_gains = tuple(gains.get(x.id or "", 0.0) for x in best)
            found.append(_Found(query.text, tuple(x.text for x in best), 1, own_gains, tuple(gains.values())))
        return found

    def teacher_scores(self, examples: Sequence[_Found], predictions: Sequence[Any]) -> Mapping[str, float]:
        if not examples[0].gains:
            return correlations(
                np.array([x.relevant[0] for x in examples]), np.array([x["scores"][0] for x in predictions])
            )
        orders = (best_first(np.array(each["scores"]), _RERANKED) for each in predictions)
        scores = ranking_scores(
            ([x.gains[n] for n in order], x.relevant) for x, order in zip(examples, orders, strict=True)
        )
        return {name: value for name, value in scores.whole().items() if not name.endswith("_100")}

    def agreement(self, examples: Sequence[_Found], teacher: Sequence[Any], student: Sequence[Any]) -> dict[str, float]:
        if not examples[0].gains:
            return {}
        return {"same_as_teacher": statistics.fmean(np.argmax(each["scores"]) == 0 for each in teacher)}
