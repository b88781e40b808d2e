"""Tagging, as the commands see it."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mtf_bert.config.heads import Head
from mtf_bert.messages import warn
from mtf_bert.tasks.class_weights import balanced
from mtf_bert.tasks.kind import TaskKind
from mtf_bert.tasks.problem import Paths, Problem
from mtf_bert.tasks.tagging import conllu_reader, reader, table_reader
from mtf_bert.text.inputs import Input, as_texts, inputs_in, open_inputs, read_inputs, single_texts
from mtf_bert.text.rows import Row, RowStream, column_key
from mtf_bert.text.spreadsheets import as_text
from mtf_bert.text.tables import USUAL_LABEL, Table, is_json_table, json_table, read_content
from mtf_bert.text.unsupported import is_conllu, refuse_lookalikes


def _columns(settings: Any) -> tuple[str | None, str | None]:
    """Returns the columns of words and of tags, or None for each that the user has not named."""
    words, tags = settings.text_column, ",".join(getattr(settings, "label_column", [USUAL_LABEL]))
    return None if words == "text" else words, None if tags == USUAL_LABEL else tags


def _content(path: str, settings: Any, encoding: str | None) -> Table | str:
    content = read_content(path, encoding, settings.text_column)
    return json_table(content, path) if isinstance(content, str) and is_json_table(content) else content


def _sentences(content: Table | str, path: str, settings: Any, has_tags: bool) -> Sequence[reader.Sentence]:
    words, tags = _columns(settings)
    if isinstance(content, Table):
        return table_reader.sentences_in(content, words, tags, has_tags)
    if is_conllu(content):
        return conllu_reader.parse_conllu(content, path, (tags or conllu_reader.USUAL_COLUMN) if has_tags else None)
    refuse_lookalikes(content, path)
    number = int(tags) if tags and re.fullmatch(r"[1-9]\d{0,5}", tags, re.ASCII) else None
    if has_tags and (words or (tags and not number)):
        warn(f"{path} is a CoNLL file, whose columns have no names, so the flags that name them do nothing.")
    return reader.parse_conll(content, path, has_tags, number)


def _has_only_texts(table: Table, settings: Any) -> bool:
    return not (table.rows and table_reader.words_column(table.rows[0].cells, _columns(settings)[0]))


def _listed_words(stream: RowStream, column: str) -> Iterable[Input]:
    for line, cells in stream.rows:
        row = Row(line, {column_key(name): cell for name, cell in cells.items()})
        table = Table(stream.path, [column], [row], unit=stream.unit)
        yield Input(table_reader.sentences_in(table, column, None, has_tags=False)[0], cells)


class TaggingKind(TaskKind):
    name, takes_pairs = "tagging", False

    def likeness(self, path: str, start: str) -> int:
        name = os.path.basename(path).lower()
        if is_conllu(start) or (reader.looks_tagged(start) and ".csv" not in name):
            return 4
        return 2 * bool(re.search(r"conll|\.(iob|bio)", name) and reader.could_be_conll(start))

    def recognises_row(self, row: Mapping[str, Any], settings: Any) -> bool:
        return table_reader.has_tagged_words(row, *_columns(settings))

    def column_flags(self, settings: Any) -> Collection[str]:
        return "text_column", "label_column"

    def read(self, path: str, settings: Any, encoding: str | None, has_labels: bool) -> Sequence[Any]:
        content = _content(path, settings, encoding)
        if not has_labels and isinstance(content, Table) and _has_only_texts(content, settings):
            return read_inputs(content, path, settings, self.takes_pairs)
        return reader.with_named_tags(_sentences(content, path, settings, has_labels), settings.labels)

    def split_keys(self, examples: Sequence[Any], settings: Any) -> Iterable[tuple[str, Collection[str]]]:
        return ((" ".join(each.words), each.tags) for each in examples)

    def texts_of(self, example: reader.Sentence) -> Sequence[str]:
        return (" ".join(example.words),)

    def head_for(self, problem: Problem) -> Head | None:
        return reader.find_tags(problem.train) if problem.train else None

    def reuse(self, stored: Head, wanted: Head, trains: bool) -> Head | None:
        return stored if set(wanted.labels) <= set(stored.labels) else super().reuse(stored, wanted, trains)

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
        return replace(problem, train=checked(problem.train), evaluations=evaluations)

    def balanced_weights(self, problem: Problem) -> np.ndarray:
        assert problem.head
        counts = Counter(tag for each in problem.train for tag in each.tags)
        return balanced(np.array([counts[tag] for tag in problem.head.labels]))

    def task_class(self) -> Any:
        from mtf_bert.tasks.tagging.task import Tagging

        return Tagging

    def prediction_files(self, examples: Sequence[Any], predictions: Sequence[Any]) -> Mapping[str, str]:
        sentences = (zip(each["words"], each["tags"], strict=True) for each in predictions)
        blocks = ("".join(f"{as_text(word)}\t{as_text(tag)}\n" for word, tag in each) + "\n" for each in sentences)
        return {"predictions.conll": "".join(blocks)}

    def read_inputs(self, path: str, has_format: bool, settings: Any) -> Iterable[Input]:
        def is_conll(start: str) -> bool:
            return not is_json_table(start) and (
                has_format or is_conllu(start) or reader.looks_tagged(start[: 1 << 16])
            )

        with open_inputs(path, settings, settings.encoding, is_conll) as rows:
            if isinstance(rows, str):
                yield from map(Input, _sentences(rows, path, settings, has_tags=False))
                return
            if isinstance(rows, RowStream) and (first := next(rows.rows, None)):
                rows = rows._replace(rows=itertools.chain([first], rows.rows))
                cells = {column_key(name): cell for name, cell in first.cells.items()}
                if column := table_reader.words_column(cells, _columns(settings)[0]):
                    yield from _listed_words(rows, column)
                    return
            yield from single_texts(inputs_in(rows, path, settings, False))

    def prediction_keys(self, head: Head) -> Collection[str]:
        return "words", "tags", "entities"

    def as_example(self, value: Any, number: int) -> reader.Sentence | str:
        if isinstance(value, Mapping) and (column := table_reader.words_column(value, None)):
            value = value[column]
        if isinstance(value, list | tuple) and all(isinstance(word, str) for word in value):
            return reader.Sentence(tuple(value))
        return value if isinstance(value, reader.Sentence) else as_texts(value)[0]
