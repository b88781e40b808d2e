"""Drives the PJRT backend. Variables stay on the devices, where training and evaluation share them."""

import contextlib
import functools
import itertools
import math
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mtf_bert.compat import tf
from mtf_bert.data.stream import IS_REAL
from mtf_bert.families.stored import Stored
from mtf_bert.messages import say
from mtf_bert.runtime.group import Sent
from mtf_bert.runtime.processors import Compiled, Processors
from mtf_bert.sharding.pjrt import PjrtBackend
from mtf_bert.storage import checkpoints
from mtf_bert.storage.run_folder import step_of
from mtf_bert.training.errors import not_in_checkpoint
from mtf_bert.training.interruptions import held_signals
from mtf_bert.training.monitor import Monitor
from mtf_bert.training.portable_graph import STEP, Variable
from mtf_bert.training.portable_step import step_for
from mtf_bert.training.program import Program
from mtf_bert.training.runner import Feed, Runner
from mtf_bert.training.step import count_batch
from mtf_bert.training.task import Outputs
from mtf_bert.weights.bundle import write_checkpoint
from mtf_bert.weights.checkpoint import checkpoint_weights
from mtf_bert.weights.local_start import with_local_start
from mtf_bert.weights.warm_start import WarmStart


class _Input:
    """Supplies a feed's batches, which `tf.data` prefetches on the leader's CPU."""

    def __init__(self, feed: Feed, first_step: int, backend: PjrtBackend) -> None:
        with tf.Graph().as_default(), tf.device(backend.host):
            dataset = feed.dataset(feed.batch_size, first_step + feed.skipped_batches)
            self._iterator = tf.data.make_initializable_iterator(dataset)
            self.features = self._iterator.get_next()
            self._counts = count_batch(self.features)
            self.session = tf.Session(config=backend.session_config())

    def batches(self) -> Iterator[tuple[dict[str, np.ndarray], dict[str, float]]]:
        """Yields each batch from the first, with its counts."""
        self.session.run(self._iterator.initializer)
        with contextlib.suppress(tf.errors.OutOfRangeError):
            while True:
                yield self.session.run((self.features, self._counts))


@dataclass
class _LiveProgram:
    input: _Input
    compiled: Compiled
    variables: Mapping[str, Variable]
    warm_start: WarmStart | None
    positions: int
    """A step computes this many tokens, including padding."""

    @functools.cached_property
    def training_batches(self) -> Iterator[tuple[dict[str, np.ndarray], dict[str, float]]]:
        return self.input.batches()


class PjrtRunner(Runner):
    def __init__(self, program: Program) -> None:
        assert isinstance(program.backend, PjrtBackend)
        super().__init__(program)
        program.backend.arrange()
        self._backend, self._processors = program.backend, program.backend.processors
        self._live: dict[tuple[bool, Feed], _LiveProgram] = {}
        self._checkpoint: str | None = None  # the one whose values the devices hold
        self._held: set[str] = set()

    def _prepare(self, feed: Feed, is_training: bool, first_step: int = 0) -> _LiveProgram:
        program, backend = feed.program(self.program), self._backend
        source = _Input(feed, first_step, backend)
        step, start = step_for(backend, program.step(is_training), source.features), None
        if program.source and not program.folder.saved_step():
            start = WarmStart.checked(program.source, *step.wanted)
        if is_training:
            program.record_training_step(step.placement, step.flops)
        compiled = self._processors.compile(step.written.program, step.written.inputs)
        return _LiveProgram(source, compiled, step.written.variables, start, step.positions)

    def _load(self, live: _LiveProgram, checkpoint: str | None) -> None:
        """Gives the devices those of the program's variables that they lack, one whole tensor at a time."""
        if checkpoint != self._checkpoint:
            self._processors.forget_variables()
            self._checkpoint, self._held = checkpoint, set()
        lacking = {name: each for name, each in live.variables.items() if name not in self._held}
        if not lacking:
            return
        start = None if checkpoint else live.warm_start
        stored = checkpoint_weights(checkpoint, with_state=True) if checkpoint else start.loaded if start else {}
        for name, variable in lacking.items() if checkpoint else ():
            if name not in stored or list(stored[name].shape) != list(variable.slicing.shape):
                raise not_in_checkpoint(f"{name} of shape {list(variable.slicing.shape)}")

        def value(name: str) -> np.ndarray:
            if name in stored:
                return stored[name].read()
            drawn = lacking[name].initial_value()
            return (
                with_local_start(name, drawn, self.program.config) if self.program.local_start and not start else drawn
            )

        for name, variable in lacking.items():
            self._processors.put(name, variable.slicing, value(name))
            self._held.add(name)
        if start:
            (self.program.monitor.record_warm_start if self.program.monitor else say)(start.report())

    def _save(self, live: _LiveProgram, step: int) -> None:
        folder, saving, monitor = self.program.folder, self.program.saving, self.program.monitor
        tensors = {
            name: Stored(tuple(each.slicing.shape), functools.partial(self._processors.get, name, each.slicing))
            for name, each in live.variables.items()
        }
        if monitor:
            monitor.record_save()
        write_checkpoint(folder.checkpoint(step), tensors | {STEP: Stored((), lambda: np.array(step, np.int64))})
        checkpoints.list_as_latest(folder, step, saving.keep, saving.keep_every_hours)
        self._checkpoint = folder.checkpoint(step)

    def train(self, feed: Feed, until_step: int, seconds: float = math.inf) -> None:
        folder, group, monitor = self.program.folder, self._processors.group, self.program.monitor
        step = folder.saved_step()
        if is_new := (True, feed) not in self._live:
            self._live[True, feed] = self._prepare(feed, True, step)
        live = self._live[True, feed]
        self._load(live, folder.latest_checkpoint())
        if is_new and monitor:
            monitor.start(step)
        steps = _Steps(self._processors, monitor, live)
        saved, deadline = (step, time.monotonic()), time.monotonic() + seconds
        with group.holding_stop(), held_signals(folder, lambda: group.stop_signal) as is_interrupted:
            while step < until_step:
                steps.start(step)
                step += 1
                is_last = step == until_step or is_interrupted() or time.monotonic() >= deadline
                if is_last or self.program.saving.is_due(step, *saved):
                    steps.report_all()
                    self._save(live, step)
                    saved = step, time.monotonic()
                if is_last:
                    break

    def outputs(self, feed: Feed, checkpoint: str | None = None) -> Iterator[Outputs]:
        if (False, feed) not in self._live:
            self._live[False, feed] = self._prepare(feed, False)
        live, running = self._live[False, feed], deque[tuple[Sent, np.ndarray]]()
        checkpoint = checkpoint or self.program.folder.latest_checkpoint()
        self._load(live, checkpoint)

        def oldest() -> Outputs:
            started, is_real = running.popleft()
            return self._processors.finish(started) | {IS_REAL: is_real}

        step = {STEP: step_of(checkpoint) if checkpoint else 0}
        for batch, _ in itertools.islice(live.input.batches(), feed.max_batches):
            running.append((self._processors.start(live.compiled, batch | step), batch[IS_REAL]))
            if len(running) > 1:
                yield oldest()
        if running:
            yield oldest()

    def close(self, but: Feed | None = None) -> None:
        """Frees the programs. The variables stay for the next, until the group ends."""
        for key in [key for key in self._live if key[1] is not but]:
            live = self._live.pop(key)
            live.input.session.close()
            self._processors.forget_program(live.compiled)


class _Steps:
    """Keeps one step queued behind the one that is running, so that the devices never wait for the host."""

    def __init__(self, processors: Processors, monitor: Monitor | None, live: _LiveProgram) -> None:
        self._processors, self._monitor, self._live = processors, monitor, live
        self._running: deque[tuple[Sent, dict[str, float]]] = deque()

    def start(self, step: int) -> None:
        is_traced = self._monitor is not None and self._monitor.traced_step == step + 1
        if is_traced:
            self.report_all()
            self._processors.start_trace()
        if not self._running:
            self._reported_at = time.perf_counter()
        batch, counts = next(self._live.training_batches)
        counts["real_token_share"] = counts["tokens"] / self._live.positions
        self._running.append((self._processors.start(self._live.compiled, batch | {STEP: step}), counts))
        if is_traced and self._monitor:
            self.report_all()
            self._monitor.record_trace(self._processors.stop_trace())
        elif len(self._running) > 1:
            self._report_oldest()

    def _report_oldest(self) -> None:
        started, counts = self._running.popleft()
        values: dict[str, Any] = {**self._processors.finish(started), **counts}
        figures = {name: float(x) for name, x in values.items()}
        before, self._reported_at = self._reported_at, time.perf_counter()
        if self._monitor:
            self._monitor.record_steps([figures], self._reported_at - before)

    def report_all(self) -> None:
        while self._running:
            self._report_oldest()
