"""A model's programs, one for each task and size of batch. All share their weights."""

import functools
import threading
from collections.abc import Callable

import numpy as np

from mtf_bert.backends.local import open_local
from mtf_bert.backends.pjrt import open_pjrt
from mtf_bert.compat import tf
from mtf_bert.config.mesh import LayoutSettings
from mtf_bert.executors.portable_graph import STEP
from mtf_bert.executors.portable_step import step_for
from mtf_bert.executors.session_variables import SessionVariables, describe
from mtf_bert.graph.context import GraphSettings
from mtf_bert.graph.step_definition import StepDefinition
from mtf_bert.graph.task import Task
from mtf_bert.graph.task_graph import Batching, TaskGraph
from mtf_bert.layout.plan import make_plan
from mtf_bert.weights.source import Source
from mtf_bert.weights.warm_start import WarmStart

Arrays = dict[str, np.ndarray]
Predictor = Callable[[Arrays], Arrays]


class SessionPrograms:
    """Runs the programs in TensorFlow sessions, on the local backend."""

    def __init__(self, source: Source, settings: LayoutSettings) -> None:
        backend = open_local(settings)
        self._source, self.plan = source, backend.plan
        self._settings = GraphSettings(source.config, False, self.plan, 0, settings.precision)
        self._graph = tf.Graph()
        self._session = tf.Session(graph=self._graph, config=backend.session_config())
        self._mesh_impl = backend.mesh_impl({})
        self._mesh_impl.copies_masters = False
        self.loaded: set[str] = set()

    def make(self, task: Task, batch: Arrays) -> Predictor:
        with self._graph.as_default(), tf.variable_scope(tf.get_variable_scope(), reuse=tf.AUTO_REUSE):
            feeds = {name: tf.placeholder(values.dtype, values.shape) for name, values in batch.items()}
            graph = TaskGraph(task, feeds, self._settings, self._mesh_impl, Batching())
            start = graph.warm_start(self._source)
            lowering, fetches = graph.lower(graph.result.outputs)
            lacking = describe(lowering, start.variables.keys() - self.loaded)
        SessionVariables(self._session, lacking).load({name: each.read for name, each in start.loaded.items()})
        self.loaded.update(lacking)
        return lambda values: self._session.run(fetches, {feeds[name]: x for name, x in values.items()})

    def close(self) -> None:
        self._session.close()


class PjrtPrograms:
    """Runs the programs with PJRT, on the devices of this process."""

    def __init__(self, source: Source, settings: LayoutSettings) -> None:
        self._backend = open_pjrt(settings, functools.partial(make_plan, settings.mesh_shape, settings.layout))
        self._backend.arrange()
        self._source, self.plan = source, self._backend.plan
        self._settings = GraphSettings(source.config, False, self.plan, 0, settings.precision)
        self.loaded: set[str] = set()
        self._using_devices = threading.Lock()

    def make(self, task: Task, batch: Arrays) -> Predictor:
        processors = self._backend.processors
        with self._using_devices:
            step = step_for(self._backend, StepDefinition(task, self._settings, Batching()), batch)
            stored, written = WarmStart.checked(self._source, step.wanted).loaded, step.written
            compiled = processors.compile(written.program, written.inputs)
            for name, variable in written.variables.items():
                if name not in self.loaded:
                    read = stored[name].read if name in stored else variable.initial_value
                    processors.put(name, variable.slicing, read())
                    self.loaded.add(name)

        def predict(values: Arrays) -> Arrays:
            with self._using_devices:
                return processors.run(compiled, values | {STEP: 0})

        return predict

    def close(self) -> None:
        self._backend.processors.devices.forget_slices()
