"""The training loop of every backend: step, log, save, evaluate, stop."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

from mtf_bert import world
from mtf_bert.executors.executor import Executor, Finished
from mtf_bert.executors.feed import Feed
from mtf_bert.messages import DeviceLost, Stopped, say, stop_by
from mtf_bert.trainer.schedule import Schedule, Timer
from mtf_bert.trainer.stopping import StopSignal


@contextlib.contextmanager
def _finishing_the_save(executor: Executor) -> Iterator[None]:
    """A checkpoint that is on its way is worth waiting for, unless a process that it needs has gone."""
    try:
        yield
    except DeviceLost:
        raise
    except (Stopped, SystemExit):
        executor.checkpointer.wait()
        with world.alone():
            is_saved = executor.program.folder.saved_step() == executor.step
        if is_saved:
            say(f"Stopped at step {executor.step:,}, which is saved.")
        raise
    except Exception:
        with contextlib.suppress(Exception):  # it must not hide why the run ended
            executor.checkpointer.wait()
        raise
    executor.checkpointer.wait()


def train(executor: Executor, feed: Feed, schedule: Schedule, evaluate: Callable[[int], bool]) -> None:
    """Trains until the last step, or until `evaluate` or a callback says that the run should end."""
    monitor, stop = executor.program.monitor, StopSignal()

    def record(finished: Sequence[Finished]) -> None:
        for each in finished:
            if monitor:
                monitor.record_steps(*each)

    executor.prepare_training(feed)
    if monitor:
        monitor.start(executor.step)
    saves = Timer(schedule.steps_per_save, schedule.seconds_per_save, executor.step)
    evaluations = Timer(schedule.steps_per_evaluation, schedule.seconds_per_evaluation, executor.step)
    with stop.caught(), _finishing_the_save(executor):
        while True:
            record(executor.train(feed, min(evaluations.next_step, schedule.last_step)))
            executor.checkpointer.check()
            step = executor.step
            requests = [
                stop.number,
                saves.request(),
                evaluations.request(),
                int(monitor.is_asked_to_stop) if monitor else 0,
            ]
            signal, save, evaluation, is_asked_to_stop = executor.agree(requests)
            is_last = step == schedule.last_step or bool(is_asked_to_stop)
            evaluates = is_last or evaluations.is_due(step, evaluation)
            if signal or evaluates or saves.is_due(step, save):
                record(executor.finish_steps())
                began = time.perf_counter()
                executor.save(waits=bool(signal) or is_last or (evaluates and schedule.evaluation_needs_files))
                if monitor:
                    monitor.record_stall(time.perf_counter() - began)
                saves.restart(step)
            if signal or (evaluates and (signal := max(world.all_gather("signals", stop.number)))):
                world.current().is_stopping = True
                raise stop_by(signal)
            if evaluates:
                with stop.at_once():
                    if evaluate(step) or is_last:
                        return
                    executor.prepare_training(feed)
                evaluations.restart(step)
