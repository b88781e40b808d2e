"""The record of a weight: its name, its dimensions, its role, and where in a model it stands."""

import enum
import fnmatch
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from mtf_bert.config.variable_names import MAIN_ENCODER

Dim = tuple[str, int]
"""A dimension's name and size."""
Dims = tuple[Dim, ...]


class Role(enum.Enum):
    MATRIX = "the kernel of a dense layer"
    ROUTER = "the kernel that chooses among experts"
    TABLE = "rows that are looked up"
    NORM = "the scale or the shift of a norm"
    BIAS = "a bias"
    ADAPTER = "one of the two thin matrices that LoRA adds to a kernel"


class Part(enum.Enum):
    EMBEDDINGS = "below the first block"
    BLOCK = "in a block"
    FINAL_NORM = "after the last block"
    POOLER = "the pooler"
    HEAD = "a head of pre-training or fine-tuning"


class Place(NamedTuple):
    encoder: str = MAIN_ENCODER
    """Scope of the encoder that the weight is in, or whose states it reads."""
    part: Part = Part.HEAD
    block: int | None = None

    @property
    def is_in_encoder(self) -> bool:
        """Says whether the hidden states depend on it."""
        return self.part not in (Part.POOLER, Part.HEAD)


class Weight(NamedTuple):
    name: str
    role: Role
    place: Place
    outputs: Dims
    inputs: Dims = ()
    """The dimensions that a kernel contracts."""
    experts: Dims = ()
    """The dimension along which a kernel holds one matrix for each expert."""

    @classmethod
    def of_users(cls, name: str, dims: Dims) -> "Weight":
        """Returns a record for a variable that the user made without one. As in Google's BERT, its name decides."""
        is_bias = re.search(r"layer_?norm|bias$", name, re.IGNORECASE)
        return cls(name, Role.BIAS if is_bias else Role.MATRIX, Place(), dims)

    @property
    def dims(self) -> Dims:
        return self.experts + self.inputs + self.outputs

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for _, size in self.dims)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def block(self) -> Place | None:
        """Returns its place, if that is a block."""
        return self.place if self.place.part is Part.BLOCK else None

    @property
    def decays(self) -> bool:
        return self.role not in (Role.NORM, Role.BIAS)

    @property
    def is_block_matrix(self) -> bool:
        """Says whether it is one of the matrices that Muon trains, and that int8 rounds."""
        return self.role is Role.MATRIX and self.place.part is Part.BLOCK

    def matrix_sides(self, dims: Sequence[Dim]) -> tuple[Sequence[Dim], Sequence[Dim], Sequence[Dim]]:
        """Splits its dimensions, as they are stored, into those of the experts, the rows and the columns."""
        experts, cut = len(self.experts), len(self.experts + self.inputs)
        return dims[:experts], dims[experts:cut], dims[cut:]

    def is_named_by(self, pattern: str) -> bool:
        """Says whether one of the user's --freeze patterns means it."""
        return fnmatch.fnmatchcase(f"/{self.name}/", f"*/{pattern.strip('/')}/*")
