"""One process's devices, with the slices and the compiled programs that they hold."""

import contextlib
import functools
import gzip
import math
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.extend.backend import get_backend

from mtf_bert import world
from mtf_bert.hardware.this_machine import cpu_features
from mtf_bert.messages import UserError
from mtf_bert.process import QUIET_LOG, default_variables
from mtf_bert.xla import jax_internals, tuning
from mtf_bert.xla.cache import CacheEntry
from mtf_bert.xla.portable import PortableProgram

RuntimeFault = jax.errors.JaxRuntimeError


class Loaded(NamedTuple):
    program: PortableProgram
    executable: Any
    handlers: list[Callable[[Any], Any]]


@functools.cache  # the processes meet under the same keys each time, so they can do so only once
def _joined_cpu_client(devices: int) -> Any:
    processes = world.current()
    if cores := tuning.shares(processes.machines)[processes.index]["cores"]:
        os.sched_setaffinity(0, cores)  # of this thread, and so of those that XLA starts
    return jax_internals.cpu_client(devices, processes.index, processes.size, processes.host)


def _client(platform: str, cpu_devices: int) -> Any:
    if platform == "cpu":
        return _joined_cpu_client(cpu_devices) if world.current().size > 1 else jax_internals.cpu_client(cpu_devices)
    try:
        return get_backend(platform)
    except RuntimeError as error:
        raise UserError(
            f"JAX finds no {platform.upper()} ({str(error).splitlines()[0].rstrip('.')}).\n"
            f"Run pip install '.[{platform}]' in the clone, and check the driver. Or use --platform cpu."
        ) from None


def in_mesh_order(devices: Sequence[Any], mesh_sizes: Sequence[int]) -> list[Any]:
    """On a TPU, neighbours on the mesh get neighbours on the torus, and only the first axis crosses slices."""
    slices = len({each.slice_index for each in devices if each.platform == "tpu" and hasattr(each, "slice_index")})
    if slices <= 1:
        return list(mesh_utils.create_device_mesh(mesh_sizes, devices, allow_split_physical_axes=True).flat)
    first, *others = mesh_sizes
    if first % slices:
        raise UserError(
            f"the mesh's first axis has the size {first}, which {slices} TPU slices can't share. "
            f"Put the batch's axis first, with a multiple of {slices}."
        )
    within, between = [first // slices, *others], [slices, *[1] * len(others)]
    return list(mesh_utils.create_hybrid_device_mesh(within, between, devices, allow_split_physical_axes=True).flat)


class Devices:
    @default_variables(QUIET_LOG)
    def __init__(self, platform: str, cpu_devices: int) -> None:
        self._platform, self._client = platform, _client(platform, cpu_devices)
        first = self._client.local_devices()[0]
        self.count, self.kind = self._client.device_count(), first.device_kind
        self.memory: int | None = (first.memory_stats() or {}).get("bytes_limit")
        self._slices: dict[str, Any] = {}
        self._heap = tuning.Heap()

    def arrange(self, mesh_sizes: Sequence[int], deterministic: bool) -> list[tuple[int, str]]:
        """Gives each processor a device, and returns the process and the name of each."""
        self._all = in_mesh_order(self._client.devices()[: math.prod(mesh_sizes)], mesh_sizes)
        processors = [n for n, device in enumerate(self._all) if device.process_index == self._client.process_index()]
        self._local = {processor: self._all[processor] for processor in processors}
        self.own = processors
        # An array of this sharding is only a holder: each device has its own slice, and JAX computes nothing with it.
        self._sharding = jax.NamedSharding(jax.sharding.Mesh(list(self._local.values()), "processor"), jax.P())
        self._numbers = self._on_devices([np.array(processor, np.int32) for processor in processors])
        self._options = tuning.xla_options(self._platform, deterministic)
        self._compiler = jax_internals.Compiler(self._all, self._options)
        return [(each.process_index, f"process:{each.process_index}/{each}") for each in self._all]

    def _on_devices(self, slices: Sequence[np.ndarray]) -> Any:
        copies = [jax.device_put(x, to, may_alias=False) for x, to in zip(slices, self._local.values(), strict=True)]
        return jax.make_array_from_single_device_arrays(slices[0].shape, self._sharding, copies)

    def put(self, name: str, slices: list[Any]) -> None:
        self._slices.pop(name, None)
        copies = [self._own_copy(x, to) for x, to in zip(slices, self._local.values(), strict=True)]
        held = jax.make_array_from_single_device_arrays(slices[0].shape, self._sharding, copies)
        self._slices[name] = held.block_until_ready()

    def _own_copy(self, values: np.ndarray, device: Any) -> Any:
        """On a CPU, JAX borrows an aligned array whatever it is told. That could not be donated."""
        held = jax.device_put(values, device, may_alias=False)
        if self._platform == "cpu" and held.unsafe_buffer_pointer() == values.ctypes.data:
            return jax.device_put(held, device, may_alias=False)
        return held

    def get(self, name: str, processor: int) -> np.ndarray:
        # Not `addressable_data`, which takes the devices for replicas and gives the first one's slice.
        (held,) = (each.data for each in self._slices[name].addressable_shards if each.device == self._local[processor])
        # An array keeps the host's copy of itself, so this reads one that is about to go.
        return np.asarray(held if self._platform == "cpu" else jax.device_put(held, held.device, may_alias=False))

    def forget_slices(self) -> None:
        self._slices.clear()

    def find_compiled(self, program: PortableProgram) -> Any:
        """Returns the program's executable from the cache, or None."""
        if cached := self._cache_entry(program).read():
            with contextlib.suppress(RuntimeFault):
                return self._compiler.deserialize(cached)
        return None

    def _cache_entry(self, program: PortableProgram) -> CacheEntry:
        return CacheEntry(
            program.text,
            self._options,
            [jax.__version__, self._client.platform_version, sorted(cpu_features())],
            [tuning.users_flags("XLA_FLAGS"), os.environ.get("LIBTPU_INIT_ARGS")],
            [(each.id, each.device_kind, each.process_index, getattr(each, "coords", None)) for each in self._all],
            self.own,
            len(tuning.describe_machine()["cores"]),  # XLA cuts loops into one part for each
        )

    def load(self, program: PortableProgram, executable: Any) -> Loaded:
        """Makes the program ready to run. Without an `executable`, it compiles one."""
        if executable is None:
            executable = self._compiler.compile(program.text)
            with contextlib.suppress(RuntimeFault):
                self._cache_entry(program).write(self._compiler.serialize(executable))
        handlers = [jax_internals.as_argument(shape, dtype, self._sharding) for _, shape, dtype in program.updated]
        self._heap.trim_if_grown()
        return Loaded(program, executable, handlers + [list] * (len(program.outputs) + 1))

    def start(self, loaded: Loaded, inputs: Mapping[str, list[np.ndarray]]) -> Callable[[], dict[str, np.ndarray]]:
        """Starts a program, and returns what waits for its outputs."""
        program, executable, handlers = loaded
        arguments = [self._numbers, *(self._slices[name] for name in program.variables)]
        arguments += [self._on_devices(inputs[name]) for name in program.inputs]
        if self._platform == "cpu":
            self._heap.trim_if_grown()
        *results, faults = jax_internals.execute(executable, arguments, handlers)
        self._slices.update((name, result) for (name, *_), result in zip(program.updated, results, strict=False))
        outputs = dict(zip(program.outputs, results[len(program.updated) :], strict=True))
        for array in (*faults, *(copies[0] for copies in outputs.values())):
            array.copy_to_host_async()

        def finish() -> dict[str, np.ndarray]:
            for check, value in map(np.asarray, faults):
                if check >= 0:
                    raise UserError(program.checks[check].format(value))
            return {name: np.asarray(copies[0]) for name, copies in outputs.items()}

        return finish

    def start_trace(self) -> None:
        self._traces, options = tempfile.TemporaryDirectory(), jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        jax.profiler.start_trace(self._traces.name, create_perfetto_trace=True, profiler_options=options)

    def stop_trace(self) -> str:
        """Returns the time of each operation since `start_trace`, in Chrome's trace format."""
        jax.profiler.stop_trace()
        with self._traces as folder:
            return gzip.decompress(next(Path(folder).rglob("perfetto_trace.json.gz")).read_bytes()).decode()
