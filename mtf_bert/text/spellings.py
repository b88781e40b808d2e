"""Finds the texts that differ only in ways that a model does not see, such as a trailing space."""

import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable


def _letters(text: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKD", text.casefold()))


def first_spellings(texts: Iterable[str], tokens_of: Callable[[str], Hashable]) -> dict[str, str]:
    """Maps each text that has the tokens of an earlier one to that one. Spacing never counts.

    Only texts with the same letters are tokenized, which are few.
    """
    alike: dict[int, list[str]] = {}
    for text in dict.fromkeys(texts):
        alike.setdefault(hash(_letters(text)), []).append(text)
    found = {}
    for group in (each for each in alike.values() if len(each) > 1):
        first: dict[Hashable, str] = {}
        for text in group:
            if (earlier := first.setdefault(tokens_of(" ".join(text.split())), text)) != text:
                found[text] = earlier
    return found
