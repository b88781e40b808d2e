"""A document, with its clusters of mentions."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

from mtf_bert.messages import quote

Mention = tuple[int, int]
"""The first word and the end (exclusive), counted over the whole document."""


@dataclass(frozen=True)
class Document:
    name: str
    part: int
    sentences: tuple[tuple[str, ...], ...]
    clusters: tuple[tuple[Mention, ...], ...] = ()
    header: str = field(default="", compare=False, repr=False)
    """The `#begin document` line as it was read: the reference scorer pairs documents by its exact text."""
    columns: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """Each word's line as it was read, up to the last column."""

    @property
    def words(self) -> tuple[str, ...]:
        return tuple(itertools.chain.from_iterable(self.sentences))

    @property
    def mentions(self) -> tuple[Mention, ...]:
        return tuple(sorted({mention for cluster in self.clusters for mention in cluster}))

    @property
    def title(self) -> str:
        """For messages."""
        return f"{quote(self.name)}, part {self.part}"


def without_repeats(clusters: Iterable[Iterable[Mention]]) -> list[list[Mention]]:
    """Each mention in the first cluster that has it, and no empty clusters."""
    seen: set[Mention] = set()
    kept = []
    for cluster in clusters:
        if new := [mention for mention in dict.fromkeys(cluster) if mention not in seen]:
            seen.update(new)
            kept.append(new)
    return kept
