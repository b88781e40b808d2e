"""Counts what operations over named dimensions cost under a layout, by the rules that mtf lowers them with."""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from mtf_bert.config.limits import BUCKET_BYTES
from mtf_bert.config.weight_record import Dim, Dims, Weight
from mtf_bert.layout.plan import Plan
from mtf_bert.planner.workload import Workload

Axes = frozenset[str]

FLOAT32 = 4
_LARGEST_16_BIT_GROUP = 8  # on a TPU and on PJRT, a larger group sums in float32


@dataclass
class WeightUse:
    """How a step stores and reads a weight."""

    record: Weight
    stored: Dims
    """It differs from `shape` where the weight is split over the batch's axis."""
    copies: int
    """How many blocks have one like it."""
    may_train: bool
    owed: set[Axes] = field(default_factory=set)
    """The mesh axes that its gradient is summed over, for each kind of use. Empty if it has no gradient."""
    widths: set[int] = field(default_factory=set)
    """The bytes of a value in each type that it is read in."""
    is_read_backward: bool = False

    @property
    def is_split(self) -> bool:
        return self.stored != self.shape

    @property
    def shape(self) -> Dims:
        return self.record.dims


def split_as_batch(shape: Dims, axis: int | None) -> Dims:
    return shape if axis is None else (*shape[:axis], ("batch", shape[axis][1]), *shape[axis + 1 :])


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
        self._axes: dict[tuple[Dims, ...], Axes] = {}
        self._sliced: dict[Dims, int] = {}
        self._axis_of = {name: axis for name, axis in plan.rules.items() if plan.mesh[axis] > 1}
        self._parts = {name: plan.parts(name) for name in self._axis_of}
        self.weights: dict[str, WeightUse] = {}
        self.flops = self.bytes_moved = self.kernels = self.kernels_in_graph = 0.0
        self.bytes_sent: Counter[Axes] = Counter()
        """By one processor."""
        self.exchanges: dict[Axes, float] = defaultdict(float)
        self.bytes_kept = self.bytes_of_a_block = 0.0
        self.largest_result = 0.0
        """In values: kernels widen them to float32, whatever they are stored as."""
        self.has_gradient = False
        """Whether the operation that is being counted has one."""
        self.forward_passes = self._copies = 1
        self._turns, self.on_tpu = workload.num_accumulation_steps, on_tpu
        self.is_compiled = workload.platform is not None

    def axes(self, *shapes: Dims) -> Axes:
        if shapes not in self._axes:  # a search asks for the same few shapes over and over
            names = (name for shape in shapes for name, _ in shape)
            self._axes[shapes] = frozenset(self._axis_of[name] for name in names if name in self._axis_of)
        return self._axes[shapes]

    def beside(self, shape: Dims, others: Dims) -> Dims:
        """Returns `shape` as a tensor with the `others` has it: with the whole sequence, if they share its axis."""
        if self._axis_of.get("seq") not in self.axes(others):
            return shape
        return tuple(("whole_seq", size) if name == "seq" else (name, size) for name, size in shape)

    def sliced(self, shape: Dims) -> int:
        """Values in one processor's slice, with its padding."""
        if shape not in self._sliced:
            self._sliced[shape] = math.prod(-(-size // self._parts.get(name, 1)) for name, size in shape)
        return self._sliced[shape]

    def sharers(self, axes: Axes) -> int:
        """Distinct slices on one device, of what differs along `axes`."""
        return math.prod([self.reach[axis] for axis in axes])

    def held(self, shape: Dims) -> int:
        return self.sliced(shape) * self.sharers(self.axes(shape))

    @contextlib.contextmanager
    def blocks(self, count: int, recomputed: bool, block_input: Dims) -> Iterator[None]:
        """What is counted inside stands for `count` blocks."""
        kept_before, self._copies, self.forward_passes = self.bytes_kept, count, 1 + recomputed
        yield
        if recomputed and self.bytes_kept > kept_before:
            self.bytes_of_a_block = max(self.bytes_of_a_block, (self.bytes_kept - kept_before) / count)
            self.bytes_kept = kept_before
            self.keep(block_input)
        self._copies = self.forward_passes = 1

    @contextlib.contextmanager
    def chunks(self, count: int) -> Iterator[None]:
        """What is counted inside runs `count` times in a loop."""
        self._turns *= count
        yield
        self._turns //= count

    def weight(self, record: Weight, *used_over: Dims, is_cast: bool = False) -> WeightUse:
        """A weight that is applied all along `used_over`. With none, it is never used."""
        shape, may_train = record.dims, self.workload.trains(record)
        stored = split_as_batch(shape, self.plan.axis_for_weight(record) if self.workload.split_weights else None)
        copies = self._copies if record.block else 1
        weight = self.weights.setdefault(record.name, WeightUse(record, stored, copies, may_train))
        if used_over:
            weight.widths.add(self.workload.bytes_a_value if is_cast else FLOAT32)
            weight.is_read_backward |= self.has_gradient
        if used_over and may_train:
            weight.owed.add(self.axes(*used_over) - self.axes(shape))
            self.has_gradient = True
        return weight

    def keep(self, shape: Dims, width: int = 0) -> None:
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

    def pointwise(self, shape: Dims, count: int = 1, width: int = 0) -> None:
        """Kernels that read about two tensors of `shape` and write one."""
        self._run(count * self._passes(), self.axes(shape), 2.5 * self.sliced(shape), self.sliced(shape), width)

    def epilogue(self, shape: Dims) -> None:
        """A pointwise kernel that a GPU runs inside the one before it, such as a bias or dropout."""
        if not self.workload.target.is_gpu:
            self.pointwise(shape)

    def send(self, axes: Axes, amount: float, times: int, *, in_buckets: bool = False) -> None:
        if axes and times:
            self.bytes_sent[axes] += round(amount * times)
            if self.workload.target.is_gpu:  # the other machines' rates were fitted without it
                self.bytes_moved += 2 * amount * times
            self.exchanges[axes] += times * (min(amount / BUCKET_BYTES, 1) if in_buckets else 1)

    def group_size(self, axes: Axes) -> int:
        return math.prod([self.plan.mesh[axis] for axis in axes])

    @property
    def _gathers_by_summing(self) -> bool:
        return self.on_tpu and not self.is_compiled

    def slices_to_gather(self, axes: Axes) -> int:
        """Returns how many each processor sends. With --use_tpu, mtf gathers by an all-reduce of the whole."""
        return (self.group_size(axes) - 1) * (2 if self._gathers_by_summing else 1)

    def _summed_width(self, axes: Axes, width: int) -> int:
        is_widened = (self.on_tpu or self.is_compiled) and self.group_size(axes) > _LARGEST_16_BIT_GROUP
        return FLOAT32 if is_widened else width

    def _exchange(self, axes: Axes, slices: float, shape: Dims, width: int, forward: int, backward: int) -> None:
        times = forward * self._passes(0) + backward * self.has_gradient
        amount = slices * self.sliced(shape) * (width or self.workload.bytes_a_value)
        self.send(axes, amount, times * self._copies * self._turns)

    def all_reduce(self, shape: Dims, over: Dims, *, forward: int = 0, backward: int = 0, width: int = 0) -> None:
        """Sums over the split dimensions of `over` that `shape` lacks, so many times in each pass."""
        axes = self.axes(over) - self.axes(shape)
        self._exchange(axes, 2 - 2 / self.group_size(axes), shape, self._summed_width(axes, width), forward, backward)

    def gather(self, shape: Dims, dim: Dim, *, forward: int = 0, backward: int = 0, width: int = 0) -> None:
        axes = self.axes((dim,))
        width = self._summed_width(axes, width) if self._gathers_by_summing else width
        self._exchange(axes, self.slices_to_gather(axes), shape, width, forward, backward)

    def scatter(self, shape: Dims, dim: Dim, *, forward: int = 0, backward: int = 0, width: int = 0) -> None:
        """Sums over the axis of `dim`, and leaves slices of `shape`. Only PJRT can do it without a whole all-reduce."""
        axes = self.axes((dim,))
        slices = (self.group_size(axes) - 1) * (1 if self.is_compiled else 2)
        self._exchange(axes, slices, shape, self._summed_width(axes, width), forward, backward)

    def shift(self, shape: Dims, dim: Dim, count: int) -> None:
        """Sends `count` tensors to a neighbour along the axis of `dim`, and gets their gradients back."""
        self._exchange(self.axes((dim,)), 1, shape, 0, count, count)

    def all_to_all(self, shape: Dims, dim: Dim) -> None:
        axes = self.axes((dim,))
        self._exchange(axes, 1 - 1 / self.group_size(axes), shape, 0, 1, 1)

    def product(self, x: Dims, y: Dims, result: Dims, *, gradients: int = 2, width: int = 0) -> None:
        """An einsum, with the sum of its result. Those of its gradients are the caller's: some can wait."""
        whole = tuple(dict.fromkeys(x + y))
        passes, sizes = self._passes(gradients), [self.sliced(each) for each in (x, y, result)]
        self.flops += 2 * self.held(whole) * passes * self._copies * self._turns
        self._run(passes, self.axes(whole), sum(sizes), max(sizes[0], sizes[2]), width)
        self._sum(result, whole, width)

    def fused_attention(self, queries: Dims, keys: Dims, memory: Dim) -> None:
        """Its scores never reach memory. The backward kernel computes them again, and moves twice as much."""
        whole, times = (*queries, memory), self._copies * self._turns
        self.flops += 4 * self.held(whole) * (self.forward_passes + 2.5 * self.has_gradient) * times
        self._run(self._passes(2), self.axes(whole), 2 * (self.sliced(queries) + self.sliced(keys)), self.sliced(keys))

    def lookup(self, table: Dims, dim: Dim, result: Dims, width: int = 0) -> None:
        """Rows of `table` along `dim`. A TPU multiplies by a one-hot instead."""
        self.flops += self.on_tpu * 2 * self.held((dim, *result)) * self._passes() * self._copies * self._turns
        values = self.sliced(result)
        self._run(self._passes(), self.axes(table, result), 2 * values + self.sliced(table) / 2, values, width)
        self._sum(result, (dim,), width)

    def _sum(self, result: Dims, inputs: Dims, width: int) -> None:
        """Sums over the dimensions of `inputs` that `result` lacks. A result split on their axis is scattered."""
        summed = tuple(dim for dim in inputs if dim not in result)
        self.all_reduce(result, summed, forward=1, width=width)
        for dim in result:
            if self.axes((dim,)) & self.axes(summed):
                self.scatter(result, dim, forward=1, width=width)
                self.gather(result, dim, backward=1, width=width)
