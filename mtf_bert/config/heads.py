"""What a fine-tuned head predicts. It is stored with runs and exports."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mtf_bert.config.embedder import Embedder
from mtf_bert.config.variable_names import head_scope

TEXT_KINDS = ("classification", "multilabel", "regression")


@dataclass(frozen=True)
class Head:
    kind: str
    """One of the `head_kinds` of a kind of task."""
    labels: tuple[str, ...]
    """The name of each output. A head that is more than one dense layer has none."""
    null_threshold: float | None = None
    """For a head that may decline to answer: the null odds above which it does."""
    windowed: bool = False
    """For a head over whole texts: whether a long one is read in windows, or cut short."""
    is_pair: bool | None = None
    """Whether it was trained on pairs of texts, where that is known."""
    has_singletons: bool | None = None
    """For a head that links mentions: whether its training data marks entities that are mentioned once."""
    embedder: Embedder | None = None
    """For a head that gives each text a vector."""
    threshold: float | None = None
    """The probability above which the second of two classes, or each of several labels, is predicted."""
    modules: Embedder | None = None
    """For a head over whole texts: the pooling and the layers that stand in place of the pooler and one dense layer."""
    prompts: Mapping[str, str] = field(default_factory=dict, hash=False)
    """A cross-encoder's prompts. The default one goes before the first text."""
    default_prompt_name: str | None = None
    activation: str = "linear"
    """What turns a cross-encoder's logits into its scores: linear, sigmoid, tanh or softmax."""
    whole_words: tuple[str, ...] | None = ()
    """For a tagger: what stays one word in raw text. None if it was trained elsewhere, and reads a text as a whole."""

    def prompted(self, text: str) -> str:
        return self.prompts.get(self.default_prompt_name or "", "") + text

    def scores(self, logits: np.ndarray) -> np.ndarray:
        if self.activation == "sigmoid":
            return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))
        if self.activation == "softmax":
            return np.exp(logits - np.logaddexp.reduce(logits, -1, keepdims=True))
        return np.tanh(logits) if self.activation == "tanh" else logits

    @property
    def can_have_threshold(self) -> bool:
        return self.kind == "multilabel" or (self.kind == "classification" and len(self.labels) == 2)


def head_modules(name: str, head: Head) -> Embedder | None:
    """Returns a head's `modules`, with their weights in its scope."""
    return replace(head.modules, scope=head_scope(name)) if head.modules else None


def heads_to_json(heads: Mapping[str, Head]) -> dict[str, Any]:
    def described(head: Head) -> dict[str, Any]:
        return {key: x.to_json() if isinstance(x, Embedder) else x for key, x in vars(head).items()}

    return {name: described(head) for name, head in heads.items()}


def dense_heads(heads: Mapping[str, Head]) -> dict[str, Head]:
    """Returns the heads that end in one dense layer, which other formats can hold."""
    return {name: head for name, head in heads.items() if head.labels}


def heads_from_json(described: Mapping[str, Any]) -> dict[str, Head]:
    def field_of(key: str, value: Any) -> Any:
        if value and key in ("embedder", "modules"):
            return Embedder.from_json(value)
        return tuple(value) if isinstance(value, list) else value

    return {name: Head(**{key: field_of(key, x) for key, x in keys.items()}) for name, keys in described.items()}
