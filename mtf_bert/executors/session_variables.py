"""A session's variables, loaded and saved slice by slice."""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from mtf_bert.compat import mtf, tf
from mtf_bert.compat.internals import master_of
from mtf_bert.compat.sessions import by_names
from mtf_bert.process import read_ahead
from mtf_bert.weights.bundle import Part
from mtf_bert.weights.warm_start import in_portions
from mtf_bert.xla.portable import Slicing, index_of


class Holder(NamedTuple):
    """The names that set and read one TensorFlow variable."""

    processor: int
    """One that uses it."""
    assignment: str
    value: str
    """What the assignment takes, unless it is fed."""
    read: str


class Variable(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    slicing: Slicing | None
    """None where the master is the only holder."""
    holders: list[Holder]
    first_value: str
    starts_by_itself: bool
    """Whether its assignments, left unfed, give it its first value."""


def _slice_holders(slices: list[tf.Variable], zero: Callable[[tf.DType], tf.Tensor]) -> list[Holder]:
    holders, shape = [], tf.constant(slices[0].shape.as_list(), tf.int64)
    for processor, each in {id(each): (n, each) for n, each in reversed([*enumerate(slices)])}.values():
        with tf.device(each.device):
            zeros = tf.raw_ops.Fill(dims=shape, value=zero(each.dtype))
            assignment = tf.raw_ops.AssignVariableOp(resource=each.handle, value=zeros)
            read = tf.raw_ops.ReadVariableOp(resource=each.handle, dtype=each.dtype)
        holders.append(Holder(processor, assignment.name, zeros.name, read.name))
    return holders


def describe(lowering: mtf.Lowering, names: Collection[str] | None = None) -> dict[str, Variable]:
    """Adds what loads and saves the default graph's variables. It must be lowered on a mesh that copies no masters."""
    split = {master_of(var).op.name: each for var, each in lowering.variables.items() if not each.is_master}
    zero, found = functools.cache(lambda dtype: tf.zeros([], dtype)), {}
    for master in tf.global_variables():
        name, first = master.op.name, master.initializer.inputs[1]
        if names is not None and name not in names:
            continue
        slicing, starts_by_itself = None, True
        holders = [Holder(0, master.initializer.name, first.name, tf.get_default_graph().as_graph_element(master).name)]
        if name in split:
            slicing, holders = split[name].slicing, _slice_holders(split[name].laid_out_tensor.tensor_list, zero)
            constant = first.op.inputs[1] if first.op.type == "Fill" else first
            starts_by_itself = constant.op.type == "Const" and not tf.get_static_value(constant).any()
        shape, dtype = tuple(master.shape.as_list()), master.dtype.base_dtype.name
        found[name] = Variable(shape, dtype, slicing, holders, first.name, starts_by_itself)
    return found


class SessionVariables:
    def __init__(self, session: tf.Session, variables: Mapping[str, Variable]) -> None:
        self._session, self._variables = session, variables
        self.shapes = {name: each.shape for name, each in variables.items()}

    def held_bytes(self, names: Collection[str]) -> int:
        return sum(math.prod(self.shapes[name]) * np.dtype(self._variables[name].dtype).itemsize for name in names)

    def first_value(self, name: str) -> np.ndarray:
        return by_names(self._session, fetches=[self._variables[name].first_value])()[0]

    def load(self, given: Mapping[str, Callable[[], np.ndarray]]) -> None:
        """Sets each variable to what is `given`, or else to its first value."""
        variables = self._variables
        fed = {name: each.shape for name, each in variables.items() if name in given or not each.starts_by_itself}

        def read(portion: list[str]) -> dict[Holder, np.ndarray]:
            drawn = [name for name in portion if name not in given]
            firsts = by_names(self._session, fetches=[variables[x].first_value for x in drawn])() if drawn else []
            values, feeds = dict(zip(drawn, firsts, strict=True)), dict[Holder, np.ndarray]()
            for name in portion:
                each, whole = variables[name], given[name]() if name in given else values.pop(name)
                processors = [holder.processor for holder in each.holders]
                slices = each.slicing.cut(whole, processors) if each.slicing else [np.asarray(whole, each.dtype)]
                feeds |= zip(each.holders, slices, strict=True)
            return feeds

        def assign(feeds: Mapping[Holder, np.ndarray], others: Collection[Holder] = ()) -> None:
            if targets := [each.assignment for each in (*feeds, *others)]:
                by_names(self._session, [each.value for each in feeds], targets=targets)(*feeds.values())

        with ThreadPoolExecutor(1) as pool:  # the session's first call places its graph, which takes a while
            unfed = [holder for name, each in variables.items() if name not in fed for holder in each.holders]
            starting = pool.submit(assign, {}, unfed)
            for feeds in read_ahead(read, in_portions(fed)):
                starting.result()
                assign(feeds)
                del feeds
            starting.result()

    def _fetch(self, names: list[str]) -> dict[str, np.ndarray]:
        reads: dict[tuple[str, int], str] = {}
        for name in names:
            slicing, holders = self._variables[name].slicing, self._variables[name].holders
            reads |= {
                (name, x.processor): x.read for x in holders if not slicing or x.processor in slicing.first_holders
            }
        found: dict[str, np.ndarray] = {}
        for (name, processor), values in zip(reads, by_names(self._session, fetches=[*reads.values()])(), strict=True):
            shape, dtype, slicing = self._variables[name][:3]
            if slicing is None:
                found[name] = np.asarray(values)
                continue
            whole = found.setdefault(name, np.empty(shape, dtype))
            place = index_of(slicing.region(processor), [*map(range, shape)])
            whole[place] = slicing.without_padding(np.asarray(values), processor)
        return found

    def readers(self, names: Collection[str]) -> dict[str, Callable[[], np.ndarray]]:
        """Returns what makes a whole copy of each, to be called once and in order. Only a few are held at a time."""
        fetched = read_ahead(self._fetch, in_portions({name: self.shapes[name] for name in names}))
        held: dict[str, np.ndarray] = {}

        def read(name: str) -> np.ndarray:
            while name not in held:
                held.update(next(fetched))
            return held.pop(name)

        return {name: functools.partial(read, name) for name in names}

    def parts(self, names: Collection[str]) -> list[Part]:
        readers = self.readers(names)
        return [Part(name, self.shapes[name], [0] * len(self.shapes[name]), readers[name]) for name in names]
