"""Counts what operations over named dimensions cost under a layout, by the rules that mtf lowers them with."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from mtf_bert.layout.plan import Plan
from mtf_bert.planner.workload import Workload

Dim = tuple[str, int]
Shape = tuple[Dim, ...]
Axes = frozenset[str]

FLOAT32 = 4
_MOST_SUMMING_BFLOAT16 = 8  # on a TPU, a larger group sums in float32


@dataclass
class Weight:
    name: str
    shape: Shape
    copies: int
    """How many blocks have one like it."""
    may_train: bool
    owed: set[Axes] = field(default_factory=set)
    """The mesh axes that its gradient is summed over, for each kind of use. Empty if it has no gradient."""
    is_cast: bool = False


def coordinates_on_a_device(plan: Plan, devices: int) -> dict[str, int]:
    """How far one device's processors reach along each axis. They are neighbours along the last axes."""
    left, reach = math.ceil(plan.size / devices), {}
    for axis, size in reversed(plan.mesh.items()):
        reach[axis], left = min(left, size), math.ceil(left / size)
    return reach


class Tally:
    """Each method counts an operation of one micro-batch with its gradient. Work and memory are one device's."""

    def __init__(self, workload: Workload, plan: Plan, devices: int, on_tpu: bool) -> None:
        self.workload, self.plan, self.reach = workload, plan, coordinates_on_a_device(plan, devices)
        self._axis_of = {name: axis for name, axis in plan.rules.items() if plan.mesh[axis] > 1}
        self._parts = {name: plan.parts(name) for name in self._axis_of}
        self.weights: dict[str, Weight] = {}
        self.flops = self.bytes_moved = self.kernels = self.kernels_in_graph = 0.0
        self.bytes_sent: Counter[Axes] = Counter()
        """By one processor."""
        self.exchanges: Counter[Axes] = Counter()
        self.bytes_kept = self.bytes_of_a_block = 0.0
        self.largest_result = 0.0
        """In values: kernels widen them to float32, whatever they are stored as."""
        self.has_gradient = False
        """Nothing below the lowest trained weight has one."""
        self.forward_passes = self._copies = 1
        self._turns, self.on_tpu = workload.num_accumulation_steps, on_tpu

    def axes(self, *shapes: Shape) -> Axes:
        return frozenset([self._axis_of[name] for shape in shapes for name, _ in shape if name in self._axis_of])

    def sliced(self, shape: Shape) -> int:
        """Values in one processor's slice, with its padding."""
        return math.prod([-(-size // self._parts.get(name, 1)) for name, size in shape])

    def sharers(self, axes: Axes) -> int:
        """Distinct slices on one device, of what differs along `axes`."""
        return math.prod([self.reach[axis] for axis in axes])

    def held(self, shape: Shape) -> int:
        return self.sliced(shape) * self.sharers(self.axes(shape))

    @contextlib.contextmanager
    def blocks(self, count: int, recomputed: bool, block_input: Shape) -> Iterator[None]:
        """What is counted inside stands for `count` blocks."""
        kept_before, self._copies, self.forward_passes = self.bytes_kept, count, 1 + recomputed
        yield
        if recomputed and self.bytes_kept > kept_before:
            self.bytes_of_a_block = max(self.bytes_of_a_block, (self.bytes_kept - kept_before) / count)
            self.bytes_kept = kept_before
            self.keep(block_input)
        self._copies = self.forward_passes = 1

    def weight(self, name: str, shape: Shape, *used_over: Shape) -> Weight:
        """A weight that is applied all along `used_over`. With none, it is never used."""
        may_train = self.workload.trains(name, math.prod(size for _, size in shape))
        weight = self.weights.setdefault(name, Weight(name, shape, self._copies, may_train))
        if used_over and may_train:
            weight.owed.add(self.axes(*used_over) - self.axes(shape))
            self.has_gradient = True
        return weight

    def keep(self, shape: Shape, width: int = 0) -> None:
        """The backward pass reads this tensor."""
        self.bytes_kept += self.has_gradient * self._copies * self.held(shape) * (width or self.workload.bytes_a_value)

    def _run(self, times: int, axes: Axes, values: float, result: float, width: int = 0) -> None:
        """A kernel that reads and writes so many `values` on each processor that differs along `axes`."""
        calls, width = times * self._copies * self.sharers(axes), width or self.workload.bytes_a_value
        self.kernels_in_graph += calls
        self.kernels += calls * self._turns
        self.bytes_moved += calls * self._turns * values * width
        self.largest_result = max(self.largest_result, result * self.sharers(axes))

    def _passes(self, backward: int = 1) -> int:
        return self.forward_passes + backward if self.has_gradient else 1

    def pointwise(self, shape: Shape, count: int = 1, width: int = 0) -> None:
        """Kernels that read about two tensors of `shape` and write one."""
        self._run(count * self._passes(), self.axes(shape), 2.5 * self.sliced(shape), self.sliced(shape), width)

    def send(self, axes: Axes, amount: float, times: int) -> None:
        if axes and times:
            self.bytes_sent[axes] += round(amount * times)
            self.exchanges[axes] += times

    def group_size(self, axes: Axes) -> int:
        return math.prod([self.plan.mesh[axis] for axis in axes])

    def slices_to_gather(self, axes: Axes) -> int:
        """That each processor sends. On a TPU, mtf gathers by an all-reduce of the whole."""
        return (self.group_size(axes) - 1) * (2 if self.on_tpu else 1)

    def _summed_width(self, axes: Axes, width: int) -> int:
        stays_narrow = self.workload.precision == "bfloat16" and self.group_size(axes) <= _MOST_SUMMING_BFLOAT16
        return FLOAT32 if self.on_tpu and not stays_narrow else width

    def _exchange(self, axes: Axes, slices: float, shape: Shape, width: int, forward: int, backward: int) -> None:
        times = forward * self._passes(0) + backward * self.has_gradient
        amount = slices * self.sliced(shape) * (width or self.workload.bytes_a_value)
        self.send(axes, amount, times * self._copies * self._turns)

    def all_reduce(self, shape: Shape, over: Shape, *, forward: int = 0, backward: int = 0, width: int = 0) -> None:
        """Sums over the split dimensions of `over` that `shape` lacks, so many times in each pass."""
        axes = self.axes(over) - self.axes(shape)
        self._exchange(axes, 2 - 2 / self.group_size(axes), shape, self._summed_width(axes, width), forward, backward)

    def gather(self, shape: Shape, dim: Dim, *, forward: int = 0, backward: int = 0, width: int = 0) -> None:
        axes = self.axes((dim,))
        self._exchange(axes, self.slices_to_gather(axes), shape, self._summed_width(axes, width), forward, backward)

    def all_to_all(self, shape: Shape, dim: Dim) -> None:
        axes = self.axes((dim,))
        self._exchange(axes, 1 - 1 / self.group_size(axes), shape, 0, 1, 1)

    def product(self, x: Shape, y: Shape, result: Shape, *, gradients: int = 2, width: int = 0) -> None:
        """An einsum, with the all-reduce of its result. Those of its gradients are the caller's: some can wait."""
        whole = tuple(dict.fromkeys(x + y))
        passes, sizes = self._passes(gradients), [self.sliced(each) for each in (x, y, result)]
        self.flops += 2 * self.held(whole) * passes * self._copies * self._turns
        self._run(passes, self.axes(whole), sum(sizes), max(sizes[0], sizes[2]), width)
        self.all_reduce(result, whole, forward=1, width=width)

    def lookup(self, table: Shape, dim: Dim, result: Shape, width: int = 0) -> None:
        """Rows of `table` along `dim`. A TPU multiplies by a one-hot instead."""
        self.flops += self.on_tpu * 2 * self.held((dim, *result)) * self._passes() * self._copies * self._turns
        values = self.sliced(result)
        self._run(self._passes(), self.axes(table, result), 2 * values + self.sliced(table) / 2, values, width)
        self.all_reduce(result, (dim,), forward=1, width=width)
