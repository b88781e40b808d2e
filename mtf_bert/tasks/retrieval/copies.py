"""Treats texts with the same tokens as one, so that no copy of a positive counts as a negative."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from mtf_bert.tasks.retrieval.examples import Group, Ranking
from mtf_bert.text.retrieval import SearchText, has_id_of_file
from mtf_bert.text.spellings import first_spellings
from mtf_bert.tokenization.tokenizer import Tokenizer

_Spelling = Callable[[Any], Any]


def _groups(groups: Sequence[Group], first: _Spelling) -> list[Group]:
    answers = {(first(each.query), first(each.passages[0])) for each in groups}
    numbers: dict[str | None, int] = {None: 0}
    found = []
    for each in groups:
        negatives = [text for text in each.passages[1:] if (first(each.query), first(text)) not in answers]
        passages = (each.passages[0], *negatives, *[None] * (len(each.passages) - 1 - len(negatives)))
        own = tuple(numbers.setdefault(first(text), len(numbers)) for text in (each.query, *passages))
        found.append(replace(each, passages=passages, numbers=own))
    return found


def _rankings(rankings: Sequence[Ranking], first: _Spelling) -> list[Ranking]:
    answers = {(first(each.query), first(text)) for each in rankings for text in each.passages[: each.positives]}
    found = []
    for each in rankings:
        positives, others = each.passages[: each.positives], each.passages[each.positives :]
        negatives = [text for text in others if (first(each.query), first(text)) not in answers]
        found.append(replace(each, passages=(*positives, *negatives)))
    return found


def _search(texts: Sequence[SearchText], first: _Spelling) -> list[SearchText]:
    documents: dict[str, SearchText] = {}
    ids = {x.id: documents.setdefault(first(x.text), x).id or "" for x in texts if x.role == "document"}
    relevant: dict[str, dict[str, float]] = {}
    for query in (each for each in texts if each.role == "query"):
        relevant.setdefault(first(query.text), {}).update({ids[x]: gain for x, gain in (query.relevant or {}).items()})
    return [*(SearchText(text, "query", relevant=own) for text, own in relevant.items()), *documents.values()]


def without_copies(examples: Sequence[Any], tokenizer: Tokenizer) -> Sequence[Any]:
    """Takes prepared examples. Scored pairs stay as they are, and so does a corpus, whose judgements go by id."""
    if not examples or getattr(examples[0], "score", None) is not None:
        return examples
    if isinstance(examples[0], SearchText):
        texts = [] if has_id_of_file(examples[-1]) else [each.text for each in examples]
    else:
        texts = [text for each in examples for text in (each.query, *each.passages) if text is not None]
    if not (copies := first_spellings(texts, lambda text: tuple(tokenizer.tokenize(text).ids))):
        return examples

    def first(text: Any) -> Any:
        return copies.get(text, text)

    if isinstance(examples[0], SearchText):
        return _search(examples, first)
    return _groups(examples, first) if isinstance(examples[0], Group) else _rankings(examples, first)
