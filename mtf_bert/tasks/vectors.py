"""The host's side of embedding: rows with their prompts, finished vectors, and nearest neighbours."""

from collections.abc import Iterator, Sequence

import numpy as np

from mtf_bert.config.embedder import SMALLEST_SQUARE, Embedder
from mtf_bert.tokenization.tokenizer import Row, Tokenizer

_SCORES_AT_ONCE = 1 << 24


def prompted_rows(
    texts: Sequence[str], prompt: str, embedder: Embedder, tokenizer: Tokenizer, prompt_name: str | None = None
) -> list[Row]:
    """Returns each text's row, whose `ranks` has each token's place, from 1, or 0 if it is not pooled.

    The `prompt_name` tells queries and documents apart, since each may have a length of its own.
    """
    length = min(embedder.length_for(prompt_name) or tokenizer.max_seq_length, tokenizer.max_seq_length)
    is_shorter = length < tokenizer.max_seq_length
    before, after = len(tokenizer.vocabulary.template.before), len(tokenizer.vocabulary.template.after)
    tokenizer = tokenizer.at_length(length if embedder.special_tokens else length + before + after)
    cased = tokenizer.vocabulary.lower_cased if embedder.lower_case else str
    skipped = 0
    if prompt and not embedder.include_prompt:
        skipped = len(tokenizer.row(cased(prompt))["input_ids"]) - (
            after if embedder.special_tokens else before + after
        )
    rows = tokenizer.rows([(cased(prompt + text), None) for text in texts])
    for row in rows:
        if is_shorter:
            row["_is_cut"], row["_is_cut_by_model"] = False, row["_is_cut"]
        if not embedder.special_tokens and len(row["input_ids"]) > before + after:  # no row may be empty
            text = slice(before, len(row["input_ids"]) - after)
            row["input_ids"], row["segment_ids"] = row["input_ids"][text], row["segment_ids"][text]
        count = len(row["input_ids"])
        row["ranks"] = [*[0] * min(skipped, count), *range(skipped + 1, count + 1)]
    return rows


def unit_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(np.maximum(np.square(vectors).sum(-1, keepdims=True), SMALLEST_SQUARE))


def similarities(queries: np.ndarray, documents: np.ndarray, measure: str = "cosine") -> Iterator[np.ndarray]:
    """Yields each query's similarity to every document, in bounded memory. A distance is negated."""
    if measure == "cosine":
        queries, documents = unit_vectors(queries), unit_vectors(documents)
    step = max(_SCORES_AT_ONCE // max(len(documents), 1), 1)
    for start in range(0, len(queries), step):
        if measure in ("euclidean", "manhattan"):
            from scipy.spatial.distance import cdist

            yield from -cdist(queries[start : start + step], documents, measure.replace("manhattan", "cityblock"))
        else:
            yield from queries[start : start + step] @ documents.T


def best_first(scores: np.ndarray, count: int) -> np.ndarray:
    """Returns the places of the `count` highest scores. Of equal ones, the earlier comes first."""
    kept = (
        np.flatnonzero(scores >= np.partition(scores, -count)[-count])
        if count < len(scores)
        else np.arange(len(scores))
    )
    return kept[np.argsort(-scores[kept], kind="stable")][:count]
