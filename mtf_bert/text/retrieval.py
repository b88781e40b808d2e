"""The data that search models learn from and are scored on."""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mtf_bert.messages import UserError, quote
from mtf_bert.text.cells import NUMBER

MOST_NEGATIVES = 256
DOCUMENT_TEXTS = ("text", "contents", "passage", "document", "content", "body")
"""The usual names of a corpus's column of texts."""
_OWN_ID = "\0passage "  # no file's id starts so
_TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}


@dataclass(frozen=True)
class Triplet:
    """A query, a passage that answers it, and any number that do not."""

    anchor: str
    positive: str
    negatives: tuple[str, ...] = ()
    place: str = field(default="", compare=False, repr=False)
    """The row of a table that it came from."""


@dataclass(frozen=True)
class SearchText:
    """A text to embed. Its `role` chooses its prompt."""

    text: str
    role: str | None = None
    id: str | None = None
    relevant: Mapping[str, float] | None = None
    """For a query: the gain of each relevant document, by its id."""
    score: float | None = None
    """For the first text of a scored pair. The second comes next."""


def score_in(cell: Any, place: str, other_fix: str = "") -> float:
    text = "" if cell is None else unicodedata.normalize("NFKC", str(cell)).strip().replace("\N{MINUS SIGN}", "-")
    text = _TRUTHS.get(text.lower(), text)
    if not (NUMBER.fullmatch(text) and math.isfinite(number := float(text.replace(",", ".")))):
        raise UserError(
            f"{place} has {quote(cell) if text else 'nothing'} for a score. "
            f"Give a number, higher for texts that are more alike{other_fix}."
        )
    return number


def relevant_passages(triplets: Sequence[Triplet]) -> dict[str, dict[str, None]]:
    """Returns each anchor's positives, in their order."""
    found: dict[str, dict[str, None]] = {}
    for each in triplets:
        found.setdefault(each.anchor, {})[each.positive] = None
    return found


def passages_in(triplets: Sequence[Triplet]) -> list[str]:
    return list(dict.fromkeys(text for each in triplets for text in (each.positive, *each.negatives)))


def has_id_of_file(document: SearchText) -> bool:
    return not (document.id or "").startswith(_OWN_ID)


def as_search(triplets: Sequence[Triplet]) -> list[SearchText]:
    """Returns each anchor once as a query, and each passage once as a document."""
    ids = {text: f"{_OWN_ID}{number}" for number, text in enumerate(passages_in(triplets), 1)}
    queries = (
        SearchText(anchor, "query", relevant={ids[text]: 1.0 for text in positives})
        for anchor, positives in relevant_passages(triplets).items()
    )
    return [*queries, *(SearchText(text, "document", number) for text, number in ids.items())]
