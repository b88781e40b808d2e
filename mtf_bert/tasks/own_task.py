"""Makes the user's own `Task` ready to serve, where there are no training examples to learn its features from."""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mtf_bert.graph.task import Task
from mtf_bert.messages import UserError, quote
from mtf_bert.text.inputs import InferenceInput, as_texts, inputs_in, open_inputs
from mtf_bert.text.rows import RowStream, column_key
from mtf_bert.tokenization.tokenizer import Row
from mtf_bert.weights.source import Source


def described(task: Task, rows: Sequence[Row]) -> dict[str, Any]:
    """Returns what a run stores of its task. None of the training data is in it."""
    from mtf_bert.data.row_records import RowFormat

    form = RowFormat.of(task.features(), rows, 1, task.feature_examples())
    zeros = {name: np.zeros(shape, form.dtype(name)).tolist() for name, shape in form.shapes.items()}
    return {"name": type(task).__name__, "feature_examples": zeros}


def with_features(source: Source, task: object) -> Task:
    """Returns a copy of the task that knows the features that it had in the source's run."""
    if not isinstance(task, Task):
        raise UserError(f"task is {quote(task)}. Give an instance of your mtf_bert.Task, such as task=MyTask().")
    if not (stored := source.own_task):
        return task
    samples, served = {**task.feature_examples(), **stored.feature_examples}, copy.copy(task)
    object.__setattr__(served, "feature_examples", lambda: samples)  # the task may be a frozen dataclass
    return served


def _encodes_dicts(task: Task) -> bool:
    return type(task).encode is Task.encode


def as_example(task: Task, value: Any) -> Any:
    """Lets a bare text, or a pair, stand for the dict that the default `encode` takes."""
    if isinstance(value, Mapping) or not _encodes_dicts(task):
        return value
    return dict(zip(("text", "text_pair"), as_texts(value), strict=True))


def _feature(cell: Any, name: str, dims: Sequence[str], place: str) -> Any:
    try:
        values = np.array(json.loads(cell) if isinstance(cell, str) else cell)
    except (ValueError, RecursionError):
        values = np.array(None)
    if values.dtype.kind not in "bif" or values.ndim != len(dims) or not np.isfinite(values).all():
        needed = "a list of numbers" if dims else "a number"
        raise UserError(f"{place} has {quote(cell)} in {quote(name)}, where the task needs {needed}. Correct it.")
    return values.tolist()


def read_inputs(task: Task, path: str, settings: Any) -> Iterator[InferenceInput]:
    """Yields each row or line as an example. A task with its own `encode` gets them as they are."""
    with open_inputs(path, settings, settings.encoding) as rows:
        if not _encodes_dicts(task):
            if isinstance(rows, RowStream):
                yield from (InferenceInput(row.cells, row.cells) for row in rows.rows)
            else:
                yield from (InferenceInput(line, {"text": line}) for line in rows)
            return
        features = {column_key(name): (name, dims) for name, dims in task.features().items()}
        for texts, cells in inputs_in(rows, path, settings, True, also_taken=features):
            example = {"text": texts.text, "text_pair": texts.pair}
            for column, cell in cells.items():
                if (feature := features.get(column_key(column))) and cell not in ("", None):
                    example[feature[0]] = _feature(cell, *feature, texts.place)
            yield InferenceInput(example, cells)
