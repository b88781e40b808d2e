"""Converts weights to another library's format, or exports them as a SavedModel."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mtf_bert.config.declare import make_settings
from mtf_bert.config.using import ConvertSettings, SourceSettings
from mtf_bert.families.architectures import ARCHITECTURES
from mtf_bert.families.family import Family
from mtf_bert.jobs.inference import find_source
from mtf_bert.messages import UserError, say
from mtf_bert.storage import files
from mtf_bert.weights.hugging_face.write_model import checked_family, write_hugging_face
from mtf_bert.weights.source import Source, summarise
from mtf_bert.weights.tensorflow_formats import write_google


def _write(source: Source, destination: str, writer: Callable[[Source, str], list[str]]) -> None:
    path = files.absolute(destination)
    with files.new_folder(path) as folder:
        if not any(name.startswith("bert/encoder/block_") for name in source.tensors()):
            raise UserError(f"nothing in {source.name} is a BERT encoder. It holds {summarise(source.tensors())}.")
        left_out = writer(source, folder)
    say(f"Wrote {path}" + (f", without {summarise(left_out)}." if left_out else ""))


def convert(source_name: str, destination: str, **given: Any) -> None:
    settings = make_settings(ConvertSettings, given)
    if settings.to is None:
        raise UserError("say which format to write: --to huggingface or --to google.")
    source = find_source(source_name, settings)
    if source.heads or settings.head:  # these formats hold one head
        name, head = source.head(settings.head)
        source = replace(source, heads={name: head} if head.kind in ARCHITECTURES else {})
    if settings.to == "google":
        Family().check(source.config, "Google's format")
        if not source.config.tie_word_embeddings and not source.heads:
            raise UserError("Google's format can't hold a model with tie_word_embeddings = False. Hugging Face's can.")
    else:
        checked_family(source)
    _write(source, destination, write_google if settings.to == "google" else write_hugging_face)


def export(source_name: str, destination: str, **given: Any) -> None:
    def writer(source: Source, folder: str) -> list[str]:
        from mtf_bert.export.saved_model import write_saved_model

        return write_saved_model(source, folder)

    _write(find_source(source_name, make_settings(SourceSettings, given)), destination, writer)
