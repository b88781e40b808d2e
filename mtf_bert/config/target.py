"""What a graph is written for, where that changes its shapes or its kernels and not its result."""

from typing import NamedTuple

_GPU_ALIGNMENT = 128
_WIDEST_FUSED_HEAD = 128  # Hopper takes 256, and Ampere does not
_FEWEST_FUSED_QUERIES = 16
_MOST_BIAS_VALUES = 2**31 - 1


class Target(NamedTuple):
    platform: str | None = None
    """PJRT's platform. None where TensorFlow runs the graph."""
    fuses_attention: bool = False
    """Whether attention may call cuDNN."""

    @classmethod
    def of(cls, platform: str | None, precision: str, deterministic: bool = False) -> "Target":
        return cls(platform, platform == "gpu" and precision != "float32" and not deterministic)

    @property
    def is_gpu(self) -> bool:
        return self.platform == "gpu"

    @property
    def vocabulary_multiple(self) -> int:
        """A processor's slice of the vocabulary is padded to this, since tensor cores want aligned matrices."""
        return _GPU_ALIGNMENT if self.is_gpu else 1

    @property
    def scores_a_chunk(self) -> int:
        """For long rows. A CPU wants a chunk in its cache, and a GPU wants work for all its cores."""
        return 1 << 27 if self.is_gpu else 1 << 22

    def can_fuse(self, queries: int, keys: int, head_size: int, bias_matrices: int) -> bool:
        """Says whether cuDNN takes one processor's attention, whose bias is so many matrices of queries by keys."""
        if not self.fuses_attention or head_size % 8 or head_size > _WIDEST_FUSED_HEAD:
            return False
        if bias_matrices and (queries % 2 or keys % 2 or bias_matrices * queries * keys > _MOST_BIAS_VALUES):
            return False
        return queries >= _FEWEST_FUSED_QUERIES
