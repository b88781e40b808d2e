"""When the training loop saves a checkpoint, and when it evaluates. It also saves before each evaluation."""

import math
import time
from dataclasses import dataclass

from mtf_bert.config.run import RunSettings


@dataclass(frozen=True)
class Schedule:
    last_step: int
    steps_per_save: int
    steps_per_evaluation: int
    seconds_per_save: float = math.inf
    seconds_per_evaluation: float = math.inf
    evaluation_needs_files: bool = True
    """Whether an evaluation reads its checkpoint's files, and so must wait for them."""


def schedule_of(settings: RunSettings, last_step: int, steps_per_evaluation: int | None, needs_files: bool) -> Schedule:
    """`steps_per_evaluation` is None for a run with nothing to evaluate on."""
    seconds_per_save = settings.save_checkpoints_secs or math.inf
    if steps_per_evaluation is None:
        return Schedule(last_step, settings.save_checkpoints_steps, last_step, seconds_per_save)
    return Schedule(
        last_step,
        settings.save_checkpoints_steps,
        steps_per_evaluation,
        seconds_per_save,
        seconds_per_evaluation=settings.secs_per_eval or math.inf,
        evaluation_needs_files=needs_files or settings.keeps_best or bool(settings.export_after_eval),
    )


class Timer:
    """Says when something is due again, by steps or by seconds."""

    def __init__(self, steps: int, seconds: float, step: int) -> None:
        self._steps, self._seconds = steps, seconds
        self.restart(step)

    def restart(self, step: int) -> None:
        self._step, self._time = step, time.monotonic()
        self.next_step = (step // self._steps + 1) * self._steps

    def request(self) -> int:
        """Each process has its own clock. A request names its period, so that one which arrives late is ignored."""
        return self._step + 1 if time.monotonic() - self._time >= self._seconds else 0

    def is_due(self, step: int, request: int) -> bool:
        return step >= self.next_step or request > self._step
