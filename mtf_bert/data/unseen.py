"""Keeps the held-out sections aside until all else is written, and then lets only the unseen ones through.

A section's digest misses what was copied with a change: an edited document, or the lines of a reordered file.
"""

import os
import pickle
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np

from mtf_bert.data.sections import Section
from mtf_bert.data.seen import HELD_OUT, TRAIN, as_array, chunks_in, chunks_of, found_in
from mtf_bert.messages import warn

_LEAST_NEW_SHARE = 0.02


class Candidates:
    def __init__(self, spool: IO[bytes]) -> None:
        self._spool, self._batches = spool, 0
        self._digests = [as_array(())]

    def add(self, sections: Sequence[Section]) -> None:
        if sections:
            pickle.dump(sections, self._spool)
            self._batches += 1
            self._digests.append(as_array(digest for each in sections for digest in each.digests()))

    def __iter__(self) -> Iterator[Section]:
        self._spool.seek(0)
        for _ in range(self._batches):
            yield from pickle.load(self._spool)

    def sorted_out(self, trained_now: IO[bytes], trained_before: Sequence[str]) -> Iterator[tuple[str, Section]]:
        """Yields the text with its part, given the files of digests of these records' and of earlier training text."""
        asked = np.concatenate(self._digests)
        repeated, earlier = found_in(chunks_of(trained_now), asked), found_in(chunks_in(trained_before), asked)
        trained_now.seek(0, os.SEEK_END)
        seen, counted = repeated | earlier, repeated
        if repeated and self._new_share(repeated) < _LEAST_NEW_SHARE:
            warn("nearly every sentence of the held-out text is also in the training text, so its scores are too good.")
            counted = set()
        trained_on_before = earlier - repeated
        telling = trained_on_before | counted
        for section in self:
            if section.digest in seen:
                yield TRAIN, section
            elif not section.is_document:
                for is_seen, run in section.parted(telling):
                    yield (TRAIN, run) if is_seen else (HELD_OUT, _without(run, repeated))
            elif section.size_among(trained_on_before) or 2 * section.size_among(counted) > section.size:
                yield TRAIN, section
            else:  # a document stays whole, though it may share a standard line with others
                yield HELD_OUT, _without(section, repeated)

    def _new_share(self, repeated: set[int]) -> float:
        sizes = np.zeros(2)
        for section in self:
            sizes += section.size_among(repeated), section.size_among(section.digests())
        return 1 - sizes[0] / max(sizes[1], 1)


def _without(section: Section, digests: set[int]) -> Section:
    """A sentence that is trained on must not be stored as held out."""
    return section._replace(sentence_digests=[0 if each in digests else each for each in section.sentence_digests])
