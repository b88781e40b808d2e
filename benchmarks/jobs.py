"""The pre-training steps that are timed: masked LM and next sentence, dropout 0.1, clipping and Adam."""

from typing import NamedTuple

import numpy as np

WINDOW = 64


class Job(NamedTuple):
    layers: int
    hidden: int
    heads: int
    batch: int
    length: int
    predictions: int
    vocabulary: int = 30522
    is_modern: bool = False
    """ModernBERT's block, with no dropout and no next-sentence task."""

    def batches(self):
        """Yields the same random batches to every contestant."""
        random = np.random.default_rng(0)
        while True:
            yield self._random_batch(random)

    def _random_batch(self, random):
        tokens, picks = (self.batch, self.length), (self.batch, self.predictions)
        batch = {
            "ids": random.integers(0, self.vocabulary, tokens, np.int32),
            "mask": np.ones(tokens, np.int32),
            "types": random.integers(0, 2, tokens, np.int32),
            "positions": random.integers(0, self.length, picks, np.int32),
            "labels": random.integers(0, self.vocabulary, picks, np.int32),
            "weights": np.ones(picks, np.float32),
            "is_next": random.integers(0, 2, self.batch, np.int32),
        }
        if self.is_modern:
            del batch["types"], batch["is_next"]
        return batch

    def operations(self, prunes_last_block):
        """Of the matrix products, forward and back. Ours computes the last block only where the loss reads it."""
        width = self.hidden
        memory, rest = 2 * width * width, 10 * width * width + 2 * self.length * width
        if self.is_modern:  # a gated layer of 1.5 times the width, and a window in two blocks of three
            keys = [self.length if n % 3 == 0 else min(2 * WINDOW + 1, self.length) for n in range(self.layers)]
            rest = round(6.5 * width * width + 2 * width * sum(keys) / self.layers)
        last = self.predictions + 1 if prunes_last_block else self.length
        encoder = self.layers * self.length * memory + ((self.layers - 1) * self.length + last) * rest
        return 6 * self.batch * (encoder + self.predictions * width * (width + self.vocabulary))


JOBS = {
    "yardstick": Job(4, 256, 8, 32, 128, 20),
    "base": Job(12, 768, 12, 8, 128, 20),
    "long": Job(4, 256, 4, 8, 512, 80),
    "deep": Job(12, 256, 4, 8, 512, 80),
    "deep_idle": Job(12, 256, 4, 1, 16, 2),  # all that deep holds, but for its activations
    "six": Job(6, 256, 8, 32, 128, 20),
    "twelve": Job(12, 256, 8, 32, 128, 20),
    "twenty_four": Job(24, 256, 8, 32, 128, 20),
}
