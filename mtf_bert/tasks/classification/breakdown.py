"""Evaluations by class, for one label a text and for several."""

import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from mtf_bert.config.heads import Head
from mtf_bert.messages import quote
from mtf_bert.tasks.breakdown import MOST_DRAWN, Breakdown, Confusion, confusion_of
from mtf_bert.tasks.classification.ranking import Ranking, mean_auc
from mtf_bert.tasks.unit_scores import OfSample
from mtf_bert.text.labelled import LabelledText

_MOST_LISTED = 20


class _TextBreakdown(Breakdown):
    def __init__(self, head: Head, examples: Sequence[LabelledText]) -> None:
        super().__init__(head.labels)
        self._threshold, self._examples = head.threshold, examples
        self._numbers = {name: number for number, name in enumerate(head.labels)}
        self._ranking, self._in_order = Ranking(len(examples), len(head.labels)), operator.itemgetter(*head.labels)
        self._has_pairs = any(each.pair is not None for each in examples)
        texts = ("text", "text_pair") if self._has_pairs else ("text",)
        self.mistake_columns = ("label", "predicted", *texts, "place")

    def _count(self, number: int, prediction: Any, truth: list[int], found: list[int]) -> None:
        probabilities = np.array(self._in_order(prediction["probabilities"]), ndmin=1)
        self._ranking.add(number, probabilities, truth)
        missed, extra = list(set(truth).difference(found)), list(set(found).difference(truth))
        self.real[truth] += 1
        self.found[found] += 1
        self.right[list(set(truth).difference(missed))] += 1
        if missed or extra:
            example = self._examples[number]
            confidence = prediction.get("score", np.append(probabilities[extra], 1 - probabilities[missed]).max())
            texts = [example.text, example.pair or ""] if self._has_pairs else [example.text]
            texts.append(example.place.rstrip(","))
            self.note_mistake(float(confidence), number, self._listed(truth), self._listed(found), *texts)

    def _listed(self, numbers: list[int]) -> str:
        return "; ".join(
            [*(self.names[each] for each in numbers[:_MOST_LISTED]), *["..."][: len(numbers) > _MOST_LISTED]]
        )

    def scores(self) -> dict[str, float]:
        auc = mean_auc(self._ranking.standings(), np.ones(len(self._examples)))
        return super().scores() | auc | ({"eval_threshold": self._threshold} if self._threshold else {})

    def of_sample(self) -> OfSample:
        of_counts, standings = super().of_sample(), list(self._ranking.standings())
        return lambda drawn: {**of_counts(drawn), **mean_auc(standings, np.bincount(drawn, minlength=len(drawn)))}


class ClassBreakdown(_TextBreakdown):
    def __init__(self, head: Head, examples: Sequence[LabelledText]) -> None:
        super().__init__(head, examples)
        self._pairs = Counter[tuple[int, int]]()
        self.f1_meaning = "the mean over classes" if head.labels[2:] else f"that of the class {quote(head.labels[-1])}"

    def add(self, number: int, prediction: Any) -> None:
        truth, found = self._examples[number].label, self._numbers[prediction["label"]]
        self._pairs[truth, found] += 1
        self._count(number, prediction, [truth], [found])

    def confusion(self) -> Confusion:
        return confusion_of(self._pairs, self.names, self.unit)

    def best_threshold(self, score: str) -> float:
        return self._ranking.best_threshold(score, 1)


class MultiLabelBreakdown(_TextBreakdown):
    f1_meaning = "pooled over labels"

    def add(self, number: int, prediction: Any) -> None:
        truth = [each - 1 for each in self._examples[number].label]
        self._count(number, prediction, truth, [self._numbers[name] for name in prediction["labels"]])

    def confusion(self) -> Confusion:
        """Each label is a decision of its own, so a row holds its two-by-two matrix."""
        missed, extra, absent = self.real - self.right, self.found - self.right, len(self._examples) - self.real
        shown = np.sort(np.argsort(-(missed + extra), kind="stable")[:MOST_DRAWN])
        counts = np.stack([self.right, missed, extra, absent - extra], 1)[shown]
        shares = counts / np.maximum(np.stack([self.real, self.real, absent, absent], 1)[shown], 1)
        columns = ("true positive", "false negative", "false positive", "true negative")
        return Confusion(counts, shares, [self.names[each] for each in shown], columns, ("label", self.unit))

    def best_threshold(self, score: str) -> float:
        return self._ranking.best_threshold(score, None)
