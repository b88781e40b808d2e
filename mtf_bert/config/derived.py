"""What follows from a config, on which the model, the planner and the exports must agree."""

import math
from typing import Any

import numpy as np

DISTANCE_BUCKETS, FARTHEST_BUCKET = 32, 128
MASKED = -1e9
"""Added to a logit to rule it out. Never -inf: a TPU's maximum multiplies by a one-hot, and would give NaN."""
FEWEST_SEATS = 4
"""At each expert, for each row."""
MOST_STORED_SCORES = 1024 * 1024
"""For one head of one row. Past this, attention stores none for the backward pass."""
_FEWEST_QUERIES = 64
MUON_ITERATIONS = 5


def distance_buckets() -> np.ndarray:
    """Returns T5's bucket for each offset of a key from its query, from -FARTHEST_BUCKET to FARTHEST_BUCKET.

    Half are for each direction. Within each, half are for exact distances, and half on a log scale.
    """
    side, exact = DISTANCE_BUCKETS // 2, DISTANCE_BUCKETS // 4

    def bucket(offset: int) -> int:
        distance = abs(offset)
        if distance > exact:
            share = math.log2(distance / exact) / math.log2(FARTHEST_BUCKET / exact)
            distance = min(exact + int(share * (side - exact)), side - 1)
        return distance + (side if offset > 0 else 0)

    return np.array([bucket(offset) for offset in range(-FARTHEST_BUCKET, FARTHEST_BUCKET + 1)], np.int32)


def queries_a_chunk(queries: int, scores_a_query: int, scores_a_chunk: int) -> int:
    return min(max(1 << (scores_a_chunk // scores_a_query).bit_length() >> 1, _FEWEST_QUERIES), queries)


def local_block(length: int, parts: int, window: int) -> int | None:
    """Returns the size of the blocks in which local attention runs, or None if whole rows cost about as little.

    A block's queries see the keys of three blocks. A row that is split must be cut evenly; a whole one is padded.
    """
    own = length // parts
    size = max(window, 1) if parts == 1 else next((n for n in range(max(window, 1), own + 1) if own % n == 0), length)
    return size if length > 4 * size and 3 * size * length <= max(MOST_STORED_SCORES, 12 * window * length) else None


def expert_capacity(tokens: Any, experts: int, factor: float) -> Any:
    """For a number of tokens, or a tensor of them. It rounds up in whole numbers, so that both agree."""
    return (tokens * round(200 * factor) + 100 * experts - 1) // (100 * experts)


def expert_seats(length: int, experts: int, factor: float) -> int:
    return min(max(expert_capacity(length, experts, factor), FEWEST_SEATS), length)
