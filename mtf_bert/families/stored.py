"""A tensor in a file."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Stored(NamedTuple):
    """A tensor that is read only when asked for, so that a model streams through memory."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    def changed(self, shape: tuple[int, ...], change: Callable[[np.ndarray], np.ndarray]) -> "Stored":
        return Stored(shape, lambda: change(self.read()))
