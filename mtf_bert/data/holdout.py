"""Chooses, by their content, the sections of a corpus that are kept for evaluation.

A section is held out if its digest is in the lowest `fraction` of all possible ones. So its copies go with it, and it
stays on its side when the corpus grows or is reordered. Only a part of the corpus too small for chance to give it a
fair share is corrected.
"""

import bisect
import copy
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from mtf_bert.data.sections import Section, sections
from mtf_bert.data.seen import HELD_OUT, TRAIN, SeenTexts, read_digests
from mtf_bert.messages import say
from mtf_bert.storage import files
from mtf_bert.text.corpus import Corpus

_DIGESTS = 1 << 64
# Where only a section's end is held out, its digest xor this says so, and that xor N says that it is N thousandths.
_END_OF, _THOUSAND = 0x9E3779B97F4A7C15, 1000
_SPARE_SECTIONS = 64
_MOST_STRATA = 20  # of one sort, so a file or a folder is one if it has a twentieth of the text
_ENOUGH_CHARACTERS = 40_000  # where chance has held out this many, it needs no correction


@dataclass
class Split:
    stretch: int
    threshold: int = 0
    held: set[int] = field(default_factory=set)
    """Digests of the sections, sentences and ends that are held out whatever the threshold."""
    released: set[int] = field(default_factory=set)
    """Digests of the sections that are trained on whatever the threshold."""

    def _end(self, digest: int) -> int:
        if digest ^ _END_OF not in self.held:
            return 0
        return next((n for n in range(1, _THOUSAND) if digest ^ _END_OF ^ n in self.held), 0)

    def share_held(self, digest: int) -> float:
        if end := self._end(digest):
            return end / _THOUSAND
        return digest in self.held or (digest < self.threshold and digest not in self.released)

    def hold_end(self, digest: int, share: float) -> None:
        self.held |= {digest ^ _END_OF, digest ^ _END_OF ^ max(round(share * _THOUSAND), 1)}

    def sides(self, section: Section) -> Iterator[tuple[str, Section]]:
        share = self.share_held(section.digest)
        if share == 1:
            yield HELD_OUT, section
        elif share:
            start, end = section.cut_end(share)
            mark = section.digest ^ _END_OF
            yield TRAIN, start._replace(marks=list(section.digests() - end.digests()))
            yield HELD_OUT, end._replace(marks=[mark, mark ^ self._end(section.digest)])
        elif self.held.isdisjoint(section.sentence_digests):
            yield TRAIN, section
        else:
            yield from ((HELD_OUT if is_held else TRAIN, run) for is_held, run in section.parted(self.held))


class _Stratum:
    """A part of the corpus that is due a share. It remembers only the sections that might be held out."""

    def __init__(self, split: Split, enough: float) -> None:
        self.size = 0
        self.sizes = Counter[int]()
        self._split, self._lacking, self._cutoff = split, enough, _DIGESTS
        self._spare: list[int] = []

    @property
    def has_enough(self) -> bool:
        return self._lacking <= 0 and self._cutoff < _DIGESTS

    def add(self, digest: int, size: int) -> None:
        self.size += size
        share = self._split.share_held(digest)
        self._lacking -= share * size
        if share or digest in self.sizes:
            self.sizes[digest] += size
        elif digest < self._cutoff:
            self.sizes[digest] = size
            bisect.insort(self._spare, digest)
            if len(self._spare) > _SPARE_SECTIONS:
                self._cutoff = self._spare.pop()
                del self.sizes[self._cutoff]

    def _size_held(self) -> float:
        return sum(self._split.share_held(digest) * size for digest, size in self.sizes.items())

    def release(self, fraction: float) -> None:
        """Gives back what would leave too little to train on."""
        excess = self._size_held() - min(fraction + 0.25, 4 * fraction + 0.05) * self.size
        for digest in sorted(self.sizes.keys() - self._split.held, reverse=True):
            if excess > 0 and self._split.share_held(digest) == 1:
                self._split.released.add(digest)
                excess -= self.sizes[digest]

    def top_up(self, trained: set[int], fraction: float) -> bool:
        """Makes up for less than a third of its share. Says whether that took the ends of sections."""
        split, share, size = self._split, fraction * self.size, self._size_held()
        if size >= share / 3:
            return False
        free = sorted(digest for digest in self.sizes.keys() - trained if not split.share_held(digest))
        for digest in free:
            if size < share * 3 / 4 and size + self.sizes[digest] <= 2.5 * share:
                split.held.add(digest)
                size += self.sizes[digest]
        left = [digest for digest in free if digest not in split.held]
        if size >= share / 3 or not left:
            return False
        longest = max(left, key=self.sizes.__getitem__)
        split.hold_end(longest, min((share - size) / self.sizes[longest], 0.5))
        return True


def _groups_of_files(paths: Sequence[str], patterns: Sequence[str]) -> dict[frozenset[str], int]:
    """Returns, with their sizes, the whole corpus, each one that the user named, and each large file and folder."""
    sizes = {path: files.size(path) for path in paths}
    folders = defaultdict[str, list[str]](list)
    for path in paths:
        folders[os.path.dirname(path)].append(path)
    total, groups = sum(sizes.values()), [paths]
    for group in (*folders.values(), *([path] for path in paths)):
        if sum(sizes[path] for path in group) * _MOST_STRATA >= total:
            groups.append(group)
    for pattern in patterns if len(patterns) <= _MOST_STRATA else ():
        matched = set(files.match([pattern], "corpus"))
        groups.append([path for path in paths if not matched.isdisjoint(_with_its_folders(path))])
    return {frozenset(group): sum(sizes[path] for path in group) for group in groups if group}


def _with_its_folders(path: str) -> Iterator[str]:
    return itertools.accumulate(path.split("/"), lambda folder, name: f"{folder}/{name}")


def _sections_in(corpus: Corpus, path: str, stretch: int) -> Iterator[Section]:
    one_file = copy.copy(corpus)
    one_file.kinds, one_file.counts = {path: corpus.kinds[path]}, Counter()
    return (section for passage in one_file.passages() for section in sections(passage, stretch))


def _short_of_their_share(corpus: Corpus, patterns: Sequence[str], fraction: float, split: Split) -> list[_Stratum]:
    """Reads each stratum only until it is plain that chance gives it enough."""
    groups = _groups_of_files(corpus.paths, patterns)
    strata = {group: _Stratum(split, min(fraction * size / 3, _ENOUGH_CHARACTERS)) for group, size in groups.items()}
    by_length = {}  # long and short documents are strata too, where there are few enough for that to matter
    if fraction * corpus.total_bytes < _ENOUGH_CHARACTERS:
        by_length = {is_document: _Stratum(split, _ENOUGH_CHARACTERS) for is_document in (False, True)}
    for path in corpus.paths:
        own = [stratum for group, stratum in strata.items() if path in group and not stratum.has_enough]
        for section in _sections_in(corpus, path, split.stretch) if own or by_length else ():
            size = section.size
            for stratum in (*own, by_length[section.is_document]) if by_length else own:
                stratum.add(section.digest, size)
            if not by_length and all(stratum.has_enough for stratum in own):
                break
    smallest = sum(each.size for each in by_length.values()) / _MOST_STRATA
    due = [*strata.values(), *(each for each in by_length.values() if each.size >= smallest)]
    return sorted((each for each in due if not each.has_enough), key=lambda x: (x.size, min(x.sizes, default=0)))


def choose_split(corpus: Corpus, patterns: Sequence[str], fraction: float, stretch: int, seen: SeenTexts) -> Split:
    """What was held out from the weights stays so."""
    earlier = read_digests(seen.held_out).tolist()
    split = Split(stretch, int(fraction * _DIGESTS), set(earlier) - seen.trained_among(earlier))
    if not fraction:
        return split
    strata = _short_of_their_share(corpus, patterns, fraction, split)
    trained = seen.trained_among(digest for each in strata for digest in each.sizes)
    split.released |= trained
    for each in strata:
        each.release(fraction)
    took_ends = [each.top_up(trained, fraction) for each in strata]
    if any(took_ends):
        say("A corpus has too few documents to hold out whole ones, so evaluation uses the end of one.")
    return split
