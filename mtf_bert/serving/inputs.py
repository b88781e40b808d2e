"""What callers may pass to an `Encoder`, as the examples that its tasks take."""

from collections.abc import Mapping, Sequence
from typing import Any

from mtf_bert.messages import UserError, quote, warn
from mtf_bert.text.conll import Sentence
from mtf_bert.text.coref.document import Document
from mtf_bert.text.coref.plain import plain_document
from mtf_bert.text.labelled import LabelledText
from mtf_bert.text.squad import Question


def as_list(inputs: Any) -> list[Any]:
    if isinstance(inputs, tuple) and len(inputs) == 2 and all(isinstance(each, str) for each in inputs):
        warn("a tuple of two texts is taken as two inputs. For one pair, put it in a list: [(first, second)].")
    return [inputs] if isinstance(inputs, str | Mapping | Document) else list(inputs)


def as_texts(value: Any, keys: tuple[str, str] = ("text", "text_pair")) -> tuple[str, str | None]:
    parts = (
        [value.get(key) for key in keys]
        if isinstance(value, Mapping)
        else [value, None]
        if isinstance(value, str)
        else value
    )
    if not (
        isinstance(parts, Sequence)
        and len(parts) == 2
        and isinstance(parts[0], str)
        and isinstance(parts[1], str | None)
    ):
        raise UserError(f"each input must be a text, a pair of texts, or a dict with '{keys[0]}'; not {quote(value)}.")
    return parts[0], parts[1]


def _document(value: Any, number: int) -> Document:
    if isinstance(value, Document):
        return value
    text, pair = as_texts(value)
    if pair is not None:
        raise UserError(f"input {number + 1} is a pair of texts, and coreference takes one. Join them.")
    return plain_document(text, str(number + 1))


def as_example(kind: str, value: Any, number: int) -> Any:
    if kind == "coreference":
        return _document(value, number)
    if isinstance(value, Question | Sentence | LabelledText):
        return value
    if kind == "tagging":
        is_words = isinstance(value, list | tuple) and all(isinstance(word, str) for word in value)
        return Sentence(tuple(value)) if is_words else as_texts(value)[0]
    if kind != "squad":
        return LabelledText(*as_texts(value))
    question, context = as_texts(value, ("question", "context"))
    if context is None:
        raise UserError(f"input {number + 1} has no context. Give a question and a context.")
    return Question(str(value.get("id", number) if isinstance(value, Mapping) else number), question, context)
