"""Runs tasks over rows on the local backend. All its graphs share their weights."""

import math
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from mtf_bert.compat import tf
from mtf_bert.data.rows import RowFormat
from mtf_bert.data.stream import IS_REAL
from mtf_bert.serving.rows import power_of_two, row_length
from mtf_bert.sharding.backend import Backend
from mtf_bert.text.windows import Row
from mtf_bert.training.context import Context
from mtf_bert.training.task import Task, all_features
from mtf_bert.training.task_graph import Batching, TaskGraph
from mtf_bert.weights.source import Source
from mtf_bert.weights.warm_start import WarmStart

_TOKENS_A_BATCH = 2048
_BATCHES_AT_ONCE = 2  # one leaves cores idle between its matrix products


def _row_format(task: Task, rows: Sequence[Row], length: int) -> RowFormat:
    features = all_features(task)
    form = RowFormat.of(features, rows, length, task.feature_examples())
    padded = [name for name, dims in features.items() if dims and dims[0] in task.padded_dims]
    return replace(form, shapes={**form.shapes, **{name: (power_of_two(*form.shapes[name]),) for name in padded}})


class Engine:
    """Dimensions are static, so it lowers a graph for each size of batch that it meets. Sizes are few."""

    def __init__(self, source: Source, backend: Backend, precision: str) -> None:
        self._source, self._backend, self._precision = source, backend, precision
        self._graph = tf.Graph()
        self._session = tf.Session(graph=self._graph, config=backend.session_config())
        self._mesh_impl = backend.mesh_impl({})
        self._mesh_impl.restores_all_at_once = False
        self._lowered: dict[Any, tuple[dict[str, tf.Tensor], dict[str, tf.Tensor]]] = {}
        self._loaded: set[str] = set()
        self._building = threading.Lock()

    def _lower(self, task: Task, batch: dict[str, np.ndarray]) -> tuple[dict[str, tf.Tensor], dict[str, tf.Tensor]]:
        with self._graph.as_default(), tf.variable_scope(tf.get_variable_scope(), reuse=tf.AUTO_REUSE):
            feeds = {name: tf.placeholder(values.dtype, values.shape) for name, values in batch.items()}
            context = Context(self._source.config, False, self._backend.plan, 0, self._precision)
            graph = TaskGraph(task, feeds, context, self._mesh_impl, Batching())
            start = graph.warm_start(self._source)
            lowering, fetches = graph.lower(graph.result.outputs)
            self._load(start, {variable.name: slices for variable, slices in lowering.variables.items()})
        return feeds, fetches

    def _load(self, start: WarmStart, slices: Mapping[str, Any]) -> None:
        """In portions, so that only a few variables are ever held both whole and in slices."""
        for names in start.portions(name for name in start.variables if name not in self._loaded):
            if absent := [start.variables[name].initializer for name in names if name not in start.stored]:
                self._session.run(absent)
            start.load(self._session, names)
            if split := [slices[name] for name in names if name in slices and slices[name].spare_master is not None]:
                self._session.run([each.copy_master_to_slices for each in split])
                self._session.run([each.release_master() for each in split])
            self._loaded.update(names)

    def _batch_shape(self, longest: int, rows: int, max_length: int) -> tuple[int, int]:
        plan, length, size = self._backend.plan, row_length(longest), 1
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
        """Each with its rows' numbers. The longest come first, so that a batch holds rows of about one length."""
        waiting = sorted(range(len(rows)), key=lambda number: len(rows[number]["input_ids"]))
        size = length = 0
        while waiting:
            if len(waiting) > size:  # the last few are not worth a graph of their own
                size, length = self._batch_shape(len(rows[waiting[-1]]["input_ids"]), len(rows), max_length)
            numbers = [waiting.pop() for _ in range(min(size, len(waiting)))]
            taken = [rows[number] for number in numbers]
            batch = _row_format(task, taken, length).arrays(taken, size)
            yield numbers, batch | {IS_REAL: np.ones(size, np.float32)}

    def outputs(self, task: Task, rows: Sequence[Row], max_length: int) -> list[dict[str, np.ndarray]]:
        """Each row's, in order."""
        results: dict[int, dict[str, np.ndarray]] = {}
        running: deque[tuple[list[int], Future[dict[str, np.ndarray]]]] = deque()

        def collect(leaving: int) -> None:
            while len(running) > leaving:
                numbers, computing = running.popleft()
                computed = computing.result()
                results.update({n: {name: x[at] for name, x in computed.items()} for at, n in enumerate(numbers)})

        with ThreadPoolExecutor(_BATCHES_AT_ONCE) as pool:
            for numbers, batch in self._batches(task, rows, max_length):
                key = (
                    type(task),
                    getattr(task, "name", None),
                    task.graph_variant(),
                    *(x.shape for x in batch.values()),
                )
                collect(_BATCHES_AT_ONCE if key in self._lowered else 0)  # lowering may write variables
                with self._building:
                    if key not in self._lowered:
                        self._lowered[key] = self._lower(task, batch)
                feeds, fetches = self._lowered[key]
                fed = {feeds[name]: values for name, values in batch.items()}
                running.append((numbers, pool.submit(self._session.run, fetches, fed)))
            collect(0)
        return [results[number] for number in range(len(rows))]

    def close(self) -> None:
        self._session.close()
