"""What every export holds."""

from typing import Any

from mtf_bert import __version__
from mtf_bert.config.heads import dense_heads, heads_to_json
from mtf_bert.config.weight_record import Part
from mtf_bert.families.stored import Stored
from mtf_bert.messages import UserError, warn
from mtf_bert.plain.weights import embedder_weights, served_weights
from mtf_bert.weights.source import Source, summarise


def exported_weights(source: Source, fills_masks: bool = False) -> dict[str, Stored]:
    """Returns the weights of the encoder, of its heads and of its embedder."""
    heads, stored = dense_heads(source.heads), source.tensors()
    if source.embedder_fault:
        warn(f"the export has no embeddings: {source.embedder_fault.splitlines()[0]}")
    elif source.head_fault:
        warn(f"the export has no head: {source.head_fault.splitlines()[0]}")
    wanted = served_weights(source.config, heads, fills_masks)
    if source.embedder:
        wanted |= embedder_weights(source.embedder, source.config.d_model)
    if missing := [name for name, each in wanted.items() if name not in stored and each.place.part is not Part.POOLER]:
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
