"""The README.md of a converted or exported model, with the metadata that the Hugging Face hub reads."""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from mtf_bert import __version__
from mtf_bert.config.heads import dense_heads
from mtf_bert.export import examples
from mtf_bert.export.provenance import Provenance, provenance_of
from mtf_bert.messages import printable
from mtf_bert.storage import files
from mtf_bert.weights.length import max_length
from mtf_bert.weights.source import Source

_FORMATS = {
    "huggingface": "in Hugging Face's format",
    "google": "in the format of Google's BERT",
    "peft": "as a LoRA adapter for PEFT",
    "onnx": "for ONNX",
    "saved_model": "as a TensorFlow SavedModel",
}
_MOST_LABELS, _MOST_CHARACTERS = 50, 200


def _literal(value: object) -> str:
    """Returns a span of code, in which Markdown and HTML mean nothing."""
    text = printable(str(value), _MOST_CHARACTERS)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"`{text}`" if text and fence == "`" else f"{fence} {text} {fence}"


def _section(title: str, introduction: str, items: Mapping[str, Any]) -> list[str]:
    if not items:
        return []
    return [f"## {title}", introduction, "\n".join(f"- {_literal(name)}: {value}" for name, value in items.items())]


def _usage(source: Source, to: str, has_config: bool) -> tuple[str, list[str]]:
    """Returns the library that the hub should offer, and code that uses the model."""
    if to == "saved_model":
        return "tensorflow", [examples.with_tensorflow(source)]
    if not source.vocabulary:  # no example could turn its text into ids
        return "transformers" if has_config else "mtf-bert", []
    ours = examples.with_mtf_bert(source)
    if to == "peft":
        return "peft", [examples.with_peft(examples.main_head(source)), ours]
    if not has_config:
        return "mtf-bert", [ours]
    if class_name := examples.purpose_of(source).sentence_class:
        return "sentence-transformers", [examples.with_sentence_transformers(class_name, to == "onnx"), ours]
    return "transformers", [examples.with_transformers(examples.main_head(source), to == "onnx"), ours]


def _metadata(source: Source, origin: Provenance, library: str, to: str, int8: bool) -> dict[str, Any]:
    tags = ["mtf-bert"]
    if to == "onnx":
        tags.append("onnx")
    keys = {"library_name": library, "pipeline_tag": examples.purpose_of(source).pipeline_tag, "tags": tags}
    if origin.base_model:
        keys["base_model"] = origin.base_model
        if to == "peft":
            keys["base_model_relation"] = "adapter"
        elif origin.step is not None:
            keys["base_model_relation"] = "finetune"
        elif int8:
            keys["base_model_relation"] = "quantized"
    return keys


def _summary(source: Source, origin: Provenance, to: str, int8: bool) -> str:
    config = source.config
    lines = [
        f"Written by mtf-bert {__version__} {_FORMATS[to]}{', with weights quantized to int8' if int8 else ''}.",
        f"Blocks: {config.num_blocks}. Hidden size: {config.d_model:,}. Most tokens: {max_length(config, source):,}.",
    ]
    if origin.base_model:
        commit = f", at commit {_literal(origin.commit)}" if origin.commit else ""
        lines.append(f"The base model is {_literal(origin.base_model)}{commit}. See its card for its license.")
    return "\n".join(lines)


def _labels(source: Source) -> dict[str, str]:
    listed = {}
    for name, head in dense_heads(source.heads).items():
        listed[name] = ", ".join(map(_literal, head.labels[:_MOST_LABELS]))
        if len(head.labels) > _MOST_LABELS:
            listed[name] += f", and {len(head.labels) - _MOST_LABELS:,} more"
        if head.threshold:
            listed[name] += f". The decision threshold is {head.threshold:.4g}, which other libraries do not apply."
    return listed


def _embedding(source: Source) -> dict[str, str]:
    if not (embedder := source.embedder):
        return {}
    items = {
        "dimensions": embedder.asked_width(None, source.config.d_model),
        "pooling": ", ".join(embedder.pooling),
        "normalized": embedder.normalizes,
        "similarity": embedder.similarity,
        **{f"{name} prompt": text for name, text in embedder.prompts.items() if text},
    }
    return {name: _literal(value) for name, value in items.items()}


def write_model_card(source: Source, folder: str, to: str, int8: bool) -> None:
    """Adds the card to a folder that holds the model in the format `to`."""
    origin = provenance_of(source)
    library, programs = _usage(source, to, files.exists(files.join(folder, "config.json")))
    metadata = yaml.safe_dump(_metadata(source, origin, library, to, int8), sort_keys=False)
    parts = [f"---\n{metadata}---", f"# {examples.purpose_of(source).title}", _summary(source, origin, to, int8)]
    if programs:
        parts += ["## Usage", *(f"```python\n{each}\n```" for each in programs)]
    parts += _section("Labels", "The outputs of each head, in order:", _labels(source))
    parts += _section("Embeddings", "How a text becomes a vector:", _embedding(source))
    if origin.step is not None:
        scored = f"On the run's evaluation data{', before quantization' if int8 else ''}:"
        parts += _section("Scores", scored, {name: f"{value:.4f}" for name, value in origin.scores.items()})
        trained = f"The weights are those of step {origin.step:,} of a run with these settings:"
        parts += _section("Training", trained, {name: _literal(value) for name, value in origin.settings.items()})
    files.write(files.join(folder, "README.md"), "\n\n".join(parts) + "\n")
