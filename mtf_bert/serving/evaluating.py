"""Scores one loaded model on a prepared `Problem`, with the metrics of its `Task`."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from mtf_bert.graph.task import Outputs, Task, decoded, stacked
from mtf_bert.messages import UserError, progress_bar, quote
from mtf_bert.serving.bootstrap import Evaluation, Scored
from mtf_bert.tasks.head_task import HeadTask
from mtf_bert.tasks.problem import Problem
from mtf_bert.tasks.registry import kind_of_head
from mtf_bert.tasks.unit_scores import OfSample, ScorePairs, UnitScores, by_example
from mtf_bert.tokenization.tokenizer import LostText, Row, Tokenizer

T = TypeVar("T")
_MOST_AT_ONCE = 4096


def pieces(count: int) -> list[range]:
    """Cuts a long job evenly, since a short last piece would need graphs of its own."""
    parts = math.ceil(count / _MOST_AT_ONCE)
    return [range(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def with_progress(values: Iterable[T], count: int, doing: str) -> Iterator[T]:
    with progress_bar(doing, count, leave=False, delay=2) as bar:
        for value in values:
            yield value
            bar.update()


def _size(problem: Problem, prefix: str, unit: str) -> str:
    examples = problem.evaluations[prefix]
    size = kind_of_head(problem.head).training.counted(examples) if problem.head else f"{len(examples):,}"
    return f"{size} {unit}" if size[-1].isdigit() else size


def _metrics_of_sample(task: Task, outputs: Sequence[Outputs], owners: Sequence[int]) -> OfSample:
    """`owners` has the number of each row's example."""
    kept, rows, examples = stacked(outputs), np.arange(len(outputs)), np.array(owners)

    def of(drawn: np.ndarray) -> Any:
        taken = rows.repeat(np.bincount(drawn, minlength=len(drawn))[examples])
        return task.metrics({name: values[taken] for name, values in kept.items()})

    return of


def _require_features(task: Task, rows: Sequence[Sequence[Row]], first: int) -> None:
    """To predict, zeros stand for a missing label. Here they would give a wrong score."""
    for number, own in enumerate(rows, first + 1):
        if missing := [name for name in task.features() for row in own if name not in row]:
            raise UserError(f"example {number} has no {quote(missing[0])}, which the task needs to score it. Add it.")


@dataclass
class ModelScorer:
    task: Task
    tokenizer: Tokenizer
    compute: Callable[[Task, Sequence[Row], int], Iterable[tuple[int, Outputs]]]
    """An engine's `outputs`."""
    predict: Callable[[Task, Sequence[Any]], list[Any]]
    watch: Callable[[Any, Any], None] | None = None
    """Is shown each example and its prediction."""

    def score(self, problem: Problem) -> Evaluation:
        sets, notes = {}, list[str]()
        for prefix, examples in problem.evaluations.items():
            sets[prefix], notes = self._score_set(examples, problem.order_in_source)
        size = "; ".join(_size(problem, prefix, each.unit) for prefix, each in sets.items())
        return Evaluation(sets, Scored.of(problem), size, notes)

    def _score_set(self, examples: Sequence[Any], order: Sequence[int]) -> tuple[UnitScores, list[str]]:
        task, kept = self.task, list[tuple[int, Outputs]]()
        breakdown = task.breakdown(examples) if isinstance(task, HeadTask) else None
        verdicts: list[Any] = [None] * len(examples)
        for number, prediction in with_progress(self._predictions(examples, order, kept), len(examples), "evaluating"):
            verdicts[number] = task.verdict(examples[number], prediction)
            if breakdown:
                breakdown.add_for_sampling(number, prediction)
            if self.watch:
                self.watch(examples[number], prediction)
        if isinstance(task, HeadTask):
            scores = task.unit_scores(examples, verdicts)
        else:
            scores = by_example(task, examples, verdicts)
        if kept:
            owners, outputs = zip(*kept, strict=True)
            scores = scores.with_more(_metrics_of_sample(task, outputs, owners))
        if not breakdown:
            return scores, []
        scores = replace(scores.with_more(breakdown.of_sample()), fixed=breakdown.scores())
        return scores, [f"eval_f1 is {breakdown.f1_meaning}."]

    def _predictions(
        self, examples: Sequence[Any], order: Sequence[int], kept: list[tuple[int, Outputs]]
    ) -> Iterator[tuple[int, Any]]:
        """Yields each example's number and prediction. `kept` gets what the task's `metrics` reads of each row."""
        task, lost = self.task, LostText()
        ready = task.after_first_pass(examples, self.predict)

        def computed(rows: Sequence[Sequence[Row]], piece: range) -> Iterator[tuple[int, Outputs]]:
            owners, found = [number for number, own in zip(piece, rows, strict=True) for _ in own], {}
            for row, outputs in self.compute(task, [x for own in rows for x in own], self.tokenizer.max_seq_length):
                if order and isinstance(task, HeadTask):
                    outputs = task.reordered(outputs, order)
                if names := outputs.keys() & (outputs if task.metric_outputs is None else task.metric_outputs):
                    found[row] = {name: outputs[name] for name in names}
                yield row, outputs
            kept.extend((owners[row], found[row]) for row in sorted(found))

        for piece in pieces(len(ready)):
            some = [ready[number] for number in piece]
            rows = [task.encode(example, self.tokenizer) for example in some]
            if not isinstance(task, HeadTask):
                _require_features(task, rows, piece.start)
            lost.add(rows, self.tokenizer)
            yield from ((piece[n], each) for n, each in decoded(task, some, rows, computed(rows, piece)))
        lost.warn("to evaluate", "Raise --max_seq_length")


def reranked(search: Evaluation, score_pairs: ScorePairs, top: int) -> Evaluation:
    """Returns the scores of a search, once a reranker has ordered the `top` results of each query."""
    sets = {prefix: each.reranked(score_pairs, top) for prefix, each in search.sets.items() if each.reranked}
    return Evaluation(sets, search.scored, search.size)
