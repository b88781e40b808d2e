"""Predicted clusters: from links between mentions, and as JSON or CoNLL-2012."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mtf_bert.tasks.coreference.document import Document, Mention
from mtf_bert.tasks.coreference.plain import PlainDocument
from mtf_bert.tasks.coreference.writer import coref_text
from mtf_bert.text.spreadsheets import as_text


def linked_clusters(mentions: Sequence[Mention], links: Sequence[int], keep_singletons: bool) -> list[list[Mention]]:
    """Builds clusters from `links`, which has an earlier mention, or the mention itself, for each mention.

    A mention that crosses another of its cluster is left on its own, since CoNLL's brackets can't show that.
    """
    clusters: list[list[Mention]] = []
    cluster_of: list[list[Mention]] = []
    for number, ((start, end), link) in enumerate(zip(mentions, links, strict=True)):
        cluster_of.append(cluster_of[link] if link < number else [])
        own = [] if any(a < start < b < end for a, b in cluster_of[-1]) else cluster_of[-1]
        if not own:
            clusters.append(own)
        own.append((start, end))
    return [cluster for cluster in clusters if keep_singletons or cluster[1:]]


def prediction(document: Document, clusters: Iterable[Iterable[Mention]]) -> dict[str, Any]:
    words = document.words

    def described(first: int, end: int) -> dict[str, Any]:
        if not isinstance(document, PlainDocument):
            return {"text": " ".join(words[first:end]), "words": [first, end]}
        start, stop = document.offsets[first][0], document.offsets[end - 1][1]
        return {"text": document.text[start:stop], "words": [first, end], "start": start, "end": stop}

    named = {} if isinstance(document, PlainDocument) else {"document": document.name, "part": document.part}
    return named | {"clusters": [[described(*mention) for mention in cluster] for cluster in clusters]}


def clusters_of(predicted: Mapping[str, Any]) -> tuple[tuple[Mention, ...], ...]:
    return tuple(tuple(tuple(mention["words"]) for mention in cluster) for cluster in predicted["clusters"])


def predictions_as_conll(documents: Sequence[Document], predictions: Sequence[Mapping[str, Any]]) -> str:
    pairs = zip(documents, predictions, strict=True)
    text = coref_text(replace(document, clusters=clusters_of(predicted)) for document, predicted in pairs)
    return re.sub(r"^#.*|\S+", lambda cell: as_text(cell[0]), text, flags=re.MULTILINE)
