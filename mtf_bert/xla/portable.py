"""What the runtime is given: a program that every processor runs, and how tensors are cut into slices."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class PortableProgram:
    """One processor's computation, as the text of a StableHLO module.

    Its arguments are the processor's number, its slices of the `variables`, and its slices of the `inputs`. Its results
    are its slices of the `updated` variables, the `outputs`, which all processors agree on, and a fault. The fault is
    two integers: the index of the first of the `checks` that failed, or -1, and the value that failed it.
    """

    text: str
    variables: Sequence[str]
    inputs: Sequence[str]
    updated: Sequence[tuple[str, Sequence[int], str]]
    """The name, slice shape and type of each."""
    outputs: Sequence[str]
    checks: Sequence[str] = ()
    """Error messages, with {} for the value."""


@dataclass(frozen=True)
class Slicing:
    """How one tensor lies on a mesh. Slices that reach past its `shape` are padded with zeros."""

    shape: Sequence[int]
    slice_shape: Sequence[int]
    mesh_sizes: Sequence[int]
    mesh_axes: Sequence[int | None]
    """For each axis of the tensor, the axis of the mesh that splits it."""
    dtype: str = "float32"

    def region(self, processor: int) -> list[range]:
        """Returns the part of the tensor that a processor holds, without its padding."""
        coordinates = np.unravel_index(processor, self.mesh_sizes)
        parts = (0 if axis is None else int(coordinates[axis]) for axis in self.mesh_axes)
        sizes = zip(parts, self.slice_shape, self.shape, strict=True)
        return [range(min(n * size, whole), min((n + 1) * size, whole)) for n, size, whole in sizes]

    def bounds(self, processors: Sequence[int]) -> list[range]:
        """Returns the smallest region that holds the slices of all the `processors`."""
        axes = zip(*map(self.region, processors), strict=True)
        return [range(min(each.start for each in axis), max(each.stop for each in axis)) for axis in axes]

    def parts(self) -> np.ndarray:
        """Numbers each processor's slice, so that equal slices have equal numbers."""
        kept = [size if axis in self.mesh_axes else 1 for axis, size in enumerate(self.mesh_sizes)]
        return np.broadcast_to(np.arange(np.prod(kept)).reshape(kept), self.mesh_sizes).ravel()

    def holders(self) -> list[list[int]]:
        """Returns, for each distinct slice that is more than padding, the processors that hold it."""
        found: dict[int, list[int]] = {}
        for processor, part in enumerate(self.parts().tolist()):
            found.setdefault(part, []).append(processor)
        return [each for each in found.values() if each[0] == 0 or all(self.region(each[0]))]

    @functools.cached_property
    def first_holders(self) -> set[int]:
        return {each[0] for each in self.holders()}

    def cut(self, values: Any, processors: Sequence[int]) -> list[np.ndarray]:
        """Returns the slice of each of the `processors`, from the whole tensor or from their `bounds` in it.

        Those that hold the same slice get the same array.
        """
        values, parts, made = np.asarray(values, self.dtype), self.parts(), {}
        given = [*map(range, self.shape)] if values.shape == tuple(self.shape) else self.bounds(processors)
        if values.shape != tuple(map(len, given)):
            raise ValueError(f"a tensor of shape {values.shape} was given for one of shape {tuple(self.shape)}")
        for processor in processors:
            if parts[processor] not in made:
                own = values[index_of(self.region(processor), given)]
                missing = [(0, size - held) for size, held in zip(self.slice_shape, own.shape, strict=True)]
                made[parts[processor]] = np.pad(own, missing) if any(after for _, after in missing) else own
        return [made[parts[processor]] for processor in processors]

    def without_padding(self, values: np.ndarray, processor: int) -> np.ndarray:
        region = self.region(processor)
        return values[index_of(region, region)]


def index_of(inner: Sequence[range], outer: Sequence[range]) -> Any:
    """Returns the index of one region in the array of another. Its Ellipsis keeps a scalar an array."""
    return (*(slice(x.start - y.start, x.stop - y.start) for x, y in zip(inner, outer, strict=True)), ...)
