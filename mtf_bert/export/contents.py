"""What every export holds."""

from typing import Any

from mtf_bert import __version__
from mtf_bert.config.heads import dense_heads, heads_to_json
from mtf_bert.config.shapes import POOLER, TRANSFORM, weight_shapes
from mtf_bert.families.stored import Stored
from mtf_bert.messages import UserError, warn
from mtf_bert.weights.source import Source, summarise


def exported_weights(source: Source, more_scopes: tuple[str, ...] = ()) -> dict[str, Stored]:
    """Returns the weights of the encoder, of its heads and of its embedder."""
    heads, stored = dense_heads(source.heads), source.tensors()
    if source.embedder_fault:
        warn(f"the export has no embeddings: {source.embedder_fault.splitlines()[0]}")
    elif source.head_fault:
        warn(f"the export has no head: {source.head_fault.splitlines()[0]}")
    scopes = ("bert/", "heads/", *more_scopes)
    if source.config.head_transform and any(not head.modules for head in heads.values()):
        scopes += (TRANSFORM,)
    wanted = [name for name in weight_shapes(source.config, heads) if name.startswith(scopes)]
    wanted += source.embedder.weight_shapes(source.config.d_model) if source.embedder else ()
    if missing := [name for name in wanted if name not in stored and not name.startswith(POOLER)]:
        raise UserError(f"{source.name} has no weights for {summarise(missing)}.")
    return {name: stored[name] for name in wanted if name in stored}


def description(source: Source, name: str, version: int) -> dict[str, Any]:
    return {
        "format": name,
        "format_version": version,
        "mtf_bert_version": __version__,
        "model": source.config.to_dict(),
        "max_seq_length": source.max_seq_length,
        "heads": heads_to_json(dense_heads(source.heads)),
        **({"embedder": source.embedder.to_json()} if source.embedder else {}),
    }
