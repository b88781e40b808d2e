"""Checks labels that were matched to a model's outputs by position, against what the model predicts."""

from typing import Any

import numpy as np

from mtf_bert.config.heads import Head
from mtf_bert.messages import UserError, printable, quote, warn
from mtf_bert.tasks.registry import kind_of_head

_MOST_LABELS = 2000  # the matching takes cubic time


class LabelOrder:
    """A wrong order shows as another one that fits the predictions better than chance explains."""

    def __init__(self, source_name: str, head: Head, is_guess: bool) -> None:
        """A guess is refused. An order that the user gave, or the names' own numbers, draws only a warning."""
        self._source_name, self._head, self._is_guess = source_name, head, is_guess
        self._rules, self._places = kind_of_head(head).evaluation, {x: n for n, x in enumerate(head.labels)}
        self._counts = np.zeros((min(len(head.labels), _MOST_LABELS),) * 2, np.int64)

    def add(self, example: Any, prediction: Any) -> None:
        for pair in self._rules.label_pairs(example, prediction, self._head):
            if max(places := tuple(map(self._places.__getitem__, pair))) < _MOST_LABELS:
                self._counts[places] += 1

    def check(self) -> None:
        from scipy.optimize import linear_sum_assignment

        counts, labels = self._counts, self._head.labels
        truths, outputs = linear_sum_assignment(counts + 0.5 / len(counts) * np.eye(len(counts)), maximize=True)
        moved = truths[truths != outputs]
        gained, lost = counts[moved, outputs[moved]].sum(), counts[moved, moved].sum()
        if gained - lost <= 2 * np.sqrt(gained + lost):  # a sign test
            return
        worst, right = moved[counts[moved, outputs[moved]].argmax()], counts.trace()
        cause = (
            f"the data's labels were matched by position to those of {self._source_name} "
            f"({printable(', '.join(labels), 300)}), and seem to be in another order. {right:,} predictions are right, "
            f"and {right + gained - lost:,} would be: what was read as {quote(labels[worst])} is often predicted as "
            f"{quote(labels[outputs[worst]])}."
        )
        fix = "--labels takes the model's names in the order of the data's numbers, or the data's names in the model's."
        if self._is_guess:
            raise UserError(f"{cause}\nSay which order is right: {fix}")
        warn(f"{cause} Check the order: {fix}")
