"""Classifies texts by the names of labels alone, with an entailment model or an embedding model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mtf_bert.config.heads import Head
from mtf_bert.graph.task import Outputs
from mtf_bert.messages import UserError, quote
from mtf_bert.tasks.head_task import probabilities
from mtf_bert.tasks.inspection import HeadLogits
from mtf_bert.tokenization.tokenizer import Row, Tokenizer
from mtf_bert.weights.source import Source

_HYPOTHESIS = "This example is {}."
COSINE_SCALE = 20.0
"""Turns cosines into logits, as the usual loss of embedding models does."""


def _place(head: Head, start: str) -> int | None:
    return next((place for place, label in enumerate(head.labels) if label.lower().startswith(start)), None)


def _entailment_head(source: Source, asked: str | None) -> str | None:
    """Returns the head's name, or None for an embedding model."""
    heads = dict([source.head(asked)]) if asked else source.heads
    names = [name for name, x in heads.items() if x.kind == "classification" and _place(x, "entail") is not None]
    if names[1:]:
        raise UserError(f"choose one of the entailment heads of {source.name} with --head: {', '.join(names)}.")
    if not (names or any(head.embedder for head in heads.values()) or (source.embedder and not asked)):
        raise UserError(
            source.embedder_fault
            or f"{source.name} can't classify by the names of labels: it is no embedding model, and has no label "
            "'entailment'.\nUse one such as cross-encoder/nli-deberta-v3-xsmall or "
            "sentence-transformers/all-MiniLM-L6-v2."
        )
    return names[0] if names else None


@dataclass(frozen=True)
class Candidates:
    labels: tuple[str, ...]
    hypotheses: tuple[str, ...]
    """The text that stands for each label."""
    is_multi_label: bool
    head_name: str | None
    """The entailment head, or None to compare embeddings."""

    @classmethod
    def of(cls, source: Source, labels: Any, template: str | None, multi_label: bool, head: str | None) -> "Candidates":
        labels = map(str.strip, labels.split(",")) if isinstance(labels, str) else labels
        labels = tuple(labels) if isinstance(labels, Iterable) else ()
        if not (labels and all(isinstance(label, str) and label.strip() for label in labels)):
            raise UserError("give the labels as words, such as sports,politics. None may be empty.")
        if repeated := next((label for label in labels if labels.count(label) > 1), None):
            raise UserError(f"the label {quote(repeated)} is given twice. Give each once.")
        if template is not None and "{}" not in str(template):
            raise UserError(f"hypothesis_template is {quote(template)}. Put {{}} where the label goes: {_HYPOTHESIS}")
        name = _entailment_head(source, head)
        if not name and (multi_label or len(labels) == 1):
            raise UserError(
                "an embedding model can say only which of several labels is nearest. "
                "To judge each label by itself, use an entailment model."
            )
        template = template or (_HYPOTHESIS if name else "{}")
        return cls(labels, tuple(template.replace("{}", label) for label in labels), multi_label, name)

    def prediction(self, chances: np.ndarray) -> dict[str, Any]:
        """Returns what a trained classifier with these labels would."""
        named = dict(zip(self.labels, chances.tolist(), strict=True))
        if self.is_multi_label:
            return {"labels": [label for label in named if named[label] > 0.5], "probabilities": named}
        return {"label": self.labels[chances.argmax()], "score": float(chances.max()), "probabilities": named}


class Entailment(HeadLogits):
    """A text has a row for each label, with that label's hypothesis. Only the text is ever cut short."""

    def __init__(self, head: Head, candidates: Candidates, tokenizer: Tokenizer) -> None:
        super().__init__(candidates.head_name or "", head)
        self._candidates, self._hypotheses = candidates, [tokenizer.tokenize(x).ids for x in candidates.hypotheses]
        if max(map(len, self._hypotheses)) >= tokenizer.room(2):
            raise UserError("a label's hypothesis leaves no room for the text. Shorten it, or raise max_seq_length.")

    def encode(self, example: str, tokenizer: Tokenizer) -> list[Row]:
        ids, keeps_end = tokenizer.tokenize(example).ids, tokenizer.vocabulary.options.truncation_side == "left"
        is_cut, rows = len(ids) + max(map(len, self._hypotheses)) > tokenizer.room(2), []
        for hypothesis in self._hypotheses:
            room = tokenizer.room(2) - len(hypothesis)
            rows.append(tokenizer.join(ids[-room:] if keeps_end else ids[:room], hypothesis) | {"_is_cut": is_cut})
        return rows

    def decode(self, example: str, rows: Sequence[Row], outputs: Outputs) -> dict[str, Any]:
        logits, entails = outputs["logits"], _place(self.head, "entail")
        if len(rows) > 1 and not self._candidates.is_multi_label:
            return self._candidates.prediction(probabilities(logits[:, entails]))
        assert entails is not None
        contradicts = _place(self.head, "contradict")
        if contradicts is None:
            contradicts = 0 if entails else -1
        return self._candidates.prediction(probabilities(logits[:, [contradicts, entails]])[:, 1])
