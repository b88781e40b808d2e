"""Cuts a corpus into the sections that are held out or trained on: short documents, and stretches of long ones."""

import itertools
import zlib
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from mtf_bert.data.seen import digest_of, plain_forms
from mtf_bert.text.corpus import Passage, last_word_break
from mtf_bert.text.sentences import split_sentences

_USUAL_STRETCH = 2500  # characters
_CHARACTERS_A_TOKEN = 4
_STRETCHES_IN_LONGEST = 8
_SHORTEST_TELLING_BYTES = 24  # a shorter sentence recurs by chance


class Section(NamedTuple):
    sentences: Sequence[str]
    digest: int
    sentence_digests: Sequence[int]
    """One for each sentence; 0 for those that are too short to tell a copy."""
    is_document: bool
    marks: Sequence[int] = ()
    """Further digests to store with it."""

    @classmethod
    def of(cls, sentences: Sequence[str], is_document: bool, plain: Sequence[bytes] = ()) -> "Section":
        plain = plain or plain_forms(sentences)
        own = [digest_of(each) if len(each) >= _SHORTEST_TELLING_BYTES else 0 for each in plain]
        whole = own[0] if len(own) == 1 and own[0] else digest_of(b"".join(plain))
        return cls(sentences, whole, own, is_document)

    @property
    def size(self) -> int:
        return sum(map(len, self.sentences))

    def digests(self) -> set[int]:
        return {self.digest, *self.sentence_digests, *self.marks} - {0}

    def size_among(self, digests: Collection[int]) -> int:
        pairs = zip(self.sentences, self.sentence_digests, strict=True)
        return sum(len(sentence) for sentence, digest in pairs if digest in digests)

    def parted(self, digests: Collection[int]) -> Iterator[tuple[bool, "Section"]]:
        """Yields its runs of sentences, and whether each is among the digests. A short sentence joins its neighbour."""
        telling = [digest in digests for digest in self.sentence_digests if digest]
        if len(set(telling)) < 2:
            yield any(telling), self
            return
        sides = [telling[0]]
        for digest in self.sentence_digests:
            sides.append(digest in digests if digest else sides[-1])
        for side, run in itertools.groupby(zip(sides[1:], self.sentences, strict=True), lambda each: each[0]):
            yield side, Section.of([sentence for _, sentence in run], False)

    def cut_end(self, share: float) -> tuple["Section", "Section"]:
        """Cuts off a share of it, between words if it has some, so that copies with other spacing are cut alike."""
        counts = [len(sentence.split()) for sentence in self.sentences]
        has_words = share * sum(counts) >= 1
        if not has_words:
            counts = list(map(len, self.sentences))
        left, place = max(round(share * sum(counts)), 1), len(counts) - 1
        while place and left > counts[place]:
            left, place = left - counts[place], place - 1
        text = self.sentences[place]
        if left >= counts[place]:
            cut = 0
        elif has_words:
            cut = len(text.rsplit(None, left)[0])
        else:
            cut = last_word_break(text, len(text) - left)
        start, end = [*self.sentences[:place], text[:cut]], [text[cut:], *self.sentences[place + 1 :]]
        return Section.of(start, False), Section.of(end, False)


def usual_stretch(max_seq_length: int) -> int:
    """Returns the mean size of a long document's sections, which must fill a row."""
    return max(_USUAL_STRETCH, _CHARACTERS_A_TOKEN * max_seq_length)


def sentences_of(passage: Passage) -> list[str]:
    return [each for each in split_sentences(passage.text, not passage.is_wrapped) if each and not each.isspace()]


def _between_words(sentence: str, size: int) -> Iterator[str]:
    start = 0
    while len(sentence) - start > _STRETCHES_IN_LONGEST * size:
        end = last_word_break(sentence, start + size)
        end = end if end > start else start + size
        yield sentence[start:end]
        start = end
    yield sentence[start:]


def sections(passage: Passage, stretch: int) -> Iterator[Section]:
    """Yields the text, in order. A sentence's own words decide whether it ends a section, so an edit moves few cuts."""
    sentences, longest = sentences_of(passage), _STRETCHES_IN_LONGEST * stretch
    if passage.is_first and passage.is_last and len(passage.text) <= longest:
        yield Section.of(sentences, True)
        return
    if max(map(len, sentences), default=0) > longest:
        sentences = [piece for sentence in sentences for piece in _between_words(sentence, stretch)]
    plain, start, size = plain_forms(sentences), 0, 0
    for end, each in enumerate(plain, 1):
        size += len(each)
        is_drawn = size >= stretch // 2 and zlib.crc32(each) % (stretch // 3) < len(each)
        if is_drawn or size >= longest or end == len(plain):
            yield Section.of(sentences[start:end], False, plain[start:end])
            start, size = end, 0
