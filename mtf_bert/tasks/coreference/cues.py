"""Finds the surface features of mentions. The word lists are English; other languages rely on the encoder."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mtf_bert.tasks.coreference.document import Document, Mention


def _numbered(*groups: str) -> dict[str, int]:
    return {word: number for number, group in enumerate(groups, 1) for word in group.split()}


_PRONOUNS = _numbered(
    "he him his himself",
    "she her hers herself",
    "they them their theirs themselves",
    "i me my mine myself",
    "you your yours yourself yourselves thou thee thy thine ye",
    "we us our ours ourselves",
    "it its itself",
    "here there",
)
_GENDERS = _numbered(
    "mr mr. sir lord king prince duke master monsieur man boy father son brother husband uncle gentleman lad fellow "
    "papa nephew grandfather",
    "mrs mrs. ms ms. miss lady queen princess duchess mistress madam madame woman girl mother daughter sister wife "
    "aunt maid widow mamma niece grandmother",
    "people men women children folk family",
)
_DETERMINERS = _numbered("a an some any no every another", "the", "this that these those", "his her my your our their")
_AFTER_A_HEAD = _numbered(", ( -- — ; of in on at with from for to by who whom whose which that where")
_SPEECH = _numbered(
    "said says asked cried replied answered exclaimed continued added whispered observed returned called"
)
_CLOSER_OF = {"“": '”"', '"': '”"', "``": "''", "«": "»", "‘": "’'", "'": "’'"}
_NEAR_A_QUOTE, _LONGEST_QUOTE = 4, 400

MALE, FEMALE, PLURAL = 1, 2, 3
"""The genders, where 0 is unknown. They are also the first kinds of pronoun."""
NAME, NOUN = 9, 13
"""Kinds 1 to 8 are pronouns. Names and nouns follow, each in four genders."""
KINDS, DETERMINERS = 17, 5
CONTENT_WORDS = 4


class Cues(NamedTuple):
    """Holds the surface features, as arrays with an entry for each mention. Equal texts have equal ids."""

    start: np.ndarray
    end: np.ndarray
    head: np.ndarray
    """The position of the head word."""
    sentence: np.ndarray
    text_id: np.ndarray
    head_id: np.ndarray
    kind: np.ndarray
    gender: np.ndarray
    determiner: np.ndarray
    quote: np.ndarray
    """Quotations are numbered from 1."""
    speaks: np.ndarray
    """The quotation that the mention seems to utter."""
    content_ids: np.ndarray
    """Each row has the head and the words before it, without titles and determiners, padded to CONTENT_WORDS."""

    def at(self, places: np.ndarray) -> "Cues":
        return Cues(*(each[places] for each in self))


def quotations(sentences: Sequence[Sequence[str]]) -> list[int]:
    """Returns the number of the quotation that each word is in, or 0."""
    numbers: list[int] = []
    count, opener, opened = 0, "", 0
    for sentence in sentences:
        for place, word in enumerate(sentence):
            after_a_word = place > 0 and sentence[place - 1][-1:].isalnum()
            may_be_apostrophe = word in ("'", "’") and after_a_word
            # A speech of several paragraphs opens each, and closes only the last.
            reopens = word == opener and place == 0 and len(sentence) > 1
            if opener and word in _CLOSER_OF[opener] and not (may_be_apostrophe or reopens):
                opener = ""
            elif opener and reopens:
                opened = len(numbers)
            elif opener and len(numbers) - opened > _LONGEST_QUOTE:  # a stray mark
                numbers[opened:], opener = [0] * (len(numbers) - opened), ""
            elif not opener and word in _CLOSER_OF and not may_be_apostrophe:
                count, opener, opened = count + 1, word, len(numbers)
            numbers.append(count if opener else 0)
    return numbers


def _head(lowered: Sequence[str], start: int, end: int) -> int:
    return next((place for place in range(start + 1, end) if lowered[place] in _AFTER_A_HEAD), end) - 1


def _kind_and_gender(words: Sequence[str], is_whole: bool) -> tuple[int, int]:
    """Returns a mention's kind and gender. The last of `words` is its head word."""
    first, head = words[0].lower(), words[-1].lower()
    if is_whole and len(words) == 1 and head in _PRONOUNS:
        return _PRONOUNS[head], _PRONOUNS[head] if _PRONOUNS[head] <= PLURAL else 0
    is_name = words[-1][:1].isupper()
    is_plural = "and" in words or (not is_name and head.endswith("s") and not head.endswith("ss"))
    gender = PLURAL if is_plural else _GENDERS.get(head) or (_GENDERS.get(first, 0) if is_name else 0)
    return (NAME if is_name else NOUN) + gender, gender


def _spoken(lowered: Sequence[str], quotes: Sequence[int], start: int, end: int) -> int:
    beside = [*lowered[max(start - 1, 0) : start], *lowered[end : end + 1]]
    if quotes[start] or not any(word in _SPEECH for word in beside):
        return 0
    near = [*reversed(quotes[max(start - _NEAR_A_QUOTE, 0) : start]), *quotes[end : end + _NEAR_A_QUOTE]]
    return next(filter(None, near), 0)


def find_cues(document: Document, mentions: Sequence[Mention]) -> Cues:
    words, quotes = document.words, quotations(document.sentences)
    lowered = [word.lower() for word in words]
    sentence_of = [number for number, sentence in enumerate(document.sentences) for _ in sentence]
    ids: dict[str, int] = {}

    def id_of(text: str) -> int:
        return ids.setdefault(text, len(ids) + 1)

    rows = []
    for start, end in mentions:
        head = _head(lowered, start, end)
        kind, gender = _kind_and_gender(words[start : head + 1], head + 1 == end)
        content = [w for w in lowered[start : head + 1] if w.isalpha() and w not in _DETERMINERS and w not in _GENDERS]
        content = content[-CONTENT_WORDS:] if kind >= NAME else []
        rows.append(
            [
                *(start, end, head, sentence_of[start], id_of(" ".join(lowered[start:end])), id_of(lowered[head])),
                *(kind, gender, _DETERMINERS.get(lowered[start], 0)),
                *(quotes[start], _spoken(lowered, quotes, start, end)),
                *map(id_of, content),
                *[0] * (CONTENT_WORDS - len(content)),
            ]
        )
    table = np.array(rows, np.int64).reshape(-1, len(Cues._fields) - 1 + CONTENT_WORDS)
    return Cues._make([*table.T[:-CONTENT_WORDS], table[:, -CONTENT_WORDS:]])
