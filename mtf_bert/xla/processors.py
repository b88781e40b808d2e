"""A mesh's processors, as each process of a job sees them: it holds its own slices, and all run the same programs."""

import contextlib
import hashlib
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mtf_bert import world
from mtf_bert.messages import OUT_OF_MEMORY_FIX, ExchangeFailed, UserError
from mtf_bert.process import QUIET_LOG, default_variables
from mtf_bert.xla.portable import PortableProgram, Slicing

Running = Callable[[], dict[str, np.ndarray]]
"""Waits for a program that has started, and returns its outputs."""

_BROKEN_COLLECTIVE = re.compile(r"Gloo|gloo/|NCCL|GetKeyValue|InsertKeyValue")
_HUNG_AFTER_STEPS = 20  # times the longest wait so far
_FIRST_RUN_FACTOR = 6  # of the patience: nothing says yet how long a new program takes
_ALL_REDUCE = """
func.func public @main(%processor: tensor<i32>, %x: {values}) -> ({values}, tensor<2xi32>) {{
  %y = "stablehlo.all_reduce"(%x) ({{
  ^bb0(%a: tensor<i32>, %b: tensor<i32>):
    %c = stablehlo.{operation} %a, %b : tensor<i32>
    stablehlo.return %c : tensor<i32>
  }}) {{replica_groups = dense<[{processors}]> : tensor<1x{count}xi64>}} : ({values}) -> {values}
  %fault = stablehlo.constant dense<[-1, 0]> : tensor<2xi32>
  return %y, %fault : {values}, tensor<2xi32>
}}"""


class Refused(Exception):
    """The compiler does not take a program."""


class Compiled(NamedTuple):
    loaded: Any
    inputs: Mapping[str, Slicing]


class Processors:
    """A process on CPUs makes `cpu_devices` devices. On GPUs and TPUs it takes those that it finds."""

    def __init__(self, platform: str, cpu_devices: int = 1) -> None:
        with default_variables(QUIET_LOG):
            from mtf_bert.xla.devices import Devices, RuntimeFault

        self.platform, self._world, self._fault = platform, world.current(), RuntimeFault
        self.devices = Devices(platform, cpu_devices)
        self._have_run: set[int] = set()
        self._longest_wait = 0.0

    def arrange(self, mesh_sizes: Sequence[int], deterministic: bool = False) -> list[str]:
        """Gives each processor of the mesh a device, and returns their names."""
        placed = self.devices.arrange(mesh_sizes, deterministic)
        self._process_of = [process for process, _ in placed]
        self.own: list[int] = self.devices.own
        self._reductions: dict[tuple[str, int], Compiled] = {}
        return [name for _, name in placed]

    @contextlib.contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except (self._fault, MemoryError, ValueError) as error:
            cause = next(iter(str(error).splitlines()), "")
            if isinstance(error, UserError):
                raise
            if isinstance(error, MemoryError) or re.search("RESOURCE_EXHAUSTED|Out of memory", cause):
                raise UserError(f"out of memory ({cause.rstrip('.')}). {OUT_OF_MEMORY_FIX}") from None
            if _BROKEN_COLLECTIVE.search(str(error)):
                failure = ExchangeFailed(cause[-200:], is_first=not self._have_run)
                is_for_good = failure.is_first and self._world.size == 1  # there is no other process to have gone
                raise UserError(str(failure)) if is_for_good else failure from None
            raise

    @contextlib.contextmanager
    def _timed(self, compiled: Compiled) -> Iterator[None]:
        """Sets the deadline by which a hang is told from a slow step."""
        patience = self._world.patience * (1 if id(compiled) in self._have_run else _FIRST_RUN_FACTOR)
        began = time.monotonic()
        with self._world.expecting(max(patience, _HUNG_AFTER_STEPS * self._longest_wait)), self._plain_errors():
            yield
        self._longest_wait = max(self._longest_wait, time.monotonic() - began)

    def own_region(self, slicing: Slicing) -> list[range]:
        """Returns the part of a tensor that this process needs. It may be given that in place of the whole."""
        return slicing.bounds(self.own)

    def put(self, name: str, slicing: Slicing, values: np.ndarray) -> None:
        """Gives each of this process's processors its slice of a variable."""
        with self._plain_errors():
            self.devices.put(name, slicing.cut(values, self.own))

    def get(self, name: str, slicing: Slicing, processor: int) -> np.ndarray:
        """Returns one of this process's slices. On a CPU it is a view, which the next step overwrites."""
        return slicing.without_padding(self.devices.get(name, processor), processor)

    def slices_to_write(self, variables: Mapping[str, Slicing]) -> list[tuple[str, int]]:
        """Returns this process's share of a checkpoint. A slice that several hold goes to the least busy of them."""
        written, own = [0] * self._world.size, []
        for name, slicing in sorted(variables.items(), key=lambda each: (-math.prod(each[1].slice_shape), each[0])):
            for holders in slicing.holders():
                processor = min(holders, key=lambda each: written[self._process_of[each]])
                written[self._process_of[processor]] += math.prod(slicing.slice_shape)
                if processor in self.own:
                    own.append((name, processor))
        return sorted(own)

    def compile(self, program: PortableProgram, inputs: Mapping[str, Slicing], is_trial: bool = False) -> Compiled:
        """A trial that the compiler refuses raises `Refused`, and the processes can go on."""
        digest = hashlib.sha256(program.text.encode()).hexdigest()
        world.require_same("the step that they built", digest, "Give all the same code, data and settings.")
        executable = self.devices.find_compiled(program)
        # All compile or none: GPUs share out the tuning of kernels, and would wait for one that had the program.
        was_cached, refusal = all(world.all_gather("the cache", executable is not None)), None
        try:
            with self._plain_errors():
                loaded = self.devices.load(program, executable if was_cached else None)
        except self._fault as error:
            if not is_trial:
                raise
            refusal = str(error).strip().partition("\n")[0][:200]
        if refusal := next(filter(None, world.all_gather("compiling", refusal)), None):
            raise Refused(refusal)
        return Compiled(loaded, inputs)

    def _start(self, compiled: Compiled, slices: Mapping[str, list[np.ndarray]]) -> Running:
        with self._timed(compiled):
            running = self.devices.start(compiled.loaded, slices)

        def finish() -> dict[str, np.ndarray]:
            with self._timed(compiled):
                outputs = running()
            self._have_run.add(id(compiled))
            return outputs

        return finish

    def start(self, compiled: Compiled, inputs: Mapping[str, Any]) -> Running:
        """Starts a program behind those that are running. Each input is whole, or holds this process's rows."""
        slices = {}
        for name, slicing in compiled.inputs.items():
            is_whole = np.size(inputs[name]) == math.prod(slicing.shape)
            shape = slicing.shape if is_whole else [*map(len, self.own_region(slicing))]
            slices[name] = slicing.cut(np.reshape(inputs[name], shape), self.own)
        return self._start(compiled, slices)

    def run(self, compiled: Compiled, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        return self.start(compiled, inputs)()

    def start_all_reduce(self, operation: str, values: Sequence[int]) -> Callable[[], list[int]]:
        """Starts to `add` all processes' values, or to find their `maximum`. The devices do it, so no host waits."""
        if self._world.size == 1:
            return lambda: list(values)
        key, count = (operation, len(values)), len(self._process_of)
        if key not in self._reductions:
            words = {"values": f"tensor<{len(values)}xi32>", "processors": list(range(count)), "count": count}
            text = _ALL_REDUCE.format(operation=operation, **words)
            self._reductions[key] = self.compile(PortableProgram(text, [], ["x"], [], ["y"]), {})
        given = np.zeros((len(self.own), len(values)), np.int32)
        given[0] = values
        running = self._start(self._reductions[key], {"x": list(given)})
        return lambda: running()["y"].tolist()
