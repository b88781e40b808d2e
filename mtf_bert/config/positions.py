"""The arithmetic of rotary and of disentangled positions, on which the model and the exports must agree."""

import math
from typing import NamedTuple

import numpy as np

from mtf_bert.config.bert_config import BertConfig


class Rotary(NamedTuple):
    """One layer's rotary positions. The fields are the config's `rope_` keys."""

    theta: float
    type: str = "default"
    factor: float = 1.0
    original_length: int = 8192
    low_turns: float = 1.0
    high_turns: float = 32.0
    amplitude: float = 1.0

    @classmethod
    def of(cls, config: BertConfig, theta: float) -> "Rotary":
        return cls(theta, *(getattr(config, f"rope_{name}") for name in cls._fields[1:]))

    def _scaled_share(self, frequencies: np.ndarray) -> np.ndarray | float:
        """Returns how far each wave is scaled, from 0 for the fast ones to 1 for the slow."""
        turns = self.original_length * frequencies / (2 * math.pi)
        if self.type == "llama3":
            return np.clip((self.high_turns - turns) / (self.high_turns - self.low_turns), 0, 1)
        if self.type != "yarn":
            return float(self.type == "linear")

        def pair_with(count: float) -> float:
            return len(turns) * math.log(self.original_length / (2 * math.pi * count)) / math.log(self.theta)

        first = max(math.floor(pair_with(self.high_turns)), 0)
        last = min(math.ceil(pair_with(self.low_turns)), 2 * len(turns) - 1)
        return np.clip((np.arange(len(turns)) - first) / (last - first or 1e-3), 0, 1)

    def frequencies(self, width: int) -> np.ndarray:
        """Returns the radians by which each pair of a head's values turns, from one position to the next."""
        plain = 1 / np.float32(self.theta) ** (np.arange(0, width, 2, dtype=np.float32) / np.float32(width))
        share = self._scaled_share(plain)
        return (plain * (1 - share) + plain / self.factor * share).astype(np.float32)


class DistanceRows(NamedTuple):
    """Says which row of DeBERTa's table stands for a distance: a query's position less its key's."""

    buckets: int
    farthest: int

    @classmethod
    def of(cls, config: BertConfig) -> "DistanceRows":
        return cls(config.position_buckets, config.farthest_distance)

    def rows(self, distances: np.ndarray) -> np.ndarray:
        """Near distances have a row each, and far ones share rows on a log scale. Rounding is float32's, as theirs."""
        near, size = self.buckets // 2, np.abs(distances)
        ratio = np.log(np.maximum(size, near).astype(np.float32) / np.float32(near))
        far = np.ceil(ratio / np.log(np.float32((self.farthest - 1) / near)) * np.float32(near - 1)) + near
        signed = np.where(size <= near, distances, far * np.sign(distances))
        return np.clip(signed + self.buckets, 0, 2 * self.buckets - 1).astype(np.int32)

    def within(self, length: int) -> range:
        """Returns the rows that a text of this length can reach."""
        first, last = self.rows(np.array([1 - length, length - 1]))
        return range(first, last + 1)
