"""First weights with which some heads already look at a token's neighbours.

From random weights, a small model spends thousands of steps finding out which positions are adjacent. Here a few
dimensions of the position embeddings hold waves, a head's key reads them, and its query reads them shifted.
"""

import re

import numpy as np

from mtf_bert.config.bert_config import BertConfig

_OFFSETS = (-1, 1, -1, 1)
_MOST_WAVES, _FASTEST, _SLOWEST = 8, 2.4, 0.15  # radians a position
_WORD_GAIN = 4.0  # the tied softmax soon shifts all rows alike, which must not drown the words or the waves
_AMPLITUDE = 5.5  # over the deviation of the words
_PEAK_SCORE = 12.0
_GAIN = 4.0  # so that a neighbour weighs about as much as the token, and the feed-forward layer mixes the two
_CHANGED = re.compile(
    r"bert/embeddings/(word_embeddings|position_embeddings|projection/kernel)"
    r"|bert/encoder/block_0/(attention/\w+|feedforward/intermediate)/kernel"
)


def _shift(frequencies: np.ndarray, offset: int) -> np.ndarray:
    """Turns the sines and cosines of a position into those of the one `offset` further."""
    cos, sin = np.diag(np.cos(frequencies * offset)), np.diag(np.sin(frequencies * offset))
    return np.block([[cos, -sin], [sin, cos]])


def with_local_start(name: str, weights: np.ndarray, config: BertConfig) -> np.ndarray:
    """Returns a variable's first values, from the random ones. Most variables keep those."""
    if not _CHANGED.fullmatch(name):
        return weights
    weights = weights.copy()
    width = config.embedding_size or config.d_model
    count = min(_MOST_WAVES, config.head_size // 2, width // 4, config.d_model // 4)
    frequencies, size = np.geomspace(_FASTEST, _SLOWEST, count), 2 * count
    offsets = _OFFSETS[: max(config.attention_num_heads // 2, 1)]
    if name.endswith("word_embeddings"):
        weights *= _WORD_GAIN
    elif name.endswith("position_embeddings"):
        angles = np.arange(len(weights))[:, None] * frequencies
        weights[:, :size] = np.hstack([np.sin(angles), np.cos(angles)]) * _AMPLITUDE * _WORD_GAIN * weights.std()
    elif "projection" in name:
        weights[:size, :size] += np.eye(size)
    elif "value" in name:
        weights[size:, : len(offsets)] *= _GAIN
    elif "intermediate" in name:
        weights *= _GAIN
    elif "output" in name:
        weights[: len(offsets)] *= _GAIN
    else:
        normalized = _AMPLITUDE**2 / (1 + _AMPLITUDE**2 * count / width)  # a wave's square, after layer norm
        gain = np.sqrt(_PEAK_SCORE * np.sqrt(config.head_size) / (count * normalized))
        for head, offset in enumerate(offsets):
            weights[:size, head, :size] += gain * _shift(frequencies, offset if "query" in name else 0)
    return weights


def is_started_locally(name: str) -> bool:
    return bool(_CHANGED.fullmatch(name))
