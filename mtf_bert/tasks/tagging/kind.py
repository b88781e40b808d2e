"""Tagging, as the commands see it."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from mtf_bert.config.heads import Head
from mtf_bert.tasks.kind import TaskKind
from mtf_bert.tasks.problem import Paths, Problem
from mtf_bert.tasks.tagging import reader
from mtf_bert.text.inputs import as_texts, read_inputs
from mtf_bert.text.spreadsheets import as_text
from mtf_bert.text.tables import read_table_text


def _tag_column(settings: Any) -> int | None:
    number = ",".join(settings.label_column)
    return int(number) if re.fullmatch(r"[1-9]\d{0,5}", number, re.ASCII) else None


class TaggingKind(TaskKind):
    name, takes_pairs = "tagging", False

    def likeness(self, path: str, start: str) -> int:
        name = os.path.basename(path).lower()
        if reader.looks_tagged(start) and ".csv" not in name:
            return 4
        return 2 * bool(re.search(r"conll|\.(iob|bio)", name) and reader.could_be_conll(start))

    def column_flags(self, settings: Any) -> Collection[str]:
        return ("label_column",) if _tag_column(settings) else ()

    def read(self, path: str, settings: Any, encoding: str | None, has_labels: bool) -> Sequence[reader.Sentence]:
        return reader.read_conll(path, encoding, has_labels, _tag_column(settings))

    def head_for(self, problem: Problem) -> Head | None:
        return reader.find_tags(problem.train) if problem.train else None

    def reuse(self, stored: Head, wanted: Head, trains: bool) -> Head | None:
        return stored if set(wanted.labels) <= set(stored.labels) else super().reuse(stored, wanted, trains)

    def prepare(self, problem: Problem, head: Head, paths: Paths, is_resumed: bool) -> Problem:
        for sentences in (problem.train, *problem.evaluations.values()):
            reader.check_tags(sentences, head)
        return problem

    def task_class(self) -> Any:
        from mtf_bert.tasks.tagging.task import Tagging

        return Tagging

    def prediction_files(self, examples: Sequence[Any], predictions: Sequence[Any]) -> Mapping[str, str]:
        sentences = (zip(each["words"], each["tags"], strict=True) for each in predictions)
        blocks = ("".join(f"{as_text(word)}\t{as_text(tag)}\n" for word, tag in each) + "\n" for each in sentences)
        return {"predictions.conll": "".join(blocks)}

    def read_inputs(self, path: str, has_format: bool, settings: Any) -> Sequence[Any]:
        text = read_table_text(path, settings.encoding)
        if has_format or reader.looks_tagged(text[: 1 << 16]):
            return reader.parse_conll(text, path, has_tags=False)
        return read_inputs(text, path, settings, self.takes_pairs)

    def as_example(self, value: Any, number: int) -> reader.Sentence | str:
        if isinstance(value, list | tuple) and all(isinstance(word, str) for word in value):
            return reader.Sentence(tuple(value))
        return value if isinstance(value, reader.Sentence) else as_texts(value)[0]
