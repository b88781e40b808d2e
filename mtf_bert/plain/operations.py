"""The operations that the plain model is written over."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mtf_bert.config.architecture import LayerSpec
from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.positions import Rotary
from mtf_bert.config.weight_record import Dim, Weight

Tensor = Any
"""Has + and *. Its first two dimensions are the batch and the tokens."""
Expert = Callable[[Tensor, int | None], Tensor]
"""Applies the expert of that number, or each expert to its own tokens."""
FIRST, LAST = ("first", 1), ("last", 1)
"""Stand for the positions of each row's first token, and of its last."""


class Positions(NamedTuple):
    """What attention is told of its tokens' positions."""

    at: Dim | None = None
    """The queries' few positions, if they are not all."""
    table: Weight | None = None
    """Each head's bias for each bucket of distances."""
    distances: tuple[Tensor, ...] = ()
    """In disentangled attention, the queries and the keys of the distances."""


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
    def rotate(self, x: Tensor, rotary: Rotary, at: Dim | None = None) -> Tensor: ...

    @abc.abstractmethod
    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, spec: LayerSpec, positions: Positions) -> Tensor:
        """Takes and returns [batch, tokens, heads, width]."""

    @abc.abstractmethod
    def repeat_heads(self, x: Tensor, heads: int) -> Tensor:
        """Gives each of so many heads the keys, or the values, of its group."""

    @abc.abstractmethod
    def distance_vectors(self, table: Weight) -> Tensor:
        """Returns the table's rows, as if they were the tokens of a batch of one."""

    @abc.abstractmethod
    def neighbours(self, x: Tensor, count: int) -> Tensor:
        """Returns [batch, tokens, count, width]: the states around each token, with zeros past its text's ends."""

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

    def key_value_heads(self, config: BertConfig) -> Dim:
        return ("num_heads", config.key_value_heads)

    def is_worth_picking(self, positions: Dim) -> bool:
        """Says whether the last layers should run at these positions alone."""
        return True

    def blocks(
        self, blocks: Sequence[Sequence[LayerSpec]], x: Tensor, run: Callable[[Tensor, Sequence[LayerSpec]], Tensor]
    ) -> Tensor:
        for block in blocks:
            x = run(x, block)
        return x
