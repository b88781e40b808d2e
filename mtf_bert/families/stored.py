"""A tensor in a file."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np


class Stored(NamedTuple):
    """A tensor that is read only when asked for, so that a model streams through memory."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    def changed(self, shape: tuple[int, ...], change: Callable[[np.ndarray], np.ndarray]) -> "Stored":
        return Stored(shape, lambda: change(self.read()))


def renamed(tensors: Mapping[str, Stored], pattern: str, replacement: str) -> dict[str, Stored]:
    return {re.sub(pattern, replacement, name): each for name, each in tensors.items()}
