"""A session's variables, loaded and saved slice by slice."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from mtf_bert.compat import mtf, tf
from mtf_bert.compat.internals import master_of
from mtf_bert.runtime.portable import index_of
from mtf_bert.weights.bundle import Part
from mtf_bert.weights.warm_start import in_portions


class SessionVariables:
    """Make it in the session's graph, once that is lowered on a mesh which does not copy masters."""

    def __init__(self, session: tf.Session, lowering: mtf.Lowering) -> None:
        self._session = session
        self._masters = {each.op.name: each for each in tf.global_variables()}
        self._split = {master_of(var).op.name: each for var, each in lowering.variables.items() if not each.is_master}
        self.shapes = {name: tuple(each.shape.as_list()) for name, each in self._masters.items()}
        self.held_bytes = sum(math.prod(self.shapes[name]) * each.dtype.size for name, each in self._masters.items())
        self._reads: dict[int, tf.Tensor] = {}

    def _slices(self, name: str) -> dict[int, tf.Variable]:
        """Returns each of a split variable's own TensorFlow variables, by a processor that uses it."""
        distinct = {id(each): (n, each) for n, each in enumerate(self._split[name].laid_out_tensor.tensor_list)}
        return dict(distinct.values())

    def first_value(self, name: str) -> np.ndarray:
        value = self._masters[name].initializer.inputs[1]
        if value.op.type == "Fill":  # which needs no call to the session
            return np.broadcast_to(tf.get_static_value(value.op.inputs[1]), self.shapes[name])
        return self._session.run(value)

    def load(self, names: Iterable[str], given: dict[str, Callable[[], np.ndarray]]) -> None:
        """Sets the variables of these names: to what is `given`, or else to their first values."""
        names = list(names)
        drawn = [name for name in names if name not in given and name not in self._split]
        fed = {name: self.shapes[name] for name in names if name in given or name in self._split}
        with self._session.graph.as_default():  # all at once, since each addition makes the session copy its graph
            assignments = {name: self._assignments(name) for name in fed}
        self._session.run([self._masters[name].initializer for name in drawn])
        for portion in in_portions(fed):
            feeds: dict[tf.Tensor, np.ndarray] = {}
            for name in portion:
                values = [given[name]() if name in given else self.first_value(name)]
                if name in self._split:
                    values = self._split[name].slicing.cut(values[0], list(self._slices(name)))
                feeds |= {each.inputs[1]: x for each, x in zip(assignments[name], values, strict=True)}
            self._session.run([each for name in portion for each in assignments[name]], feeds)

    def _assignments(self, name: str) -> list[tf.Operation]:
        if name not in self._split:
            return [self._masters[name].initializer]
        slices = self._slices(name).values()
        return [tf.raw_ops.AssignVariableOp(resource=x.handle, value=tf.placeholder(x.dtype, x.shape)) for x in slices]

    def _fetches(self, name: str) -> dict[int, Any]:
        """Returns what reads each distinct slice, by a processor that holds it."""
        if name not in self._split:
            return {0: self._masters[name]}
        split, fetches = self._split[name], {}
        for processor, *_ in split.slicing.holders():
            each = split.laid_out_tensor.tensor_list[processor]
            if id(each) not in self._reads:
                self._reads[id(each)] = tf.raw_ops.ReadVariableOp(resource=each.handle, dtype=each.dtype)
            fetches[processor] = self._reads[id(each)]
        return fetches

    def readers(self, names: Iterable[str]) -> dict[str, Callable[[], np.ndarray]]:
        """Returns what makes a whole copy of each. Called in order, they hold only a few at a time."""
        with self._session.graph.as_default():
            fetches = {name: self._fetches(name) for name in names}
        portions = in_portions({name: self.shapes[name] for name in fetches})

        @functools.lru_cache(1)
        def fetched(portion: int) -> dict[str, dict[int, np.ndarray]]:
            return self._session.run({name: fetches[name] for name in portions[portion]})

        def read(portion: int, name: str) -> np.ndarray:
            slices = fetched(portion)[name]
            return self._joined(name, slices) if name in self._split else np.asarray(slices[0])

        return {name: functools.partial(read, n, name) for n, portion in enumerate(portions) for name in portion}

    def _joined(self, name: str, slices: dict[int, np.ndarray]) -> np.ndarray:
        slicing, whole = self._split[name].slicing, np.empty(self.shapes[name], self._masters[name].dtype.name)
        everything = [*map(range, whole.shape)]
        for processor, values in slices.items():
            whole[index_of(slicing.region(processor), everything)] = slicing.without_padding(values, processor)
        return whole

    def parts(self) -> list[Part]:
        readers = self.readers(self.shapes)
        return [Part(name, shape, [0] * len(shape), readers[name]) for name, shape in self.shapes.items()]
