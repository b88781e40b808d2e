"""Runs tasks over rows on a mesh of this machine's devices, in batches of a few sizes."""

import functools
import math
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from mtf_bert.config.mesh import LayoutSettings
from mtf_bert.config.variable_names import head_scope
from mtf_bert.data.row_records import RowFormat
from mtf_bert.data.stream import IS_REAL
from mtf_bert.families.stored import Stored
from mtf_bert.graph.task import Outputs, Task, all_features
from mtf_bert.messages import UserError
from mtf_bert.plain.weights import embedder_weights, weight_records
from mtf_bert.serving.encoder import CLOSED
from mtf_bert.serving.programs import PjrtPrograms, Predictor, SessionPrograms
from mtf_bert.serving.row_sharing import joined, power_of_two, row_length, share_rows
from mtf_bert.tasks.inspection import SharingTask
from mtf_bert.tokenization.tokenizer import Row
from mtf_bert.weights.source import Source

_TOKENS_A_BATCH = 2048
_BATCHES_AT_ONCE = 2  # one leaves cores idle between its matmuls


def _row_format(task: Task, rows: Sequence[Row], length: int) -> RowFormat:
    features = all_features(task)
    form = RowFormat.of(features, rows, length, task.feature_examples())
    padded = [name for name, dims in features.items() if dims and dims[0] in task.padded_dims]
    return replace(form, shapes={**form.shapes, **{name: (power_of_two(*form.shapes[name]),) for name in padded}})


def _servable(source: Source) -> Mapping[str, Stored]:
    """Leaves out what only training reads, such as an objective's extra encoders. The user's own task may read any."""
    if source.own_task:
        return source.tensors()
    known = weight_records(source.config, source.heads)
    if source.embedder:
        known |= embedder_weights(source.embedder, source.config.d_model)
    heads = tuple(f"{head_scope(name)}/" for name in source.heads)  # some have layers of their own
    return {name: each for name, each in source.tensors().items() if name in known or name.startswith(heads)}


class MeshEngine:
    """Runs tasks on a loaded model. Dimensions are static, so it lowers a graph for each of a few batch shapes."""

    def __init__(self, source: Source, settings: LayoutSettings) -> None:
        """Reads the weights now, so that the model keeps working whatever happens to its files."""
        stored = _servable(source)
        self._unplaced = {name: each.read() for name, each in stored.items()}
        self._has_experts = source.config.has_experts
        held = {
            name: Stored(x.shape, functools.partial(self._unplaced.__getitem__, name)) for name, x in stored.items()
        }
        source = replace(source, tensors=lambda: held)
        self._programs = (PjrtPrograms if settings.platform else SessionPrograms)(source, settings)
        self._lowered: dict[Any, Predictor] = {}
        self._building = threading.Lock()
        self._is_closed = False

    def _batch_shape(self, longest: int, rows: int, max_length: int) -> tuple[int, int]:
        plan, length, size = self._programs.plan, row_length(longest), 1
        length = min(length + -length % (plan.parts("seq") * plan.parts("memory_seq")), max_length)
        if longest > max_length:  # a row of several segments
            length *= power_of_two(math.ceil(longest / max_length))
        while size < rows:
            size *= 8
        size = min(size, max(_TOKENS_A_BATCH // length, 1))
        return size + -size % plan.parts("batch"), length

    def _batches(
        self, task: Task, rows: Sequence[Row], max_length: int
    ) -> Iterator[tuple[list[int], dict[str, np.ndarray]]]:
        """Yields each batch with its rows' numbers.

        Rows go longest first, so that a batch's rows have similar lengths.
        """
        waiting = sorted(range(len(rows)), key=lambda number: len(rows[number]["input_ids"]))
        size = length = 0
        while waiting:
            if len(waiting) > size:  # the last few are not worth a graph of their own
                size, length = self._batch_shape(len(rows[waiting[-1]]["input_ids"]), len(rows), max_length)
            numbers = [waiting.pop() for _ in range(min(size, len(waiting)))]
            taken = [rows[number] for number in numbers]
            batch = _row_format(task, taken, length).arrays(taken, size)
            yield numbers, batch | {IS_REAL: np.ones(size, np.float32)}

    def outputs(self, task: Task, rows: Sequence[Row], max_length: int) -> Iterator[tuple[int, Outputs]]:
        """Yields each row's number and its outputs, as they are computed."""
        if self._is_closed:
            raise UserError(CLOSED)
        if not isinstance(task, SharingTask):
            yield from self._outputs(task, rows, max_length)
            return
        lengths = [len(row["input_ids"]) for row in rows]
        groups = share_rows(lengths, max_length, 1 if self._has_experts else task.most_texts)
        shared = [joined([rows[number] for number in group]) for group in groups]
        for row, outputs in self._outputs(task, shared, max_length):
            for place, (number, first) in enumerate(zip(groups[row], shared[row]["firsts"], strict=True)):
                yield number, task.of_text(outputs, place, slice(first, first + lengths[number]))

    def _outputs(self, task: Task, rows: Sequence[Row], max_length: int) -> Iterator[tuple[int, Outputs]]:
        running: deque[tuple[list[int], Future[dict[str, np.ndarray]]]] = deque()

        def collect(leaving: int) -> Iterator[tuple[int, Outputs]]:
            while len(running) > leaving:
                numbers, computing = running.popleft()
                computed = computing.result()
                yield from ((n, {name: x[at] for name, x in computed.items()}) for at, n in enumerate(numbers))

        with ThreadPoolExecutor(_BATCHES_AT_ONCE) as pool:
            for numbers, batch in self._batches(task, rows, max_length):
                key = (
                    type(task),
                    getattr(task, "name", None),
                    task.graph_variant(),
                    *(x.shape for x in batch.values()),
                )
                yield from collect(_BATCHES_AT_ONCE if key in self._lowered else 0)  # lowering may write variables
                with self._building:
                    if key not in self._lowered:
                        self._lowered[key] = self._programs.make(task, batch)
                        for name in self._programs.loaded:
                            self._unplaced.pop(name, None)
                running.append((numbers, pool.submit(self._lowered[key], batch)))
            yield from collect(0)

    def close(self) -> None:
        self._is_closed = True
        self._unplaced.clear()
        self._programs.close()
