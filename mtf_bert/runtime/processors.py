"""A mesh's processors as the leader uses them: whole tensors in and out, and programs that all run at once."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from mtf_bert.runtime import tuning
from mtf_bert.runtime.follower import start_followers
from mtf_bert.runtime.group import Group, Sent
from mtf_bert.runtime.portable import PortableProgram, Slicing


class Refused(Exception):
    """The compiler does not take a program."""


class Compiled(NamedTuple):
    key: int
    inputs: Mapping[str, Slicing]
    was_cached: bool
    working_bytes: int
    """What a device needs to run it, beside its variables."""


class Processors:
    """Opens the devices of a `group`, whose followers it starts here unless they have joined.

    A process on CPUs makes `cpu_devices` devices. On GPUs and TPUs it takes those that it finds.
    """

    def __init__(self, group: Group, platform: str, cpu_devices: int = 1) -> None:
        self.group, self.platform = group, platform
        if len(group.machines()) < group.count:
            start_followers(group, platform)
        (store,) = group.call("serve_store", [0], count=group.count) if group.count > 1 else [None]
        shares = tuning.shares(list(group.machines().values()))
        common = {"platform": platform, "count": group.count, "cpu_devices": cpu_devices, "store": store}
        found = group.receive(group.send("open", lambda index: common | shares[index]))[0]
        self.device_count: int = found["count"]
        self.device_kind: str = found["kind"]
        self.device_memory: int | None = found["memory"]
        self._keys, self._fresh = itertools.count(), set[int]()
        self._unused: list[int] = []

    def arrange(self, mesh_sizes: Sequence[int], deterministic: bool = False) -> list[str]:
        """Gives each processor of the mesh a device, and returns their names."""
        replies = self.group.call("arrange", mesh_sizes=list(mesh_sizes), deterministic=deterministic)
        self._of_process: list[list[int]] = [each["processors"] for each in replies]
        self._process_of = {processor: n for n, own in enumerate(self._of_process) for processor in own}
        names = dict(pair for each in replies for pair in zip(each["processors"], each["names"], strict=True))
        return [names[processor] for processor in range(math.prod(mesh_sizes))]

    def _cut(self, slicing: Slicing, whole: Any) -> list[list[np.ndarray]]:
        slices = slicing.cut(whole, range(len(self._process_of)))
        return [[slices[processor] for processor in own] for own in self._of_process]

    def put(self, name: str, slicing: Slicing, whole: np.ndarray) -> None:
        """Gives each processor its slice of a variable."""
        slices = self._cut(slicing, whole)
        self.group.receive(self.group.send("put", lambda index: {"name": name, "slices": slices[index]}))

    def get(self, name: str, slicing: Slicing) -> np.ndarray:
        """Returns a whole variable, without its padding."""
        whole = np.empty(slicing.shape, slicing.dtype)
        for processor in slicing.holders():
            (values,) = self.group.call("get", [self._process_of[processor]], name=name, processor=processor)
            slicing.paste(whole, processor, values)
        return whole

    def forget_variables(self) -> None:
        self.group.call("forget_slices")

    def compile(self, program: PortableProgram, inputs: Mapping[str, Slicing], is_trial: bool = False) -> Compiled:
        """A trial that the compiler refuses raises `Refused`, and the processes can go on."""
        key = next(self._keys)
        self._fresh.add(key)
        was_cached = all(self.group.call("look_up", key=key, described=asdict(program), unused=self._unused))
        self._unused = []
        # All compile or none: GPUs share out the tuning of kernels, and would wait for one that had the program.
        replies = self.group.call("try_loading" if is_trial else "load", key=key, is_cached=was_cached)
        if reasons := [each for each in replies if isinstance(each, str)]:
            raise Refused(reasons[0])
        return Compiled(key, inputs, was_cached, replies[0])

    def forget_program(self, compiled: Compiled) -> None:
        """It goes when the next is compiled. This waits for nothing, so that it is safe after a failure."""
        self._unused.append(compiled.key)

    def start(self, compiled: Compiled, inputs: Mapping[str, Any]) -> Sent:
        """Starts a program on whole `inputs`, behind those that are running."""
        cut = {name: self._cut(each, np.reshape(inputs[name], each.shape)) for name, each in compiled.inputs.items()}
        sent = self.group.send("run", lambda n: {"key": compiled.key, "inputs": {k: x[n] for k, x in cut.items()}})
        if compiled.key in self._fresh:  # standard output is hidden while Gloo connects, so nothing may be printed
            self._fresh.remove(compiled.key)
            self.group.wait(sent)
        return sent

    def finish(self, started: Sent) -> dict[str, np.ndarray]:
        """Waits for a program, and returns its outputs."""
        return self.group.receive(started)[0]

    def run(self, compiled: Compiled, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        return self.finish(self.start(compiled, inputs))

    def start_trace(self) -> None:
        self.group.call("start_trace", [0])

    def stop_trace(self) -> str:
        return self.group.call("stop_trace", [0])[0]
