"""The entities that a sentence's tags mark, in any common scheme: IO, IOB, IOE, IOBES, BILOU or BMES."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mtf_bert.tasks.unit_scores import UnitScores

_MARKS = "BIESLUM"
_BEFORE = re.compile(rf"(?P<mark>[{_MARKS}])[-_](?P<type>.+)", re.IGNORECASE)
_AFTER = re.compile(rf"(?P<type>.+)[-_](?P<mark>[{_MARKS}])", re.IGNORECASE)
_ALONE = re.compile(rf"(?P<mark>[{_MARKS}])(?P<type>)", re.IGNORECASE)
OUTSIDE = ("O", "o")


class Tag(NamedTuple):
    mark: str
    """Where the word stands in its entity. It is empty for a tag that does not say."""
    type: str


@functools.lru_cache(maxsize=16)
def _scheme(names: frozenset[str]) -> Mapping[str, Tag]:
    def read_as(form: re.Pattern[str]) -> dict[str, Tag]:
        return {x: Tag(found["mark"].upper(), found["type"]) for x in names if (found := form.fullmatch(x))}

    before, after, alone = map(read_as, (_BEFORE, _AFTER, _ALONE))
    # A part-of-speech tag may be one letter, or end in one, so these two forms count only if every tag has them.
    whole = (
        each for each in (alone, after) if len(each) == len(names) and {"B", "I"} & {x.mark for x in each.values()}
    )
    marked = before if len(before) == len(names) else next(whole, before)
    return {name: marked.get(name, Tag("", name)) for name in names}


def scheme_of(names: Iterable[str]) -> Mapping[str, Tag]:
    """Says what each of a task's tags means, leaving out the one for words outside entities."""
    return _scheme(frozenset(names).difference(OUTSIDE))


def entities(tags: Sequence[str], all_tags: Iterable[str] | None = None) -> list[tuple[str, int, int]]:
    """Returns each entity's type, first word and end. As in CoNLL's scorer, an `I` that continues none starts one."""
    scheme, found, open_type = scheme_of(all_tags or tags), list[tuple[str, int, int]](), None
    for place, name in enumerate(tags):
        tag = scheme.get(name)
        if tag and tag.type == open_type and tag.mark in ("", "I", "M", "E", "L"):
            found[-1] = (tag.type, found[-1][1], place + 1)
        elif tag:
            found.append((tag.type, place, place + 1))
        open_type = tag.type if tag and tag.mark in ("", "B", "I", "M") else None
    return found


def entity_scores(
    truth: Sequence[Sequence[str]], predicted: Sequence[Sequence[str]], all_tags: Sequence[str] = ()
) -> UnitScores:
    """Scores entities, which count only if their type and both ends are right. Accuracy is by word."""
    names = frozenset(all_tags or (tag for tags in (*truth, *predicted) for tag in tags))

    def count(tags: Sequence[str], guesses: Sequence[str]) -> tuple[int, ...]:
        real, found = set(entities(tags, names)), set(entities(guesses, names))
        right_words = sum(tag == guess for tag, guess in zip(tags, guesses, strict=True))
        return len(real), len(found), len(real & found), len(tags), right_words

    counts = np.array([count(tags, guesses) for tags, guesses in zip(truth, predicted, strict=True)])

    def of(drawn: np.ndarray) -> dict[str, float]:
        real, found, right, words, right_words = counts[drawn].sum(0)
        return {
            "eval_precision": right / max(found, 1),
            "eval_recall": right / max(real, 1),
            "eval_f1": 2 * right / max(real + found, 1),
            "eval_accuracy": right_words / max(words, 1),
        }

    return UnitScores(len(counts), "sentences", of)
