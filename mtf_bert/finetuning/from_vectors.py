"""A classifier that starts as logistic regression on an embedding model's vectors, and is then fine-tuned.

A random head needs many examples, and its first gradients spoil what the encoder knows (Kumar et al., 2022).
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mtf_bert.config.embedder import NORMALIZE, Embedder, VectorLayer
from mtf_bert.config.heads import Head, head_modules
from mtf_bert.families.stored import Stored
from mtf_bert.messages import UserError, say
from mtf_bert.run_setup.request import Request
from mtf_bert.tasks.problem import Problem
from mtf_bert.weights.source import Source

FEWEST_STEPS, _HIGHEST_RATE = 30, 5e-5
MOST_EXAMPLES_A_LABEL, MOST_EXAMPLES = 64, 4096
_INVERSE_PENALTY = 10.0  # scikit-learn's C


def _lack(run: Request[Any], source: Source | None, problems: Sequence[Problem]) -> str:
    """Returns what the run would need for such a head, if anything."""
    head = problems[0].head
    if not (source and source.embedder):
        return "an embedding model in --init_checkpoint"
    if problems[1:] or not head or head.kind not in ("classification", "multilabel") or head.is_pair:
        return "one task that gives labels to single texts"
    if problems[0].head_in_source or not problems[0].train:
        return "a new head to train"
    if head.windowed or run.settings.lora:
        return "a run without --long_texts windows or --lora_rank"
    return ""


def with_vector_head(run: Request[Any], source: Source | None, problems: list[Problem]) -> list[Problem]:
    """Returns the problems, with a head over the source's vectors if that is asked for or the examples are few."""
    asked, problem = run.settings.from_vectors, problems[0]
    if asked is False and not run.saved_step and any(each.head and each.head.modules for each in problems):
        raise UserError(
            "--nofrom_vectors can't change the head that the source already has. "
            "Start from the embedding model that it was trained from, or leave the flag out."
        )
    if run.saved_step or asked is False:
        return problems
    if lack := _lack(run, source, problems):
        if asked:
            raise UserError(f"--from_vectors has no effect here: it needs {lack}. Leave it out.")
        return problems
    assert source and source.embedder and problem.head
    embedder, labels = source.embedder, problem.head.labels
    if not asked and len(problem.train) > min(MOST_EXAMPLES_A_LABEL * len(labels), MOST_EXAMPLES):
        return problems
    say(
        "The classifier starts as logistic regression on the model's vectors, which suits few examples. "
        "For a head that `transformers` has too, pass --nofrom_vectors."
    )
    modules = Embedder(
        embedder.pooling, (*embedder.inner_layers.values(), NORMALIZE, VectorLayer("dense", len(labels)))
    )
    head = replace(problem.head, modules=modules)
    if embedder.prompt():
        head = replace(head, prompts=embedder.prompts, default_prompt_name=embedder.default_prompt_name)
    return [replace(problem, head=head)]


def starts_from_vectors(problems: Sequence[Problem]) -> bool:
    problem = problems[0]
    return bool(problem.head and problem.head.modules and problem.train and not problem.head_in_source)


def learning_rate(settings: Any) -> float:
    """Returns fine-tuning's usual rate, or less: the head starts close to where it will end."""
    return min(settings.learning_rate, _HIGHEST_RATE * settings.rate_factor)


def without_classifier(head: Head) -> Head:
    """Returns the head whose outputs are the vectors, before they are normalized."""
    assert head.modules
    return replace(head, modules=replace(head.modules, layers=head.modules.layers[:-1]))


def with_embedders_layers(source: Source, problem: Problem) -> Source:
    """Returns the source with the weights of its own layers after pooling, if it has any, in the head's scope."""
    assert source.embedder and problem.head
    old, new = source.embedder.scope, (head_modules(problem.name, problem.head) or source.embedder).scope

    def tensors() -> Mapping[str, Stored]:
        stored = source.tensors()
        return {new + name.removeprefix(old) if name.startswith(f"{old}/") else name: x for name, x in stored.items()}

    return replace(source, tensors=tensors)


def _regression(vectors: np.ndarray, truth: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """Returns each of `count` classes' weights, and then its bias. A class with no example is unlikely."""
    from sklearn.linear_model import LogisticRegression

    found, classes = np.zeros((count, vectors.shape[1] + 1)), np.unique(truth[weights > 0])
    found[np.setdiff1d(np.arange(count), classes), -1] = -np.log(2 * len(truth))
    if len(classes) > 1:
        # Solved exactly, it does not magnify the last bits in which layouts differ.
        model = LogisticRegression(C=_INVERSE_PENALTY, solver="newton-cg", tol=1e-9)
        model.fit(vectors[weights > 0], truth[weights > 0], weights[weights > 0])
        fitted = np.column_stack([model.coef_, model.intercept_])
        found[classes] = np.concatenate([-fitted, fitted]) / 2 if len(classes) == 2 else fitted
    return found


def fitted_layer(problem: Problem, vectors: np.ndarray) -> np.ndarray:
    """Returns the dense layer's kernel, with its bias as the last row."""
    assert problem.head
    count, truth = len(problem.head.labels), [example.label for example in problem.train]
    class_weights = np.array(problem.settings.class_weights or [1.0] * count, float)
    if problem.head.kind == "classification":
        return _regression(vectors, np.array(truth), class_weights[truth], count).T
    columns = []
    for number in range(count):
        is_present = np.array([number + 1 in labels for labels in truth], int)
        absent, present = _regression(vectors, is_present, np.where(is_present, class_weights[number], 1.0), 2)
        columns.append(present - absent)
    return np.column_stack(columns)


def with_layer(source: Source, problem: Problem, layer: np.ndarray) -> Source:
    assert problem.head
    modules = head_modules(problem.name, problem.head)
    assert modules
    scope, layer = list(modules.inner_layers)[-1], layer.astype(np.float32)
    own = {f"{scope}/{name}": Stored(x.shape, x.copy) for name, x in (("kernel", layer[:-1]), ("bias", layer[-1]))}
    return replace(source, tensors=lambda: {**source.tensors(), **own})
