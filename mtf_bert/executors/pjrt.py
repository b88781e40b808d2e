"""Runs steps on PJRT devices. Variables stay there, where training and evaluation share them."""

import functools
import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import google_crc32c
import numpy as np

from mtf_bert import world
from mtf_bert.backends.pjrt import PjrtBackend
from mtf_bert.data.stream import IS_REAL, WHOLE, Share
from mtf_bert.executors.executor import Executor, Finished
from mtf_bert.executors.feed import Batch, BatchReader, Feed
from mtf_bert.executors.portable_graph import STEP, batch_slicing
from mtf_bert.executors.portable_step import PortableStep, step_for
from mtf_bert.executors.program import Program
from mtf_bert.graph.task import Outputs
from mtf_bert.process import read_ahead
from mtf_bert.storage.run_folder import step_of
from mtf_bert.weights.bundle import Part
from mtf_bert.xla.portable import Slicing
from mtf_bert.xla.processors import Compiled, Running


@dataclass
class _LiveProgram:
    input: BatchReader
    step: PortableStep
    compiled: Compiled
    rows: Slicing
    """How the rows of a batch lie on the mesh."""


class PjrtExecutor(Executor):
    def __init__(self, program: Program) -> None:
        assert isinstance(program.backend, PjrtBackend)
        super().__init__(program)
        program.backend.arrange()
        self._backend, self._processors = program.backend, program.backend.processors
        self._training: _LiveProgram | None = None
        self._evaluating: dict[Feed, _LiveProgram] = {}
        self._checkpoint: str | None = None  # the one whose values the devices hold
        self._held: set[str] = set()
        self._running: deque[tuple[Running, Callable[[], list[int]]]] = deque()
        self._agreeing: Callable[[], list[int]] | None = None

    def _build(self, feed: Feed, is_training: bool) -> _LiveProgram:
        definition, share = feed.program(self.program).step(is_training), WHOLE
        rows = batch_slicing([feed.batch_size], "int32", self._backend.plan, definition.batching.micro_batches)
        own = self._processors.own_region(rows)[1]
        if is_training and len(own) < rows.shape[1]:
            places = np.arange(feed.batch_size).reshape(rows.shape)[:, own.start : own.stop]
            share = Share(tuple(places.ravel().tolist()), feed.batch_size)
        source = BatchReader(feed, self._backend, self.step if is_training else 0, share)
        step = step_for(self._backend, definition, source.whole_batch)
        if is_training:
            self.program.record_training_step(step.placement, step.flops)
        return _LiveProgram(source, step, self._processors.compile(step.written.program, step.written.inputs), rows)

    def _restore(self, live: _LiveProgram, prefix: str | None) -> None:
        """Gives the devices those of the program's variables that they lack, one at a time."""
        processors = self._processors
        if prefix != self._checkpoint:
            processors.devices.forget_slices()
            self._checkpoint, self._held = prefix, set()
        lacking = {name: each for name, each in live.step.written.variables.items() if name not in self._held}
        if lacking and prefix:
            read = self._reader(prefix, {name: each.slicing.shape for name, each in lacking.items()})
            stored = read_ahead(lambda name: read(name, processors.own_region(lacking[name].slicing)), lacking)
            for name, values in zip(lacking, stored, strict=True):
                processors.put(name, lacking[name].slicing, values)
        elif lacking:
            given = self.program.first_weights(live.step.wanted, lambda name: lacking[name].initial_value())
            checksum = 0
            firsts = read_ahead(lambda name: given.get(name, lacking[name].initial_value)(), lacking)
            for name, values in zip(lacking, firsts, strict=True):
                processors.put(name, lacking[name].slicing, values)
                if self.program.source and name in given and world.current().size > 1:
                    checksum = google_crc32c.extend(checksum, np.ravel(values).view(np.uint8))
            world.require_same("the weights of --init_checkpoint", checksum, "Give all the same copy.")
        self._held |= lacking.keys()

    def prepare_training(self, feed: Feed) -> None:
        self._training = self._training or self._build(feed, True)
        self._restore(self._training, self._present_checkpoint)
        world.all_gather("the first step", None)  # so that no process's clock counts another's slow start

    def train(self, feed: Feed, until_step: int) -> list[Finished]:
        """Returns while the step runs, so that the devices don't wait for the host's logging or its next batch."""
        monitor = self.program.monitor
        if monitor and monitor.traced_step == self.step + 1:
            finished = self.finish_steps()
            self._processors.devices.start_trace()
            self._start_step()
            finished += self.finish_steps()
            monitor.record_trace(self._processors.devices.stop_trace())
            return finished
        self._start_step()
        return [self._finish_oldest()] if len(self._running) > 1 else []

    def _start_step(self) -> None:
        live = self._training
        assert live
        if not self._running:
            self._reported_at = time.perf_counter()
        batch = next(live.input.training_batches)
        if self._running and self._processors.platform == "cpu":
            self._running[-1][0]()  # there a queued step takes its working memory at once, beside the running one's
        running = self._processors.start(live.compiled, batch | {STEP: self.step})
        self._running.append((running, self._processors.start_all_reduce("add", self._counts(batch, live.rows))))
        self.step += 1

    def _counts(self, batch: Batch, rows: Slicing) -> list[int]:
        """Counts real tokens and examples. Of the processes that hold a row, only one counts it."""
        own = self._processors.own
        counted = [place for place, processor in enumerate(own) if processor in rows.first_holders]
        counts = []
        for values in (batch["input_mask"].sum(1) * batch[IS_REAL], batch[IS_REAL]):
            slices = rows.cut(values.reshape(rows.shape[0], -1), own)
            counts.append(sum(int(slices[place].sum()) for place in counted))
        return counts

    def _finish_oldest(self) -> Finished:
        assert self._training
        running, counting = self._running.popleft()
        metrics = {name: float(value) for name, value in running().items()}
        tokens, examples = counting()
        metrics |= {"real_token_share": tokens / self._training.step.positions, "tokens": tokens, "examples": examples}
        before, self._reported_at = self._reported_at, time.perf_counter()
        return Finished([metrics], self._reported_at - before)

    def finish_steps(self) -> list[Finished]:
        return [self._finish_oldest() for _ in range(len(self._running))]

    def agree(self, requests: Sequence[int]) -> Sequence[int]:
        """The exchange is queued behind the running step, so its answer is taken at the next call."""
        if world.current().size == 1:
            return requests
        earlier, self._agreeing = self._agreeing, self._processors.start_all_reduce("maximum", requests)
        return earlier() if earlier else [0] * len(requests)

    def save(self, waits: bool) -> None:
        assert self._training
        processors, variables = self._processors, self._training.step.written.variables
        frozen = self._training.step.wanted.frozen
        slicings = {name: each.slicing for name, each in variables.items() if name not in frozen}
        parts, own_bytes = list[Part](), 0
        for name, processor in processors.slices_to_write(slicings):
            slicing, region = slicings[name], slicings[name].region(processor)
            read = functools.partial(processors.get, name, slicing, processor)
            parts.append(Part(name, slicing.shape, [axis.start for axis in region], read))
            own_bytes += math.prod(map(len, region)) * np.dtype(slicing.dtype).itemsize
        if world.current().index == 0:
            parts.append(Part(STEP, (), (), functools.partial(np.array, self.step, np.int64)))
        self._write(parts, own_bytes, waits)
        self._checkpoint = self._present_checkpoint

    def outputs(self, feed: Feed, checkpoint: str | None) -> Iterator[Outputs]:
        if feed not in self._evaluating:
            self._evaluating[feed] = self._build(feed, False)
        live, running = self._evaluating[feed], deque[tuple[Running, np.ndarray]]()
        self._restore(live, checkpoint)
        world.all_gather("the first batch", None)

        def oldest() -> Outputs:
            finish, is_real = running.popleft()
            return finish() | {IS_REAL: is_real}

        step: Mapping[str, Any] = {STEP: step_of(checkpoint) if checkpoint else 0}
        for batch in itertools.islice(live.input.batches(), feed.max_batches):
            running.append((self._processors.start(live.compiled, {**batch, **step}), batch[IS_REAL]))
            if len(running) > 1:
                yield oldest()
        if running:
            yield oldest()

    def close(self, but: Feed | None = None) -> None:
        """Frees the programs. The variables stay for the next."""
        for feed in [feed for feed in self._evaluating if feed is not but]:
            self._evaluating.pop(feed).input.close()
        if self._training:
            self._training.input.close()
            self._training = None
