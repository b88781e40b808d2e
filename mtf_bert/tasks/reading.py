"""Reads a file's examples, or its inputs, as a kind of task does."""

from collections.abc import Iterable, Sequence
from typing import Any

from mtf_bert.messages import UserError
from mtf_bert.tasks.kind import TaskKind
from mtf_bert.text.columns import accounting
from mtf_bert.text.inputs import InferenceInput, single_texts, stream_inputs


def examples_in(kind: TaskKind, path: str, settings: Any, encoding: str | None, has_labels: bool) -> Sequence[Any]:
    """Returns what the kind reads, and names the columns of a table that it did not take."""
    with accounting(settings.ignore_columns, has_labels=has_labels, takes_pairs=kind.takes_pairs):
        return kind.read(path, settings, encoding, has_labels)


def table_inputs(kind: TaskKind, path: str, settings: Any, encoding: str | None) -> Iterable[InferenceInput]:
    """Yields a table's rows, or a file's lines."""
    inputs = stream_inputs(path, settings, encoding, kind.takes_pairs, kind.files.input_columns)
    return inputs if kind.takes_pairs else single_texts(inputs)


def all_inputs(kind: TaskKind, path: str, settings: Any, encoding: str | None) -> list[Any]:
    """Returns the examples of a run's --predict_file, read as `mtf-bert predict` reads a table or lines."""
    inputs = table_inputs(kind, path, settings, encoding)
    examples = [kind.as_example(each.example, number) for number, each in enumerate(inputs)]
    if not examples:
        raise UserError(f"{path} is empty.")
    return examples
