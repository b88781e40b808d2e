"""The operations that a format of export supplies. Its tensors have +, -, * and /, with numbers and arrays too."""

from collections.abc import Collection, Sequence
from typing import Protocol

from mtf_bert.config.weight_record import Weight
from mtf_bert.plain.operations import Expert, Tensor


class Math(Protocol):
    """The operations of one format. Reductions keep their axis."""

    @property
    def names(self) -> Collection[str]:
        """The weights that there are."""

    def weight(self, name: str) -> Tensor: ...

    def dense(self, x: Tensor, kernel: Weight, bias: Weight | None, expert: int | None) -> Tensor:
        """Takes and returns tensors whose last axis holds all of the kernel's inputs, or outputs."""

    def layer_norm(self, x: Tensor, scale: Weight, bias: Weight | None, epsilon: float, centre: bool) -> Tensor: ...

    def mixture(self, x: Tensor, logits: Tensor, mask: Tensor, expert: Expert) -> Tensor: ...

    def apply(self, function: str, *arguments: Tensor) -> Tensor:
        """Applies an activation, or abs, cos, matmul, maximum, minimum, sign, sin, softmax or sqrt."""

    def reduce(self, function: str, x: Tensor, axis: int) -> Tensor:
        """The function is sum, max or cumsum."""

    def cast(self, x: Tensor, to: type) -> Tensor: ...
    def places(self, ids: Tensor) -> Tensor:
        """Returns each position along the second axis, from 0, as a float."""

    def gather(self, table: Tensor, ids: Tensor, axis: int = 0) -> Tensor: ...
    def expand(self, x: Tensor, *axes: int) -> Tensor: ...
    def reshape_last(self, x: Tensor, sizes: Sequence[int]) -> Tensor:
        """Reshapes all but the first two axes."""

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor: ...
    def slice(self, x: Tensor, axis: int, start: int, end: int) -> Tensor: ...
    def concat(self, parts: Sequence[Tensor]) -> Tensor: ...
