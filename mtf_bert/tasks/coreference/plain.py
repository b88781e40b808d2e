"""Plain text as a document, cut into sentences and words."""

import re
from dataclasses import dataclass

from mtf_bert.tasks.coreference.document import Document
from mtf_bert.text.sentences import split_sentences

# As treebanks cut English: Mr. | did | n't | Anne | 's | well-known. Each Chinese character is a word.
_LETTER = r"[^\W\u3400-\u9fff]"
_WORD = re.compile(
    rf"\b(?:Mrs?|Ms|Dr|St|Jr)\.|{_LETTER}+(?=n['’]t\b)|n['’]t\b|(?<=\w)['’](?:s|d|m|ll|re|ve)\b"
    rf"|{_LETTER}+(?:-{_LETTER}+)*|--+|\.\.\.|\S"
)


@dataclass(frozen=True)
class PlainDocument(Document):
    text: str = ""
    offsets: tuple[tuple[int, int], ...] = ()
    """Each word's character offsets in the text."""


def plain_document(text: str, name: str) -> PlainDocument:
    sentences, offsets, start = [], [], 0
    for sentence in split_sentences(text, lines_are_sentences=False):
        found = list(_WORD.finditer(sentence))
        sentences.append(tuple(word[0] for word in found))
        offsets += [(start + word.start(), start + word.end()) for word in found]
        start += len(sentence)
    return PlainDocument(name, 0, tuple(filter(None, sentences)), text=text, offsets=tuple(offsets))
