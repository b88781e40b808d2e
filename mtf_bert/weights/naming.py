"""A foreign format is a table of names, and a way of laying out a dense kernel."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from mtf_bert.config.shapes import Weight
from mtf_bert.messages import UserError
from mtf_bert.weights.source import Stored

_BLOCK = re.compile(r"(?<=block_)\d+")


@dataclass(frozen=True)
class Naming:
    layers: Mapping[str, str]
    """Our scopes and theirs. `{}` stands for a block's number."""
    endings: Mapping[str, str]
    """What follows a scope, by the last parts of our name."""
    whole_names: Mapping[str, str] = field(default_factory=dict)
    transposed: str = "$^"
    """A pattern for those of their names that hold a kernel as [outputs, inputs]."""
    keeps_heads_apart: bool = False
    """Whether attention kernels have three dimensions, as ours do."""

    def their_name(self, ours: str) -> str | None:
        if ours in self.whole_names:
            return self.whole_names[ours]
        block = _BLOCK.search(ours)
        scope = _BLOCK.sub("{}", ours).rpartition("/")[0]
        if scope not in self.layers:
            return None
        ending = next(theirs for ending, theirs in self.endings.items() if ours.endswith(ending))
        return self.layers[scope].format(block and block[0]) + ending

    def _their_shape(self, ours: str, theirs: str, weight: Weight) -> tuple[tuple[int, ...], bool]:
        if self.keeps_heads_apart or not ours.endswith(("/kernel", "/bias")):
            return weight.shape, False
        if not weight.inputs:
            return (math.prod(weight.outputs),), False
        is_transposed = bool(re.search(self.transposed, theirs))
        return (math.prod(weight.inputs), math.prod(weight.outputs))[:: -1 if is_transposed else 1], is_transposed

    def to_ours(self, tensors: Mapping[str, Stored], weights: Mapping[str, Weight], source: str) -> dict[str, Stored]:
        remaining, found = dict(tensors), {}
        for ours, weight in weights.items():
            theirs = self.their_name(ours)
            if theirs not in remaining:
                continue
            stored = remaining.pop(theirs)
            shape, is_transposed = self._their_shape(ours, theirs, weight)
            if stored.shape != shape:
                raise UserError(
                    f"{source}: {theirs} has shape {list(stored.shape)}, but the config calls for {list(shape)}. "
                    "Use the config that these weights were made with."
                )
            found[ours] = _rearranged(stored, is_transposed, weight.shape, False)
        blocks = 1 + max(int(number) for name in weights for number in _BLOCK.findall(name))
        if extra := [name for name in remaining if re.search(rf"(layer|block)[._]{blocks}[./]", name)]:
            raise UserError(f"{source} holds {extra[0]}, but its config has only {blocks} layers. Correct the config.")
        return found | remaining

    def to_theirs(self, tensors: Mapping[str, Stored], weights: Mapping[str, Weight]) -> dict[str, Stored]:
        """Those that the format has a name for."""
        named = {}
        for ours, weight in weights.items():
            if ours in tensors and (theirs := self.their_name(ours)):
                shape, is_transposed = self._their_shape(ours, theirs, weight)
                named[theirs] = _rearranged(
                    tensors[ours], False, shape[::-1] if is_transposed else shape, is_transposed
                )
        return named


def _rearranged(stored: Stored, transpose_before: bool, shape: tuple[int, ...], transpose_after: bool) -> Stored:
    def change(values: np.ndarray) -> np.ndarray:
        values = (values.T if transpose_before else values).reshape(shape)
        return np.ascontiguousarray(values.T if transpose_after else values, np.float32)

    return stored.changed(shape[::-1] if transpose_after else shape, change)
