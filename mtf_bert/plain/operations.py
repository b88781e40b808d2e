"""The operations that the plain model is written over."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

from mtf_bert.config.architecture import LayerSpec
from mtf_bert.config.weight_record import Dim, Weight

Tensor = Any
"""Has + and *. Its first two dimensions are the batch and the tokens."""
Expert = Callable[[Tensor, int | None], Tensor]
"""Applies the expert of that number, or each expert to its own tokens."""
FIRST = ("first", 1)
"""Stands for the position of each row's first token."""


class Operations(abc.ABC):
    """Computes one batch. Where a method takes `at`, its tokens are only those that `pick` took."""

    @abc.abstractmethod
    def embed(self, table: Weight) -> Tensor:
        """Returns each token's row. The table's first dimension says whether by word, type or position."""

    @abc.abstractmethod
    def dense(self, x: Tensor, kernel: Weight, bias: Weight | None, expert: int | None = None) -> Tensor: ...

    @abc.abstractmethod
    def word_logits(self, x: Tensor, table: Weight, bias: Weight) -> Tensor: ...

    @abc.abstractmethod
    def normalize(self, x: Tensor, scale: Weight, bias: Weight | None, epsilon: float, centre: bool) -> Tensor: ...

    @abc.abstractmethod
    def activate(self, x: Tensor, function: str) -> Tensor: ...

    @abc.abstractmethod
    def rotate(self, x: Tensor, theta: float, at: Dim | None = None) -> Tensor: ...

    @abc.abstractmethod
    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, spec: LayerSpec, table: Weight | None, at: Dim | None
    ) -> Tensor:
        """Takes and returns [batch, tokens, heads, width]. `table` has each head's bias for each distance."""

    @abc.abstractmethod
    def mixture(self, x: Tensor, logits: Tensor, expert: Expert) -> Tensor:
        """Sends each token to the two experts with the highest `logits`, and mixes their results."""

    @abc.abstractmethod
    def pick(self, x: Tensor, positions: Dim) -> Tensor: ...

    @abc.abstractmethod
    def mean(self, x: Tensor) -> Tensor:
        """Averages each row's tokens into one."""

    @abc.abstractmethod
    def unit(self, x: Tensor) -> Tensor:
        """Scales each vector to a length of 1."""

    def gated(self, x: Tensor, gate: Tensor, function: str) -> Tensor:
        return self.activate(x, function) * gate

    # The rest change what a training step costs, and no result of a trained model.

    def dropout(self, x: Tensor, rate: float) -> Tensor:
        return x

    def for_keys(self, x: Tensor) -> Tensor:
        """Marks the states that keys and values are made from, which a layout may split in its own way."""
        return x

    def is_worth_picking(self, positions: Dim) -> bool:
        """Says whether the last layers should run at these positions alone."""
        return True

    def blocks(
        self, blocks: Sequence[Sequence[LayerSpec]], x: Tensor, run: Callable[[Tensor, Sequence[LayerSpec]], Tensor]
    ) -> Tensor:
        for block in blocks:
            x = run(x, block)
        return x
