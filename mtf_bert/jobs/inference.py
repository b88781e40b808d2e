"""Loading a model, and using it on files."""

import os
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from mtf_bert.config.bert import check_length, read_config
from mtf_bert.config.declare import declared, make_settings
from mtf_bert.config.finetuning import TableSettings
from mtf_bert.config.using import FillMaskSettings, LoadSettings, PredictionOptions, PredictSettings, SourceSettings
from mtf_bert.jobs.finetuning.prediction_files import json_lines
from mtf_bert.jobs.finetuning.reading import kind_of_file
from mtf_bert.layout.plan import make_plan
from mtf_bert.messages import UserError
from mtf_bert.runtime.extras import require_jax
from mtf_bert.storage import files
from mtf_bert.storage.decoding import STANDARD_INPUT
from mtf_bert.text import conll, squad
from mtf_bert.text.coref.document import Document
from mtf_bert.text.coref.folders import read_documents
from mtf_bert.text.coref.plain import plain_document
from mtf_bert.text.coref.predictions import predictions_as_conll
from mtf_bert.text.coref.reader import looks_like_coref, parse_coref
from mtf_bert.text.labelled import LabelledText, texts_in
from mtf_bert.text.tables import USUAL_LABEL, looks_like_table, parse_table, read_table_text
from mtf_bert.weights.finding import open_source, with_vocabulary
from mtf_bert.weights.source import Source

if TYPE_CHECKING:
    from mtf_bert.serving.encoder import Encoder

_ONE_TEXT = ("tagging", "coreference")
_TABLE_NAME = re.compile(r"\.(csv|tsv|jsonl?|ndjson)(\.\w+)?$", re.IGNORECASE)


def find_source(name: str | os.PathLike[str], settings: SourceSettings) -> Source:
    config = read_config(settings.bert_config_file)[0] if settings.bert_config_file else None
    source = open_source(os.fspath(name), config)
    return with_vocabulary(source, settings.vocab_file, settings.do_lower_case, settings.strip_accents)


def _checked_source(name: str | os.PathLike[str], settings: LoadSettings) -> Source:
    plan = make_plan(settings.mesh_shape, settings.layout)
    if settings.platform:
        require_jax(settings.platform)
    source = find_source(name, settings)
    source.required_vocabulary()
    check_length(source.config, settings.max_seq_length or 0, "Use a shorter --max_seq_length")
    plan.check_model(
        source.config,
        settings.max_seq_length or min(source.max_seq_length or 512, source.config.max_position_embeddings),
    )
    return source


def _encoder(source: Source, settings: LoadSettings) -> "Encoder":
    from mtf_bert.serving.encoder import Encoder

    return Encoder(source, settings)


def load(
    source: str | os.PathLike[str], mesh_shape: str | None = None, layout: str | None = None, **settings: Any
) -> "Encoder":
    """A model to `encode`, `predict` or `fill_mask` with, from a run, a checkpoint, a model folder or a hub name.

    Other settings: `max_seq_length`, `precision`, `platform`, and, where the source lacks them, `bert_config_file`,
    `vocab_file`, `do_lower_case` and `strip_accents`.
    """
    parsed = make_settings(LoadSettings, {"mesh_shape": mesh_shape, "layout": layout, **settings})
    return _encoder(_checked_source(source, parsed), parsed)


def _line_as_input(kind: str, line: str, place: str) -> Any:
    first, tab, second = line.partition("\t")
    if kind == "squad":
        return (first, second) if tab else line
    return LabelledText(first, second if tab else None, place=f"{place} split at its tab," if tab else place)


def _read_inputs(kind: str, settings: PredictSettings) -> Sequence[Any]:
    path = settings.predict_file or STANDARD_INPUT
    if kind == "coreference" and files.is_folder(path):
        return read_documents(path, settings.encoding)
    file_kind = kind_of_file(path, settings.encoding) if os.path.isfile(path) or files.is_remote(path) else None
    if file_kind == "squad":
        if kind != "squad":
            raise UserError(f"{path} is a SQuAD file, and this model's head is for {kind}.")
        return squad.read_squad(path, settings.encoding, has_encoding_flag=True)
    text = read_table_text(path, settings.encoding)
    if kind == "coreference" and looks_like_coref(text):
        return parse_coref(text, path)
    if kind == "tagging" and (file_kind in ("tagging", "coreference") or conll.looks_tagged(text[: 1 << 16])):
        return conll.parse_conll(text, path, has_tags=False)
    first, second = ("question", "context") if kind == "squad" else (settings.text_column, settings.text_pair_column)
    if not (_TABLE_NAME.search(path) or settings.text_column != "text" or looks_like_table(text, path, first)):
        lines = text.removesuffix("\n").split("\n") if text else []
        return (
            lines
            if kind in _ONE_TEXT
            else [_line_as_input(kind, x, f"{path}, line {n},") for n, x in enumerate(lines, 1)]
        )
    table = parse_table(text, path, first, "text_column", [USUAL_LABEL])
    examples = texts_in(table, TableSettings(text_column=first, text_pair_column=second), has_labels=False)
    if kind == "squad":
        ids = (row.cells.get("id", number) for number, row in enumerate(table.rows))
        return [{"id": each, "question": e.text, "context": e.pair} for each, e in zip(ids, examples, strict=True)]
    return [example.text for example in examples] if kind in _ONE_TEXT else examples


def predict(source_name: str, **given: Any) -> None:
    """Writes one line of JSON for each input, in order."""
    settings = make_settings(PredictSettings, given)
    if settings.output and files.exists(settings.output):
        raise UserError(f"--output {settings.output} already exists. Remove it, or choose another.")
    source = _checked_source(source_name, settings)
    kind = source.head(settings.head)[1].kind
    inputs = _read_inputs(kind, settings)
    options = {name: getattr(settings, name) for name in declared(PredictionOptions)}
    if settings.output:
        files.make_folder(os.path.dirname(settings.output))
    predictions = _encoder(source, settings).predict(inputs, settings.head, **options)
    if kind == "coreference" and (settings.output or "").endswith("conll"):
        documents = [x if isinstance(x, Document) else plain_document(x, str(n)) for n, x in enumerate(inputs, 1)]
        text = predictions_as_conll(documents, predictions)
    else:
        text = json_lines(predictions)
    if settings.output:
        files.write(settings.output, text)
    else:
        sys.stdout.write(text)


def fill_mask(source_name: str, *texts: str, **given: Any) -> None:
    settings = make_settings(FillMaskSettings, given)
    source = _checked_source(source_name, settings)
    lines = texts or [line for line in read_table_text(STANDARD_INPUT, settings.encoding).split("\n") if line.strip()]
    filled = _encoder(source, settings).fill_mask(lines, settings.top_k)
    sys.stdout.write(json_lines({"text": text, "masks": masks} for text, masks in zip(lines, filled, strict=True)))
