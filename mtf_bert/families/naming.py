"""A foreign format is a table of names, and a way of laying out a dense kernel."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from mtf_bert.config.variable_names import RELATIVE_BIAS
from mtf_bert.config.weight_record import Dims, Role, Weight
from mtf_bert.families.stored import Stored
from mtf_bert.messages import UserError

ATTENTION, FEEDFORWARD = "bert/encoder/block_{}/attention/", "bert/encoder/block_{}/feedforward/"
_BLOCK = re.compile(r"(?<=block_)\d+")


def _scope_of(name: str) -> str:
    return _BLOCK.sub("{}", name).rpartition("/")[0]


def _size(dims: Dims) -> int:
    return math.prod(size for _, size in dims)


@dataclass(frozen=True)
class Naming:
    layers: Mapping[str, str]
    """Our scopes and theirs. `{}` stands for a block's number. Scopes that share one of theirs are fused in it."""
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
        block, scope = _BLOCK.search(ours), _scope_of(ours)
        if scope not in self.layers:
            return None
        ending = next(theirs for ending, theirs in self.endings.items() if ours.endswith(ending))
        return self.layers[scope].format(block and block[0]) + ending

    def fused(self, weights: Mapping[str, Weight]) -> dict[str, list[str]]:
        """Returns each of their names, with ours that lie side by side in it."""
        parts, order = defaultdict(list), {scope: place for place, scope in enumerate(self.layers)}
        for ours in weights:
            if theirs := self.their_name(ours):
                parts[theirs].append(ours)
        return {x: sorted(names, key=lambda name: order.get(_scope_of(name), 0)) for x, names in parts.items()}

    def _tensors(self, weights: Mapping[str, Weight]) -> Iterator[tuple[str, list[str], tuple[int, ...], bool]]:
        """Yields each of their names, ours in it, its plain shape, and whether it is transposed."""
        for theirs, names in self.fused(weights).items():
            weight, is_distance_table = weights[names[0]], names[0] == RELATIVE_BIAS
            shape = weight.shape
            if not (self.keeps_heads_apart or is_distance_table or weight.role is Role.TABLE):
                width = sum(_size(weights[name].outputs) for name in names)
                shape = (_size(weight.inputs), width) if weight.inputs else (width,)
            can_turn = bool(weight.inputs) or is_distance_table
            yield theirs, names, shape, can_turn and bool(re.search(self.transposed, theirs))

    def to_ours(self, tensors: Mapping[str, Stored], weights: Mapping[str, Weight], source: str) -> dict[str, Stored]:
        remaining, found = dict(tensors), {}
        for theirs, names, shape, is_transposed in self._tensors(weights):
            if (stored := remaining.pop(theirs, None)) is None:
                continue
            if stored.shape != (expected := shape[::-1] if is_transposed else shape):
                raise UserError(
                    f"{source}: {theirs} has shape {list(stored.shape)}, but the config calls for {list(expected)}. "
                    "Use the config that these weights were made with."
                )
            for part, ours in enumerate(names):
                split = functools.partial(_split, is_transposed, part, len(names), weights[ours].shape)
                found[ours] = stored.changed(weights[ours].shape, split)
        self._refuse_later_blocks(remaining, weights, source)
        return found | remaining

    def _refuse_later_blocks(self, unused: Iterable[str], weights: Mapping[str, Weight], source: str) -> None:
        blocks = 1 + max(each.place.block or 0 for each in weights.values())
        starts = {re.escape(theirs.partition("{}")[0]) for theirs in self.layers.values() if "{}" in theirs}
        numbered = re.compile(rf"(?:{'|'.join([*starts, '.*/block_'])})(\d+)[./]")
        for name in unused:
            if (found := numbered.match(name)) and int(found[1]) >= blocks:
                raise UserError(f"{source} holds {name}, but its config has only {blocks} layers. Correct the config.")

    def to_theirs(self, tensors: Mapping[str, Stored], weights: Mapping[str, Weight]) -> dict[str, Stored]:
        """Returns those that the format has a name for."""
        return {
            theirs: Stored(
                shape[:: -1 if turns else 1], functools.partial(_fused, [tensors[n] for n in names], shape, turns)
            )
            for theirs, names, shape, turns in self._tensors(weights)
            if tensors.keys() >= set(names)
        }


def _split(is_transposed: bool, part: int, parts: int, shape: tuple[int, ...], values: np.ndarray) -> np.ndarray:
    own = np.split(values.T if is_transposed else values, parts, -1)[part]
    return np.ascontiguousarray(own.reshape(shape), np.float32)


def _fused(parts: list[Stored], shape: tuple[int, ...], is_transposed: bool) -> np.ndarray:
    each = [part.read().reshape(*shape[:-1], -1) for part in parts]
    values = np.concatenate(each, -1) if each[1:] else each[0]
    return np.ascontiguousarray(values.T if is_transposed else values, np.float32)
