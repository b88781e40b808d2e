"""Tagging, as the commands see it."""

import itertools
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mtf_bert.config.heads import Head
from mtf_bert.messages import UserError, warn
from mtf_bert.tasks.class_weights import with_class_weights
from mtf_bert.tasks.kind import TaskKind
from mtf_bert.tasks.parts import EvaluationRules, FileRules, HeadRules, SplitRules, TrainingRules
from mtf_bert.tasks.problem import Paths, Problem
from mtf_bert.tasks.tagging import conllu_reader, reader, table_reader
from mtf_bert.text.cells import container_in
from mtf_bert.text.columns import accounting, table_of
from mtf_bert.text.delimited import find_header
from mtf_bert.text.inputs import (
    InferenceInput,
    as_texts,
    inputs_in,
    open_inputs,
    single_texts,
    taken_cells,
    wanted_inputs,
)
from mtf_bert.text.rows import MissingColumn, RowStream, Table, TableRow, column_key
from mtf_bert.text.spreadsheets import as_text
from mtf_bert.text.streaming import TABLE_NAME
from mtf_bert.text.tables import USUAL_LABEL, is_json_table, read_content
from mtf_bert.text.unsupported import is_conllu, refuse_lookalikes
from mtf_bert.tokenization.words import learn_whole_words


def named_columns(settings: Any) -> table_reader.Named:
    words, tags = settings.text_column, ",".join(getattr(settings, "label_column", [USUAL_LABEL]))
    return table_reader.Named(None if words == "text" else words, None if tags == USUAL_LABEL else tags)


def _is_tagged(start: str) -> bool:
    return is_conllu(start) or reader.looks_tagged(start[: 1 << 16]) or reader.looks_like_tagged_csv(start[: 1 << 16])


def _has_texts(start: str, path: str, settings: Any) -> bool:
    """Says whether a file starts as a table of raw texts."""
    try:
        header = find_header(start.split("\n"), path, wanted_inputs(settings, False))
    except MissingColumn:
        return False
    return not (header.is_made_up or _is_tagged(start)) and (header.line == 1 or bool(TABLE_NAME.search(path)))


def _conll_sentences(text: str, path: str, settings: Any, has_tags: bool) -> Sequence[reader.Sentence]:
    words, tags = named_columns(settings)
    if is_conllu(text):
        return conllu_reader.parse_conllu(text, path, (tags or conllu_reader.USUAL_COLUMN) if has_tags else None)
    refuse_lookalikes(text, path)
    number = int(tags) if tags and re.fullmatch(r"[1-9]\d{0,5}", tags, re.ASCII) else None
    if has_tags and (words or (tags and not number)):
        warn(f"{path} is a CoNLL file, whose columns have no names, so the flags that name them do nothing.")
    return reader.parse_conll(text, path, has_tags, number)


def _whole_inputs(content: RowStream | str, path: str, settings: Any) -> list[InferenceInput]:
    """Returns the sentences of a file in which one spans several lines or rows."""
    with accounting(settings.ignore_columns, has_labels=False, takes_pairs=False):
        named = named_columns(settings)
        table = table_reader.table_in(content, path, named) if isinstance(content, str) else table_of(content)
        if not table:
            return list(map(InferenceInput, _conll_sentences(str(content), path, settings, has_tags=False)))
        kept = [column_key(each.rpartition("=")[2]) for each in getattr(settings, "keep_columns", ())]
        sentences, cells = table_reader.sentences_in(table, named, has_tags=False), dict(table.rows)
        table.taken.update(dict.fromkeys(set(kept) - table.taken.keys(), ""))
        return [InferenceInput(each, cells[each.line]) for each in sentences]


def _listed_words(stream: RowStream, column: str, settings: Any) -> Iterable[InferenceInput]:
    for row, cells, _ in taken_cells(stream, settings, lambda table: table.take(column, "text_column"), False):
        table = Table(stream.path, [column], [TableRow(row.line, cells)], unit=stream.unit)
        yield InferenceInput(table_reader.listed_sentences(table, column, None)[0], row.cells)


def _inputs(
    path: str, settings: Any, encoding: str | None, is_conll: Callable[[str], bool]
) -> Iterable[InferenceInput]:
    named, texts = named_columns(settings), wanted_inputs(settings, False)
    wanted = replace(texts, is_header=named.is_header)
    with open_inputs(
        path, settings, encoding, lambda start: not is_json_table(start) and is_conll(start), wanted
    ) as rows:
        if isinstance(rows, str):
            yield from _whole_inputs(rows, path, settings)
            return
        if isinstance(rows, RowStream) and (first := next(rows.rows, None)):
            rows = rows._replace(rows=itertools.chain([first], rows.rows))
            cells = {column_key(name): cell for name, cell in first.cells.items()}
            cells = {key: cell for key, cell in cells.items() if key not in map(column_key, settings.ignore_columns)}
            if column := table_reader.words_column(cells, named.words):
                yield from _listed_words(rows, column, settings)
                return
            if table_reader.is_one_word(cells, named):
                yield from _whole_inputs(rows, path, settings)
                return
        yield from single_texts(inputs_in(rows, path, settings, False))


class _Files(FileRules):
    def recognises_row(self, row: Mapping[str, Any], settings: Any) -> bool:
        return table_reader.has_tagged_words(row, named_columns(settings))

    def column_flags(self, settings: Any) -> Collection[str]:
        return "text_column", "label_column"

    def read_inputs(self, path: str, has_format: bool, settings: Any) -> Iterable[InferenceInput]:
        def is_conll(start: str) -> bool:
            return _is_tagged(start) or (has_format and not _has_texts(start, path, settings))

        return _inputs(path, settings, settings.encoding, is_conll)


class _Splitting(SplitRules):
    def split_keys(self, examples: Sequence[Any], settings: Any) -> Iterable[tuple[str, Collection[str]]]:
        return ((" ".join(each.words), each.tags) for each in examples)

    def texts_of(self, example: reader.Sentence) -> Sequence[str]:
        return (" ".join(example.words),)


class _Heads(HeadRules):
    def reuse(self, stored: Head, wanted: Head, trains: bool) -> Head | None:
        return stored if set(wanted.labels) <= set(stored.labels) else super().reuse(stored, wanted, trains)


class _Training(TrainingRules):
    def prepare(self, problem: Problem, head: Head, paths: Paths, is_resumed: bool) -> Problem:
        def checked(sentences: Sequence[reader.Sentence]) -> Sequence[reader.Sentence]:
            if (named := reader.with_named_tags(sentences, head.labels)) is not sentences:
                meanings = ", ".join(f"{number} = {name}" for number, name in enumerate(head.labels[:10]))
                warn(
                    f"{named[0].path} numbers its tags and the model names them. Reading them as {meanings}; "
                    "--labels changes that."
                )
            reader.check_tags(named, head)
            return named

        evaluations = {prefix: checked(each) for prefix, each in problem.evaluations.items()}
        if problem.train and not is_resumed:
            head = replace(head, whole_words=learn_whole_words([each.words for each in problem.train]))
        return with_class_weights(replace(problem, head=head, train=checked(problem.train), evaluations=evaluations))


class _Evaluation(EvaluationRules):
    def labels_in(self, examples: Sequence[reader.Sentence]) -> Collection[str]:
        return {tag for each in examples for tag in each.tags}

    def label_pairs(self, example: reader.Sentence, prediction: Any, head: Head) -> Iterable[tuple[str, str]]:
        return zip(example.tags, prediction["tags"], strict=True)


class TaggingKind(TaskKind):
    name = "tagging"
    takes_pairs = False
    files = _Files()
    splitting = _Splitting()
    heads = _Heads()
    training = _Training()
    evaluation = _Evaluation()

    def likeness(self, path: str, start: str) -> int:
        name = os.path.basename(path).lower()
        if (
            is_conllu(start)
            or reader.looks_like_tagged_csv(start)
            or (reader.looks_tagged(start) and ".csv" not in name)
        ):
            return 4
        return 2 if re.search(r"conll|\.(iob|bio)", name) and reader.could_be_conll(start) else 0

    def read(self, path: str, settings: Any, encoding: str | None, has_labels: bool) -> Sequence[Any]:
        named = named_columns(settings)
        if not has_labels:  # a run's file of lines is CoNLL, with or without its tags
            inputs = _inputs(path, settings, encoding, lambda start: not _has_texts(start, path, settings))
            return [each.example for each in inputs]
        content = read_content(path, encoding, named.wanted)
        table = table_reader.table_in(content, path, named) if isinstance(content, str) else content
        if table:
            return reader.with_named_tags(table_reader.sentences_in(table, named, has_tags=True), settings.labels)
        return reader.with_named_tags(_conll_sentences(str(content), path, settings, has_tags=True), settings.labels)

    def head_for(self, problem: Problem) -> Head | None:
        return reader.find_tags(problem.train) if problem.train else None

    def task_class(self) -> Any:
        from mtf_bert.tasks.tagging.task import Tagging

        return Tagging

    def prediction_files(self, examples: Sequence[Any], predictions: Sequence[Any]) -> Mapping[str, str]:
        sentences = (zip(each["words"], each["tags"], strict=True) for each in predictions)
        blocks = ("".join(f"{as_text(word)}\t{as_text(tag)}\n" for word, tag in each) + "\n" for each in sentences)
        return {"predictions.conll": "".join(blocks)}

    def prediction_keys(self, head: Head) -> Collection[str]:
        return "words", "tags", "entities"

    def as_example(self, value: Any, number: int) -> reader.Sentence | str:
        if isinstance(value, Mapping) and (column := table_reader.words_column(value, None)):
            value = list(map(str, container_in(value[column]) or ()))
        if isinstance(value, list | tuple) and all(isinstance(word, str) for word in value):
            return reader.Sentence(tuple(value))
        if isinstance(value, reader.Sentence):
            return value
        text, pair = as_texts(value)
        if pair is not None:
            raise UserError(f"input {number + 1} is a pair of texts, and tagging takes one. Give each by itself.")
        return text
