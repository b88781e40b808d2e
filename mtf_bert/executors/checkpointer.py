"""Writes checkpoints in the background. Each process writes its own part, and the first lists them when all are."""

import functools
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from mtf_bert import world
from mtf_bert.hardware import this_machine
from mtf_bert.process import in_background
from mtf_bert.storage import checkpoints, lease
from mtf_bert.storage.run_folder import RunFolder
from mtf_bert.weights.bundle import Listing, Part, data_path, write_data, write_index

_CHANNEL = "saving"
_SHARE_OF_FREE_MEMORY = 0.5


@dataclass(frozen=True)
class Keeping:
    newest: int = 10
    """0 keeps all."""
    every_hours: float = 2.0


class Checkpointer:
    def __init__(self, folder: RunFolder, keeping: Keeping) -> None:
        self._folder, self._keeping, self._processes = folder, keeping, world.current()
        self._writing: Future[None] | None = None
        self._has_room: bool | None = None
        self._copies: dict[tuple[str, tuple[int, ...]], np.ndarray] = {}

    def _copied(self, part: Part) -> Part:
        """Copies a view into the memory of the last save's copy, since new pages are slow to touch."""
        values, key = part.read(), (part.name, tuple(part.starts))
        if not values.flags.owndata:
            if key not in self._copies:
                self._copies[key] = np.empty(values.shape, values.dtype)
            np.copyto(self._copies[key], values)
            values = self._copies[key]
        return part._replace(read=functools.partial(np.asarray, values))

    def _can_copy(self, own_bytes: int) -> bool:
        """It asks once, since the first copy's memory is kept for the next."""
        if self._has_room is None:
            needed = own_bytes * self._processes.count_on_host(self._processes.index)
            has_room = needed < _SHARE_OF_FREE_MEMORY * this_machine.free_memory()
            self._has_room = all(world.all_gather("room for a copy", has_room))
        return self._has_room

    def save(self, step: int, parts: Iterable[Part], own_bytes: int, prepare: Callable[[], None], waits: bool) -> None:
        """Returns once it has copied the `parts`. If it `waits`, or has no room for a copy, it writes them one by one.

        The first process calls `prepare` before any writes.
        """
        self.wait()
        is_copied = not waits and self._can_copy(own_bytes)
        parts = [*map(self._copied, parts)] if is_copied else parts
        self._writing = in_background(lambda: self._write(step, parts, prepare))
        if not is_copied:
            self.wait()

    def begin(self, step: int) -> None:
        lease.require_held(self._folder.path)
        checkpoints.remove_step(self._folder, step)  # of a launch that was killed before it could list them

    def finish(self, step: int) -> None:
        lease.require_held(self._folder.path)
        checkpoints.list_as_latest(self._folder, step, self._keeping.newest, self._keeping.every_hours)

    def _write(self, step: int, parts: Iterable[Part], prepare: Callable[[], None]) -> None:
        processes, prefix = self._processes, self._folder.checkpoint(step)

        def begin(_: object) -> None:
            prepare()
            self.begin(step)

        def finish(listings: list[Listing]) -> None:
            write_index(prefix, listings)
            self.finish(step)

        processes.decide(f"saving step {step}", None, begin, _CHANNEL)
        listing = write_data(data_path(prefix, processes.index, processes.size), parts)
        processes.decide(f"listing step {step}", listing, finish, _CHANNEL)

    def check(self) -> None:
        """Raises the error of a save that has failed."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        if writing := self._writing:
            writing.exception()  # an interruption here leaves the save to be waited for again
            self._writing = None
            writing.result()
