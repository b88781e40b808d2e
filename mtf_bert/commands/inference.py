"""Loading a model, and using it on files."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from mtf_bert.commands import streams
from mtf_bert.commands.kept_columns import KeptColumns
from mtf_bert.config.declare import declared, make_settings
from mtf_bert.config.finetuning import LongTextSettings
from mtf_bert.config.mesh import LayoutSettings
from mtf_bert.config.using import FillMaskSettings, LoadSettings, PredictSettings, SourceSettings, ZeroShotSettings
from mtf_bert.families.registry import read_config
from mtf_bert.graph.task import Task
from mtf_bert.layout.plan import make_plan
from mtf_bert.messages import UserError, each_warning_once
from mtf_bert.process import claim_mesh_threads
from mtf_bert.run_setup.user_code import load_task
from mtf_bert.serving.encoder import Encoder, Engine, StagedEncoder, served_length
from mtf_bert.serving.forks import OneProcessEngine
from mtf_bert.serving.onnx_folder import is_onnx_export, onnx_source
from mtf_bert.storage import files
from mtf_bert.storage.decoding import STANDARD_INPUT, open_text
from mtf_bert.tasks import own_task
from mtf_bert.tasks.kind import TaskKind, json_lines
from mtf_bert.tasks.reading import table_inputs
from mtf_bert.tasks.registry import KINDS, kind_of_file, kind_of_head, with_task_options
from mtf_bert.tasks.zero_shot import Candidates
from mtf_bert.text.inputs import InferenceInput, stream_inputs
from mtf_bert.text.tables import MAX_LINE_CHARACTERS
from mtf_bert.text.unsupported import refuse_lookalikes
from mtf_bert.tokenization.tokenizer import LostText, Tokenizer
from mtf_bert.tokenization.vocabulary import MASK
from mtf_bert.weights.finding import open_source, with_vocabulary
from mtf_bert.weights.source import Source
from mtf_bert.xla.default_platform import default_platform
from mtf_bert.xla.extras import require_jax, require_onnx


def find_source(name: str | os.PathLike[str], settings: SourceSettings) -> Source:
    config = read_config(settings.bert_config_file)[0] if settings.bert_config_file else None
    source = open_source(os.fspath(name), config)
    return with_vocabulary(source, settings.vocab_file, settings.do_lower_case, settings.strip_accents)


def _first_changed(settings: LoadSettings, names: Iterable[str]) -> str | None:
    """Returns the first of these settings that is not at its default."""
    return next((name for name in names if getattr(settings, name) != declared(type(settings))[name].default), None)


def checked_source(name: str | os.PathLike[str], settings: LoadSettings) -> Source:
    """Finds a model, and checks all that can be without loading it."""
    plan = make_plan(settings.mesh_shape, settings.layout)
    if is_onnx_export(os.fspath(name)):
        require_onnx()
        if idle := _first_changed(settings, declared(LayoutSettings)):
            raise UserError(f"{name} is an ONNX export, which runs as it was written. Leave out --{idle}.")
        source = onnx_source(files.local_copy(files.absolute(os.fspath(name))))
        source = with_vocabulary(source, settings.vocab_file, settings.do_lower_case, settings.strip_accents)
    else:
        if settings.platform:
            require_jax(settings.platform)
        source = find_source(name, settings)
    source.required_vocabulary()
    plan.check_model(source.config, served_length(source, settings.max_seq_length))
    return source


def _with_engine(source: Source, settings: LoadSettings) -> tuple[Source, Engine]:
    if is_onnx_export(source.name):
        from mtf_bert.serving.onnx_engine import OnnxEngine

        return source, OnnxEngine(source.name)
    claim_mesh_threads()
    settings = replace(settings, platform=settings.platform or default_platform(settings))
    from mtf_bert.serving.engine import MeshEngine

    tensors = source.tensors()
    source = replace(source, tensors=lambda: tensors)
    return source, OneProcessEngine(MeshEngine(source, settings))


def open_encoder(
    source: Source, settings: LoadSettings, lost: LostText | None = None, task: Task | None = None
) -> StagedEncoder:
    return StagedEncoder(*_with_engine(source, settings), settings.max_seq_length, lost, task)


def refuse_onnx(source: Source) -> None:
    if is_onnx_export(source.name):
        raise UserError(f"{source.name} is an ONNX export, which can't run a task of your own. Name the task's run.")


def load(
    source: str | os.PathLike[str],
    mesh_shape: str | None = None,
    layout: str | None = None,
    *,
    task: Task | None = None,
    **settings: Any,
) -> Encoder:
    """Loads a model from a run, a checkpoint, a model folder, a hub name or an ONNX export, and returns an `Encoder`.

    A run of your own `Task` predicts only if it is given that `task`. It also takes `max_seq_length`, `precision`,
    `platform`, and, where the source lacks them, `bert_config_file`, `vocab_file`, `do_lower_case` and `strip_accents`.
    """
    parsed = make_settings(LoadSettings, {"mesh_shape": mesh_shape, "layout": layout, **settings})
    found = checked_source(source, parsed)
    if task is not None:
        refuse_onnx(found)
        task = own_task.with_features(found, task)
    return Encoder(*_with_engine(found, parsed), parsed.max_seq_length, task=task)


def read_inputs(kind: TaskKind, settings: PredictSettings) -> Iterable[InferenceInput]:
    path = settings.predict_file or STANDARD_INPUT
    is_file = os.path.isfile(path) or (files.is_remote(path) and not files.is_folder(path))
    found = kind_of_file(path, settings.encoding) if is_file else KINDS[0]
    if found.files.exclusive_format and found is not kind:
        raise UserError(f"{path} is a {found.files.exclusive_format} file, and this model's head is for {kind.name}.")
    has_format = found is kind or (found is not KINDS[0] and not kind.files.exclusive_format)
    return kind.files.read_inputs(path, has_format, settings) or table_inputs(kind, path, settings, settings.encoding)


@each_warning_once()
def predict(source_name: str, **given: Any) -> None:
    """Writes one line of JSON for each input, in order."""
    settings = make_settings(with_task_options(PredictSettings), given)
    streams.require_new(settings.output)
    source, path, task = checked_source(source_name, settings), settings.predict_file or STANDARD_INPUT, None
    if settings.candidate_labels:
        _classify(source, path, settings)
        return
    if idle := _first_changed(settings, declared(ZeroShotSettings)):
        raise UserError(f"--{idle} has no effect here: it needs --candidate_labels. Leave it out.")
    if settings.task:
        refuse_onnx(source)
        if idle := _first_changed(settings, ["head", *declared(with_task_options(LongTextSettings))]):
            raise UserError(f"--{idle} is for the built-in tasks. Leave it out with --task.")
        task = own_task.with_features(source, load_task(settings.task))
        kept = KeptColumns(settings.keep_columns, path, ())
    else:
        head = source.head(settings.head)[1]
        kind = kind_of_head(head)
        kept = KeptColumns(settings.keep_columns, path, kind.prediction_keys(head))

    def read() -> Iterator[InferenceInput]:
        inputs = own_task.read_inputs(task, path, settings) if task else read_inputs(kind, settings)
        for number, (example, cells) in enumerate(inputs):
            if not task:
                kind.heads.check_inputs([example := kind.as_example(example, number)], head)
            yield InferenceInput(example, kept.of(cells, number))

    stream, lost = streams.Stream(read, streams.is_pipe(path)), LostText()
    with streams.text_output(settings.output) as write, open_encoder(source, settings, lost, task) as model:
        for piece, predictions in stream.results(
            lambda piece: model.start_predicting([each.example for each in piece], settings.head, settings),
            "predicting",
            settings.output,
        ):
            examples, cells = zip(*piece, strict=True)
            lines = list(map(kept.added, cells, predictions))
            write(json_lines(lines) if task else kind.output_text(examples, lines, settings.output or ""))
    lost.warn("to predict", "Raise --max_seq_length")


def _classify(source: Source, path: str, settings: PredictSettings) -> None:
    if idle := _first_changed(settings, ["task", "text_pair_column", *declared(with_task_options(LongTextSettings))]):
        raise UserError(f"--{idle} has no effect with --candidate_labels. Leave it out.")
    candidates = Candidates.of(
        source, settings.candidate_labels, settings.hypothesis_template, settings.multi_label, settings.head
    )
    kept = KeptColumns(settings.keep_columns, path, candidates.prediction(np.zeros(len(candidates.labels))))

    def read() -> Iterator[InferenceInput]:
        inputs = stream_inputs(path, settings, settings.encoding, False)
        return (InferenceInput(example.text, kept.of(cells, number)) for number, (example, cells) in enumerate(inputs))

    stream, lost = streams.Stream(read, streams.is_pipe(path)), LostText()
    with streams.text_output(settings.output) as write, open_encoder(source, settings, lost) as model:
        for piece, predictions in stream.results(
            lambda piece: model.start_classifying([text for text, _ in piece], candidates),
            "predicting",
            settings.output,
        ):
            write(json_lines(map(kept.added, (each.cells for each in piece), predictions)))
    lost.warn("to predict", "Raise --max_seq_length")


def _piped_lines(encoding: str | None) -> Iterator[str]:
    with open_text(STANDARD_INPUT, encoding, has_encoding_flag=True) as file:
        refuse_lookalikes(file.arrived, STANDARD_INPUT)
        yield from filter(str.strip, file.lines(MAX_LINE_CHARACTERS))
        file.warn_of_stray_returns()


def fill_mask(source_name: str, *texts: str, **given: Any) -> None:
    """Writes one line of JSON for each text, or else for each line of standard input that is not blank."""
    settings = make_settings(FillMaskSettings, given)
    source = checked_source(source_name, settings)
    tokenizer = Tokenizer(source.required_vocabulary(), served_length(source, settings.max_seq_length))
    own_mask = tokenizer.vocabulary.tokens[tokenizer.vocabulary.mask_id]

    def read() -> Iterator[str]:
        for text in texts or _piped_lines(settings.encoding):
            if MASK not in text and own_mask not in text:
                tokenizer.masked_row(text)  # which refuses it
            yield text

    stream, lost = streams.Stream(read, not texts), LostText()
    with streams.text_output(None) as write, open_encoder(source, settings, lost) as model:
        for piece, filled in stream.results(lambda piece: model.start_filling(piece, settings.top_k), "filling", None):
            write(json_lines({"text": text, "masks": masks} for text, masks in zip(piece, filled, strict=True)))
    lost.warn("to fill", "Raise --max_seq_length")
