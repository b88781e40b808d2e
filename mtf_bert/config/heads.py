"""What a fine-tuned head predicts. It is stored with runs and exports."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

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


def heads_to_json(heads: Mapping[str, Head]) -> dict[str, Any]:
    """Other heads go without `has_singletons`, so that releases from before it can read them."""
    return {
        name: {key: value for key, value in asdict(head).items() if (key, value) != ("has_singletons", None)}
        for name, head in heads.items()
    }


def dense_heads(heads: Mapping[str, Head]) -> dict[str, Head]:
    """Returns the heads that are one dense layer, which other formats can hold."""
    return {name: head for name, head in heads.items() if head.labels}


def heads_from_json(described: Mapping[str, Any]) -> dict[str, Head]:
    return {name: Head(**head | {"labels": tuple(head["labels"])}) for name, head in described.items()}
