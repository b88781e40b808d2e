"""One process's devices, with the slices and the compiled programs that they hold."""

import contextlib
import gzip
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.extend.backend import get_backend

from mtf_bert.messages import UserError
from mtf_bert.planner.this_machine import cpu_features
from mtf_bert.process import QUIET_LOG, default_variables
from mtf_bert.runtime import jax_internals, tuning
from mtf_bert.runtime.cache import CacheEntry
from mtf_bert.runtime.portable import PortableProgram
from mtf_bert.runtime.store import Store


class _Loaded(NamedTuple):
    program: PortableProgram
    executable: Any
    handlers: list[Callable[[Any], Any]]


@contextlib.contextmanager
def _without_stdout() -> Iterator[None]:
    """Gloo prints a line for each connection that it makes, at any log level."""
    sys.stdout.flush()
    original = os.dup(1)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(original, 1)
        os.close(original)


class Devices:
    """Its methods are the leader's commands. They take and return only JSON and arrays, and run on one thread."""

    def __init__(self, index: int, host: str) -> None:
        self._index, self._host, self.store = index, host, Store()
        self._slices: dict[str, Any] = {}
        self._programs: dict[int, _Loaded] = {}
        self._unconnected: set[int] = set()
        self._cleanup, self._heap = contextlib.ExitStack(), tuning.Heap()

    def serve_store(self, count: int) -> list[Any]:
        return [self._host, self.store.serve(self._host, count)]

    @default_variables(QUIET_LOG)
    def open(
        self,
        platform: str,
        count: int,
        cpu_devices: int,
        store: Sequence[Any],
        cores: list[int] | None,
        gpus: list[int] | None,
    ) -> dict[str, Any]:
        """Joins the other processes, and describes the devices of all."""
        self._platform, self._uses_gloo = platform, platform == "cpu" and count > 1
        if cores and platform == "cpu":
            os.sched_setaffinity(0, cores)  # of this thread, and so of those that XLA starts
        if count > 1:
            self.store.connect(store[0], store[1], self._index)
        if platform == "cpu":
            self._client = jax_internals.cpu_client(cpu_devices, self.store.client, self._index, count, self._host)
        else:
            self._client = self._accelerator_client(count, gpus)
        first = self._client.local_devices()[0]
        memory = (first.memory_stats() or {}).get("bytes_limit")
        return {"count": self._client.device_count(), "kind": first.device_kind, "memory": memory}

    def _accelerator_client(self, count: int, gpus: list[int] | None) -> Any:
        if count > 1:
            self._cleanup.enter_context(jax_internals.joined(self.store.client, self._index, count, gpus))
        try:
            return get_backend(self._platform)
        except RuntimeError as error:
            raise UserError(
                f"JAX finds no {self._platform.upper()} ({str(error).splitlines()[0].rstrip('.')}).\n"
                f"Run pip install '.[{self._platform}]' in the clone, and check the driver. Or use --platform cpu."
            ) from None

    def arrange(self, mesh_sizes: list[int], deterministic: bool) -> dict[str, Any]:
        """Gives each processor a device; on a TPU, neighbours on the mesh get neighbours on the torus."""
        used = self._client.devices()[: math.prod(mesh_sizes)]
        self._all = list(mesh_utils.create_device_mesh(mesh_sizes, used, allow_split_physical_axes=True).flat)
        processors = [n for n, device in enumerate(self._all) if device.process_index == self._client.process_index()]
        self._local = {processor: self._all[processor] for processor in processors}
        # An array of this sharding is only a holder: each device has its own slice, and JAX computes nothing with it.
        self._sharding = jax.NamedSharding(jax.sharding.Mesh(list(self._local.values()), "processor"), jax.P())
        self._numbers = self._on_devices([np.array(processor, np.int32) for processor in processors])
        self._options = tuning.xla_options(self._platform, deterministic)
        self._compiler = jax_internals.Compiler(self._all, self._options)
        return {"processors": processors, "names": [f"process:{self._index}/{each}" for each in self._local.values()]}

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

    def close(self) -> None:
        self._slices, self._programs = {}, {}
        self._cleanup.close()

    def look_up(self, key: int, described: Mapping[str, Any], unused: Sequence[int]) -> bool:
        """Takes a program for `load`, and says whether the cache has it."""
        program, executable = PortableProgram(**described), None
        self._programs = {other: loaded for other, loaded in self._programs.items() if other not in unused}
        if cached := self._cache_entry(program).read():
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                executable = self._compiler.deserialize(cached)
        handlers = [jax_internals.as_argument(shape, dtype, self._sharding) for _, shape, dtype in program.updated]
        self._programs[key] = _Loaded(program, executable, handlers + [list] * (len(program.outputs) + 1))
        return executable is not None

    def _cache_entry(self, program: PortableProgram) -> CacheEntry:
        return CacheEntry(
            program.text,
            self._options,
            [jax.__version__, self._client.platform_version, sorted(cpu_features())],
            [tuning.users_flags("XLA_FLAGS"), os.environ.get("LIBTPU_INIT_ARGS")],
            [(each.id, each.device_kind, each.process_index, getattr(each, "coords", None)) for each in self._all],
            len(tuning.describe_machine()["cores"]),  # XLA cuts loops into one part for each
        )

    def load(self, key: int, is_cached: bool) -> int:
        """Makes the program ready to run, and returns how many bytes it needs beside its arguments."""
        program, executable, handlers = self._programs[key]
        if not is_cached:
            executable = self._compiler.compile(program.text)
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                self._cache_entry(program).write(self._compiler.serialize(executable))
        self._programs[key] = _Loaded(program, executable, handlers)
        self._unconnected |= {key} if self._uses_gloo else set()
        self._heap.trim_if_grown()
        return executable.get_compiled_memory_stats().temp_size_in_bytes

    def try_loading(self, key: int, is_cached: bool) -> int | str:
        """As `load`, but returns the compiler's refusal. An error would end all the processes."""
        try:
            return self.load(key, is_cached)
        except jax.errors.JaxRuntimeError as error:
            return str(error).strip().partition("\n")[0][:200]

    def run(self, key: int, inputs: Mapping[str, list[np.ndarray]]) -> Callable[[], dict[str, np.ndarray]]:
        """Starts a program, and returns what waits for it. Only the leader reads its outputs."""
        program, executable, handlers = self._programs[key]
        arguments = [self._numbers, *(self._slices[name] for name in program.variables)]
        arguments += [self._on_devices(inputs[name]) for name in program.inputs]
        if self._platform == "cpu":
            self._heap.trim_if_grown()
        is_connecting = key in self._unconnected
        with _without_stdout() if is_connecting else contextlib.nullcontext():
            *results, faults = jax_internals.execute(executable, arguments, handlers)
            if is_connecting:
                self._unconnected.remove(key)
                jax.block_until_ready(faults)
        self._slices.update((name, result) for (name, *_), result in zip(program.updated, results, strict=False))
        outputs = dict(zip(program.outputs, results[len(program.updated) :], strict=True)) if self._index == 0 else {}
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
