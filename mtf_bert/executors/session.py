"""Runs steps in TensorFlow sessions on this machine. Each feed has a graph, which stays open between calls."""

import functools
import itertools
import time
from collections.abc import Iterator
from typing import Any

from mtf_bert.compat import internals, sessions, tf
from mtf_bert.executors.executor import Executor, Finished
from mtf_bert.executors.feed import Batch, BatchReader, Feed
from mtf_bert.executors.program import Program, Readers
from mtf_bert.executors.session_step import session_step
from mtf_bert.executors.session_variables import SessionVariables
from mtf_bert.graph.task import Outputs


class _LiveGraph:
    def __init__(self, program: Program, feed: Feed, is_training: bool, first_step: int = 0) -> None:
        backend = program.backend
        self.input = BatchReader(feed, backend, first_step)
        self.step = session_step(backend, feed.program(program).step(is_training), self.input.whole_batch)
        self._session = tf.Session(graph=self.step.written.graph, config=backend.session_config())
        self.variables = SessionVariables(self._session, self.step.variables)
        self.checkpoint: str | None = ""
        """The checkpoint whose values it holds; None for the first weights."""

    def _call(self, **options: Any) -> Any:
        step = self.step
        return sessions.by_names(
            self._session, [*step.inputs.values()], [*step.outputs.values()], step.updates, **options
        )

    @functools.cached_property
    def _untraced(self) -> Any:
        return self._call()

    def run(self, batch: Batch, trace: tf.RunMetadata | None = None) -> Outputs:
        call = self._untraced if trace is None else self._call(run_options={"trace_level": "FULL_TRACE"})
        values = call(*(batch[name] for name in self.step.inputs), run_metadata=trace)
        return dict(zip(self.step.outputs, values, strict=True))

    def close(self) -> None:
        self.input.close()
        vars(self).pop("_untraced", None)  # which holds the step's kernels and their memory
        self._session.close()


class SessionExecutor(Executor):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._training: _LiveGraph | None = None
        self._evaluating: dict[Feed, _LiveGraph] = {}

    def _restore(self, live: _LiveGraph, prefix: str | None) -> None:
        variables, trained = live.variables, self._training
        if prefix == live.checkpoint:
            return
        given: Readers
        if prefix is None:
            given = self.program.first_weights(live.step.wanted, variables.first_value)
        elif trained and trained.checkpoint == prefix and variables.shapes.items() <= trained.variables.shapes.items():
            given = trained.variables.readers(variables.shapes)  # its files may still be on their way
        else:
            read = self._reader(prefix, variables.shapes)
            given = {name: functools.partial(read, name) for name in variables.shapes}
        variables.load(given)
        live.checkpoint = prefix

    def prepare_training(self, feed: Feed) -> None:
        if self._training is None:
            live = _LiveGraph(self.program, feed, True, self.step)
            self.program.record_training_step(live.step.placement, live.step.flops)
            self._restore(live, self._present_checkpoint)
            self._training = live

    def train(self, feed: Feed, until_step: int) -> list[Finished]:
        live, monitor, started = self._training, self.program.monitor, time.perf_counter()
        assert live
        self.step, live.checkpoint = self.step + 1, ""
        trace = tf.RunMetadata() if monitor and monitor.traced_step == self.step else None
        metrics = live.run(next(live.input.training_batches), trace)
        if monitor and trace is not None:
            monitor.record_trace(internals.Timeline(trace.step_stats).generate_chrome_trace_format(False))
        return [Finished([{name: float(value) for name, value in metrics.items()}], time.perf_counter() - started)]

    def save(self, waits: bool) -> None:
        assert self._training
        variables = self._training.variables
        names = [name for name in variables.shapes if name not in self._training.step.wanted.frozen]
        self._write(variables.parts(names), variables.held_bytes(names), waits)
        self._training.checkpoint = self._present_checkpoint

    def outputs(self, feed: Feed, checkpoint: str | None) -> Iterator[Outputs]:
        if feed not in self._evaluating:
            self._evaluating[feed] = _LiveGraph(self.program, feed, False)
        live = self._evaluating[feed]
        self._restore(live, checkpoint)
        yield from map(live.run, itertools.islice(live.input.batches(), feed.max_batches))

    def close(self, but: Feed | None = None) -> None:
        for feed in [feed for feed in self._evaluating if feed is not but]:
            self._evaluating.pop(feed).close()
        if self._training:
            self._training.close()
            self._training = None
