"""What the runtime is given: a program that every processor runs, and how tensors are cut into slices."""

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

    def _region(self, processor: int) -> Any:
        """Returns the index of a processor's slice. Its Ellipsis keeps the slice of a scalar an array."""
        coordinates = np.unravel_index(processor, self.mesh_sizes)
        parts = (0 if axis is None else int(coordinates[axis]) for axis in self.mesh_axes)
        return (*(slice(n * size, (n + 1) * size) for n, size in zip(parts, self.slice_shape, strict=True)), ...)

    def _parts(self) -> np.ndarray:
        """Numbers each processor's slice, so that equal slices have equal numbers."""
        kept = [size if axis in self.mesh_axes else 1 for axis, size in enumerate(self.mesh_sizes)]
        return np.broadcast_to(np.arange(np.prod(kept)).reshape(kept), self.mesh_sizes).ravel()

    def holders(self) -> list[int]:
        """Returns the first processor that holds each distinct slice."""
        return np.unique(self._parts(), return_index=True)[1].tolist()

    def cut(self, whole: Any, processors: Sequence[int]) -> list[np.ndarray]:
        """Returns the slice of each of the `processors`. Those that hold the same slice get the same array."""
        whole, parts, made = np.asarray(whole, self.dtype), self._parts(), {}
        if whole.shape != tuple(self.shape):
            raise ValueError(f"a tensor of shape {whole.shape} was given for one of shape {tuple(self.shape)}")
        for processor in processors:
            if parts[processor] not in made:
                values = whole[self._region(processor)]
                missing = [(0, size - held) for size, held in zip(self.slice_shape, values.shape, strict=True)]
                made[parts[processor]] = np.pad(values, missing) if np.any(missing) else values
        return [made[parts[processor]] for processor in processors]

    def paste(self, whole: np.ndarray, processor: int, values: np.ndarray) -> None:
        """Writes a processor's slice into `whole`, without its padding."""
        target = whole[self._region(processor)]
        target[...] = values[tuple(map(slice, target.shape))]
