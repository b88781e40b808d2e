"""How many tokens a model's row may hold, in training, serving, exports and converted models."""

from dataclasses import replace

from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.limits import MAX_SEQ_LENGTH
from mtf_bert.weights.source import Source

SHORTEST = 5
"""A pair needs this many, with its special tokens."""


def max_length(config: BertConfig, source: Source | None, asked: int | None = None, usual: int = MAX_SEQ_LENGTH) -> int:
    """Returns the length that was asked for, or else the source's own, or else the `usual` one if the model has room.

    Leave out the source where its weights go on to a new task, since its length belongs to the old one.
    """
    if asked:
        return asked
    if source is None or source.max_seq_length is None:
        return min(usual, config.max_position_embeddings)
    if config.has_position_table or config.rope_type == "dynamic":
        return min(source.max_seq_length, config.max_position_embeddings)
    return source.max_seq_length


def with_asked_length(source: Source, asked: int | None) -> Source:
    """Returns the source at the user's length, if there is one. Only an embedder's queries may stay shorter."""
    if not asked:
        return source
    heads = {
        name: replace(head, embedder=head.embedder.at_full_length()) if head.embedder else head
        for name, head in source.heads.items()
    }
    embedder = source.embedder.at_full_length() if source.embedder else None
    return replace(source, max_seq_length=asked, heads=heads, embedder=embedder)
