"""Runs steps in TensorFlow sessions on this machine. Each feed has a graph, which stays open between calls."""

import functools
import itertools
import time
from collections.abc import Iterator
from typing import Any

from mtf_bert.compat import environment, internals, tf
from mtf_bert.data.stream import IS_REAL
from mtf_bert.sharding.placement import describe_variables
from mtf_bert.training.executor import Executor, Finished, Readers
from mtf_bert.training.feed import Feed
from mtf_bert.training.program import Program
from mtf_bert.training.session_variables import SessionVariables
from mtf_bert.training.step import Step
from mtf_bert.training.task import Outputs


class _LiveGraph:
    def __init__(self, program: Program, feed: Feed, is_training: bool, first_step: int = 0) -> None:
        backend = program.backend
        with tf.Graph().as_default(), environment.no_collection():
            tf.set_random_seed(program.seed)
            with tf.device(backend.host):
                collections = [tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.GLOBAL_STEP]
                zero = tf.zeros_initializer()
                tf.get_variable("global_step", [], tf.int64, zero, None, False, collections, use_resource=True)
                self.batches = tf.data.make_initializable_iterator(feed.batches(first_step))
                features = self.batches.get_next()
            mesh_impl = backend.mesh_impl({})
            mesh_impl.copies_masters = False
            step = Step(feed.program(program).step(is_training), features, mesh_impl)
            self.fetches: Any
            if is_training:
                lowering, metrics, update = step.lower_training(features)
                self.fetches = metrics, update
                program.record_training_step(describe_variables(lowering), step.flops())
            else:
                lowering, outputs = step.lower(step.result.outputs)
                self.fetches = outputs | {IS_REAL: features[IS_REAL]}
            self.wanted = step.wanted_weights()
            self.session = tf.Session(config=backend.session_config())
            self.variables = SessionVariables(self.session, lowering)
        self.checkpoint: str | None = ""
        """The checkpoint whose values it holds; None for the first weights."""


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
            given = self._first_weights(live.wanted, variables.first_value)
        elif trained and trained.checkpoint == prefix and variables.shapes.items() <= trained.variables.shapes.items():
            given = trained.variables.readers(variables.shapes)  # its files may still be on their way
        else:
            checkpoint = self._open(prefix, variables.shapes)
            given = {name: functools.partial(checkpoint.read, name) for name in variables.shapes}
        variables.load(variables.shapes, given)
        live.checkpoint = prefix

    def prepare_training(self, feed: Feed) -> None:
        if self._training is None:
            live = _LiveGraph(self.program, feed, True, self.step)
            self._restore(live, self._present_checkpoint)
            live.session.run(live.batches.initializer)
            self._training = live

    def train(self, feed: Feed, until_step: int) -> list[Finished]:
        live, monitor, started = self._training, self.program.monitor, time.perf_counter()
        assert live
        self.step, live.checkpoint = self.step + 1, ""
        if monitor and monitor.traced_step == self.step:
            options, traced = tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE), tf.RunMetadata()
            metrics, _ = live.session.run(live.fetches, options=options, run_metadata=traced)
            monitor.record_trace(internals.Timeline(traced.step_stats).generate_chrome_trace_format(False))
        else:
            metrics, _ = live.session.run(live.fetches)
        return [Finished([{name: float(value) for name, value in metrics.items()}], time.perf_counter() - started)]

    def save(self, waits: bool) -> None:
        assert self._training
        self._write(self._training.variables.parts(), self._training.variables.held_bytes, waits)
        self._training.checkpoint = self._present_checkpoint

    def outputs(self, feed: Feed, checkpoint: str | None) -> Iterator[Outputs]:
        if feed not in self._evaluating:
            self._evaluating[feed] = _LiveGraph(self.program, feed, False)
        live = self._evaluating[feed]
        self._restore(live, checkpoint)
        live.session.run(live.batches.initializer)
        for _ in itertools.islice(itertools.count(), feed.max_batches):
            try:
                yield live.session.run(live.fetches)
            except tf.errors.OutOfRangeError:
                return

    def close(self, but: Feed | None = None) -> None:
        for feed in [feed for feed in self._evaluating if feed is not but]:
            self._evaluating.pop(feed).session.close()
        if self._training:
            self._training.session.close()
            self._training = None
