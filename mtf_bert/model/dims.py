"""Each named dimension, declared once."""

import difflib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from mtf_bert.compat import mtf
from mtf_bert.config.bert_config import BertConfig
from mtf_bert.config.derived import DISTANCE_BUCKETS
from mtf_bert.config.target import Target
from mtf_bert.layout.plan import DIMENSIONS
from mtf_bert.layout.registry import NamedLayout, find_layout
from mtf_bert.messages import warn
from mtf_bert.ops.variables import padded_dimension


@dataclass(frozen=True)
class Dims:
    batch: mtf.Dimension
    seq: mtf.Dimension
    memory_seq: mtf.Dimension
    hidden: mtf.Dimension
    embedding: mtf.Dimension
    vocab: mtf.Dimension
    num_heads: mtf.Dimension
    key_value_heads: mtf.Dimension
    """They take the name of the queries' heads, and so are split alike, if each processor can have whole groups."""
    attention_head: mtf.Dimension
    intermediate: mtf.Dimension
    positions: mtf.Dimension
    token_types: mtf.Dimension
    buckets: mtf.Dimension
    experts: mtf.Dimension
    expert_choices: mtf.Dimension
    """The experts as a router sees them: all of them."""
    expert_intermediate: mtf.Dimension
    expert_batch: mtf.Dimension
    """The batch as an expert sees it: whole, if both lie on one axis."""
    axes: Mapping[str, mtf.Dimension]
    """The mesh axis of each of the model's dimensions that is split."""
    target: Target

    def parts(self, name: str) -> int:
        return self.axes[name].size if name in self.axes else 1

    def sliced(self, dims: Iterable[mtf.Dimension]) -> int:
        """Returns the number of values in one processor's slice."""
        return math.prod(dim.size // self.parts(dim.name) for dim in dims)

    @property
    def whole_seq(self) -> mtf.Dimension:
        return mtf.Dimension("whole_seq", self.seq.size)

    @property
    def has_seq_axis(self) -> bool:
        """Says whether the sequence is split over an axis that splits nothing else."""
        return self.parts(self.seq.name) > 1 and [*self.axes.values()].count(self.axes[self.seq.name]) == 1

    def seq_beside(self, dim: mtf.Dimension) -> mtf.Dimension:
        """Returns the sequence as a tensor with `dim` has it: whole, if both lie on one axis."""
        is_shared = self.seq.name in self.axes and self.axes[self.seq.name] == self.axes.get(dim.name)
        return self.whole_seq if is_shared else self.seq

    @classmethod
    def of(cls, config: BertConfig, input_shape: mtf.Shape, mesh_shape: Any, layout: Any, target: Target) -> "Dims":
        """The batch and the sequence keep the caller's names. What the mesh does not divide is padded."""
        batch, seq = input_shape.dims
        mesh = mtf.convert_to_shape(mesh_shape or [])
        rules = _layout_rules(layout, mesh, input_shape) if layout else None

        def axis_of(name: str) -> int | None:
            return rules.tensor_dimension_to_mesh_axis(mtf.Dimension(name, 1), mesh) if rules else None

        def padded(name: str, size: int, multiple: int = 1) -> mtf.Dimension:
            if rules is None:  # any axis may turn out to split the vocabulary
                return padded_dimension(name, size, multiple * (mesh.size if name == "vocab" else 1))
            return padded_dimension(name, size, multiple * (1 if axis_of(name) is None else mesh[axis_of(name)].size))

        experts = padded("experts", config.moe_num_experts)
        share_an_axis = axis_of("experts") is not None and axis_of("experts") == axis_of(batch.name)
        heads = key_value_heads = padded("num_heads", config.attention_num_heads)
        if groups := config.num_key_value_heads:
            divides = padded("num_heads", groups).size == groups
            key_value_heads = mtf.Dimension("num_heads" if divides else "key_value_heads", groups)
        hidden = mtf.Dimension("hidden", config.d_model)
        return cls(
            batch=batch,
            seq=seq,
            memory_seq=mtf.Dimension("memory_seq", seq.size),
            hidden=hidden,
            embedding=mtf.Dimension("embedding", config.embedding_size) if config.embedding_size else hidden,
            vocab=padded("vocab", config.vocab_size, target.vocabulary_multiple),
            num_heads=heads,
            key_value_heads=key_value_heads,
            attention_head=mtf.Dimension("attention_head", config.head_size),
            intermediate=padded("intermediate", config.feedforward_intermediate_size),
            positions=mtf.Dimension("max_position_embeddings", config.position_offset + config.max_position_embeddings),
            token_types=mtf.Dimension("token_type_vocab", config.type_vocab_size),
            buckets=mtf.Dimension("buckets", DISTANCE_BUCKETS),
            experts=experts,
            expert_choices=padded_dimension("expert_choices", config.moe_num_experts, experts.size),
            expert_intermediate=mtf.Dimension("expert_intermediate", config.moe_intermediate_size),
            expert_batch=mtf.Dimension("expert_batch", batch.size) if share_an_axis else batch,
            axes={name: mesh[axis] for name in (*DIMENSIONS, seq.name) if (axis := axis_of(name)) is not None},
            target=target,
        )


def _layout_rules(layout: Any, mesh: mtf.Shape, input_shape: mtf.Shape) -> mtf.LayoutRules:
    if isinstance(layout, str) and (":" not in layout or layout.endswith(".toml")):
        found = find_layout(layout)
        layout = list((found.on(dict(mesh.dims)) if isinstance(found, NamedLayout) else found).items())
    rules = mtf.convert_to_layout_rules(layout)
    known = [*DIMENSIONS, *input_shape.dimension_names]
    for axis in mesh.dimension_names:
        for name in rules.mesh_dimension_name_to_tensor_dimension_names(axis):
            # Only a warning: the caller's own head may have such a dimension.
            if name not in known and (close := difflib.get_close_matches(name, known, n=1, cutoff=0.85)):
                warn(f"layout '{name}:{axis}' names no dimension of BertModel. Did you mean '{close[0]}'?")
    return rules
