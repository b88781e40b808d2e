"""A document, with its clusters of mentions."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

from mtf_bert.messages import quote

Mention = tuple[int, int]
"""A mention is its first word and its end (exclusive), counted over the whole document."""


@dataclass(frozen=True)
class Document:
    name: str
    part: int
    sentences: tuple[tuple[str, ...], ...]
    clusters: tuple[tuple[Mention, ...], ...] = ()
    header: str = field(default="", compare=False, repr=False)
    """The `#begin document` line as read, since the reference scorer pairs documents by its exact text."""
    columns: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """The words' lines as they were read, up to the last column."""

    @property
    def words(self) -> tuple[str, ...]:
        return tuple(itertools.chain.from_iterable(self.sentences))

    @property
    def mentions(self) -> tuple[Mention, ...]:
        return tuple(sorted({mention for cluster in self.clusters for mention in cluster}))

    @property
    def title(self) -> str:
        """Returns the document's name as messages show it."""
        return f"{quote(self.name)}, part {self.part}"


def without_repeats(clusters: Iterable[Iterable[Mention]]) -> list[list[Mention]]:
    """Drops empty clusters, and keeps each mention only in the first cluster that has it."""
    seen: set[Mention] = set()
    kept = []
    for cluster in clusters:
        if new := [mention for mention in dict.fromkeys(cluster) if mention not in seen]:
            seen.update(new)
            kept.append(new)
    return kept
