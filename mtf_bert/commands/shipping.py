"""Converts weights to another library's format, or exports them as a SavedModel or for ONNX."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mtf_bert.commands.inference import find_source
from mtf_bert.config.declare import make_settings
from mtf_bert.config.using import ConvertSettings, ExportSettings
from mtf_bert.export.model_card import write_model_card
from mtf_bert.families.architectures import ARCHITECTURES
from mtf_bert.graph.task import Task
from mtf_bert.messages import UserError, say, warn
from mtf_bert.plain.weights import encoder_weights
from mtf_bert.run_setup.user_code import load_task
from mtf_bert.serving.encoder import served_length
from mtf_bert.storage import files
from mtf_bert.tasks.own_task import with_features
from mtf_bert.text.inputs import stream_inputs
from mtf_bert.weights.hugging_face.peft import write_adapter
from mtf_bert.weights.hugging_face.write_model import checked_family, write_hugging_face
from mtf_bert.weights.source import Source, summarise
from mtf_bert.weights.tensorflow_formats import check_google, write_google
from mtf_bert.xla.extras import require_onnx

_MOST_CHECKED = 1000
_WRITERS = {"google": write_google, "huggingface": write_hugging_face, "peft": write_adapter}


def _write(
    source: Source, destination: str, writer: Callable[[Source, str], list[str]], to: str, int8: bool = False
) -> None:
    path = files.absolute(destination)
    with files.new_folder(path) as folder:
        in_blocks = {weight.name for weight in encoder_weights(source.config) if weight.block}
        if in_blocks.isdisjoint(source.tensors()):
            raise UserError(f"nothing in {source.name} is a BERT encoder. It holds {summarise(source.tensors())}.")
        if missing := sorted(in_blocks - source.tensors().keys()):
            raise UserError(f"{source.name} lacks {missing[0]}, which its config calls for. Correct the config.")
        left_out = writer(source, folder)
        write_model_card(source, folder, to, int8)
    say(f"Wrote {path}" + (f", without {summarise(left_out)}." if left_out else ""))


def convert(source_name: str, destination: str, **given: Any) -> None:
    settings = make_settings(ConvertSettings, given)
    if settings.to is None:
        raise UserError("say which format to write: --to huggingface, --to google or --to peft.")
    source = find_source(source_name, settings)
    if settings.to == "peft" and not source.adapter:
        raise UserError(
            f"{source.name} has no adapter, since it was not trained with --lora_rank. Use --to huggingface."
        )
    if source.heads or settings.head:  # these formats hold one head
        name, head = source.head(settings.head)
        source = replace(source, heads={name: head} if head.kind in ARCHITECTURES else {})
    (check_google if settings.to == "google" else checked_family)(source)
    if any(head.modules and not head.is_pair and head.labels[1:] for head in source.heads.values()):
        warn(
            "this classifier reads the model's pooled vectors, so it opens in sentence-transformers. "
            "`transformers` would give it a random head. For `pipeline`, train it with --nofrom_vectors."
        )
    if source.head_fault:
        warn(f"no head is written: {source.head_fault.splitlines()[0]}")
    if source.embedder_fault:
        warn(f"its way of embedding is not written: {source.embedder_fault.splitlines()[0]}")
    elif source.embedder and settings.to == "google":
        warn("Google's format has no place for an embedding's pooling, layers or prompts. Hugging Face's has.")
    _write(source, destination, _WRITERS[settings.to], settings.to)


def _texts_to_check(settings: ExportSettings) -> list[tuple[str, str | None]]:
    if not settings.check_file:
        return []
    with contextlib.closing(stream_inputs(settings.check_file, settings, settings.encoding, True)) as inputs:  # type: ignore[type-var]
        return [(each.example.text, each.example.pair) for each in itertools.islice(inputs, _MOST_CHECKED)]


def export(source_name: str, destination: str, **given: Any) -> None:
    settings = make_settings(ExportSettings, given)
    export_source(lambda: find_source(source_name, settings), destination, settings)


def export_source(
    find: Callable[[], Source], destination: str, settings: ExportSettings, task: Task | None = None
) -> None:
    """Checks the settings before it calls `find`, which may download."""
    has_task = task is not None or settings.task
    if settings.to == "onnx" and has_task:
        raise UserError(
            "a task of your own can't be exported to ONNX: its layers exist only as Mesh-TensorFlow operations.\n"
            "Leave out --to onnx for a SavedModel, or the task for the encoder alone."
        )
    if settings.to == "onnx":
        require_onnx()
    elif settings.int8 or settings.check_file:
        raise UserError("--int8 and --check_file are for ONNX exports. Add --to onnx.")
    if settings.max_seq_length and not has_task:
        raise UserError("--max_seq_length is for --task. Other exports take any length, so leave it out.")
    texts, source = _texts_to_check(settings), find()
    source = replace(source, max_seq_length=served_length(source, settings.max_seq_length))
    if has_task:
        task = with_features(source, load_task(settings.task) if settings.task else task)

    def saved_model(source: Source, folder: str) -> list[str]:
        from mtf_bert.export.saved_model import write_saved_model

        return write_saved_model(source, folder, task)

    def onnx(source: Source, folder: str) -> list[str]:
        from mtf_bert.export.comparison import compare
        from mtf_bert.export.onnx_model import write_onnx

        left_out = write_onnx(source, folder, settings.int8)
        compare(source, folder, texts, settings.int8)
        return left_out

    _write(source, destination, onnx if settings.to == "onnx" else saved_model, settings.to, settings.int8)
