"""The settings of training models for search."""

from dataclasses import dataclass

from mtf_bert.config.declare import setting
from mtf_bert.config.effects import Change
from mtf_bert.config.embedder import POOLINGS
from mtf_bert.text.retrieval import MOST_NEGATIVES


@dataclass(frozen=True, kw_only=True)
class SimilaritySettings:
    matryoshka_dimensions: tuple[str, ...] = setting(
        (), "Shorter widths, such as 256,64, at which embeddings must work too.", change=Change.NEXT_STEP_OR_EVAL
    )
    query_prompt: str | None = setting(
        None,
        "Text before each anchor, and each text of a scored pair. Default: the source's.",
        change=Change.FIXED,
        of_head=lambda head: head.embedder and head.embedder.prompts.get("query", ""),
    )
    document_prompt: str | None = setting(
        None,
        "Text before each positive and negative. Default: the source's.",
        change=Change.FIXED,
        of_head=lambda head: head.embedder and head.embedder.prompts.get("document", ""),
    )
    similarity_scale: float = setting(
        20.0,
        "What the embedding loss multiplies cosines by: 1 / temperature.",
        above=0,
        at_most=1000,
        change=Change.NEXT_STEP_OR_EVAL,
    )


@dataclass(frozen=True, kw_only=True)
class EmbeddingSettings(SimilaritySettings):
    pooling: str | None = setting(
        None,
        "How an embedding pools its tokens. Default: the source's, or mean.",
        choices=POOLINGS,
        change=Change.FIXED,
        of_head=lambda head: head.embedder and ",".join(head.embedder.pooling),
    )


@dataclass(frozen=True, kw_only=True)
class RerankingSettings:
    random_negatives: int = setting(
        3,
        "Other rows' passages that a reranker is given, for a row with no negatives.",
        at_least=1,
        at_most=MOST_NEGATIVES,
        change=Change.NEXT_STEP_OR_EVAL,
    )
