"""Turns `--class_weights` into a weight for each of a head's labels, and weighs a loss by them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from mtf_bert.graph.loss import Loss
from mtf_bert.messages import UserError, printable, quote, say, suggest
from mtf_bert.tasks.problem import Problem
from mtf_bert.text.labelled import without_zero_fraction

if TYPE_CHECKING:
    from mtf_bert.compat import mtf
    from mtf_bert.graph.context import Context

_LEAST, _MOST, _MOST_SHOWN = 1e-6, 1e6, 8
_FORMS = "--class_weights takes `balanced`, a number for each label, or pairs such as"


def balanced(counts: np.ndarray) -> np.ndarray:
    """Returns the weights with which every class counts as much in total, as scikit-learn's do."""
    return counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)


def _number(text: str, labels: Sequence[str]) -> float:
    try:
        number = float(text)
    except ValueError:
        raise UserError(f"{_FORMS} {quote(labels[-1] + '=5')}, and not {quote(text)}.") from None
    if not _LEAST <= number <= _MOST:
        raise UserError(f"--class_weights must be from {_LEAST:f} to {_MOST:,.0f}, unlike {quote(text)}.")
    return number


def _key(label: str) -> str:
    """A list of settings is split at its commas, and loses the spaces around them."""
    return without_zero_fraction(",".join(part.strip() for part in label.casefold().split(",")))


def given_weights(asked: Sequence[str], labels: Sequence[str]) -> list[float]:
    """Reads a number for each label in order, or `label=weight` for some. The other labels then get 1."""
    if "=" not in asked[-1]:
        weights = [_number(each, labels) for each in asked]
        if len(weights) != len(labels):
            raise UserError(
                f"--class_weights gives {len(weights)} for {len(labels):,} labels "
                f"({printable(', '.join(labels[:20]), 300)}). "
                f"Give one for each, or name some, as in {quote(labels[-1] + '=5')}."
            )
        return weights
    places, named = {_key(label): place for place, label in enumerate(labels)}, dict[int, float]()
    for name, weight in re.findall(r"(.*?)=([^,=]*)(?:,|$)", ",".join(asked)):
        if (place := places.get(_key(name))) is None:
            raise UserError(
                f"--class_weights names {quote(name)}, which is no label.{suggest(name, labels)} "
                f"Labels: {printable(', '.join(labels[:20]), 300)}."
            )
        if place in named:
            raise UserError(f"--class_weights names {quote(name)} twice. Give it one weight.")
        named[place] = _number(weight, labels)
    return [named.get(place, 1.0) for place in range(len(labels))]


def balanced_weights(problem: Problem) -> np.ndarray | None:
    """Returns `balanced` for the prepared training examples, or None if the head has no classes.

    For several labels a text, a label's weight is that of its presence against its absence.
    """
    assert problem.head
    kind, labels, train = problem.head.kind, problem.head.labels, problem.train
    if kind in ("classification", "multilabel"):  # a student's examples may have no labels
        train = [each for each in train if each.label is not None]
    if not train:
        return None
    if kind == "classification":
        return balanced(np.bincount([each.label for each in train], minlength=len(labels)))
    if kind == "tagging":
        tags = Counter(tag for each in train for tag in each.tags)
        return balanced(np.array([tags[tag] for tag in labels]))
    if kind == "multilabel":
        counts = np.bincount([number - 1 for each in train for number in each.label], minlength=len(labels))
        return np.maximum(len(train) - counts, 1) / np.maximum(counts, 1)
    return None


def with_class_weights(problem: Problem) -> Problem:
    """Returns the problem with a number for each label as its `class_weights`, if it trains with any."""
    assert problem.head
    asked, labels = problem.settings.class_weights, problem.head.labels
    if not (asked and problem.train) or (even := balanced_weights(problem)) is None:
        return problem
    weights = even.tolist() if [each.lower() for each in asked] == ["balanced"] else given_weights(asked, labels)
    shown = [f"{printable(label)} {weight:.3g}" for label, weight in zip(labels[:_MOST_SHOWN], weights, strict=False)]
    say(f"Class weights of {problem.name}: {', '.join(shown)}{', ...' if labels[_MOST_SHOWN:] else '.'}")
    return replace(problem, settings=replace(problem.settings, class_weights=tuple(weights)))


def as_tensor(weights: Sequence[float], mesh: mtf.Mesh, labels: mtf.Dimension) -> mtf.Tensor:
    from mtf_bert.compat import mtf, tf

    return mtf.import_tf_tensor(mesh, tf.constant(list(weights), tf.float32), [labels])


def weights_of(truth: mtf.Tensor, weights: Sequence[float], labels: mtf.Dimension) -> mtf.Tensor:
    """Returns the weight of each true class."""
    from mtf_bert.compat import mtf

    return mtf.reduce_sum(mtf.one_hot(truth, labels) * as_tensor(weights, truth.mesh, labels), reduced_dim=labels)


def weighted(losses: mtf.Tensor, weights: mtf.Tensor, counted: mtf.Tensor, context: Context) -> mtf.Tensor:
    """Returns the losses times their class `weights`, and tells clipping of those. `counted` is 0 for padding."""
    from mtf_bert.compat import mtf

    context.squared_loss_weights.append(Loss.of(mtf.square(weights), mtf.broadcast(counted, weights.shape)))
    return losses * weights
