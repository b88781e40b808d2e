"""Keeps a run's place in its data when its batch size changes."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from mtf_bert.run_setup.request import Request, S

_KEY = "earlier_batch_sizes"


class Phase(NamedTuple):
    end: int
    batch_size: int


def earlier_phases(run: Request[S]) -> list[Phase]:
    """Returns the stretches of steps that the run took before it came to this launch's batch size."""
    phases = [Phase(*each) for each in run.description.get(_KEY, [])]
    last_size = run.earlier.values.get("train_batch_size", run.settings.train_batch_size)
    if last_size != run.settings.train_batch_size:
        phases.append(Phase(run.first_step, last_size))
    kept = [phase for phase in phases if phase.end < run.first_step]
    if later := phases[len(kept) :]:  # after a rollback, the first of them is cut short
        kept.append(Phase(run.first_step, later[0].batch_size))
    return kept


def with_place_in_data(run: Request[S], steps_per_epoch: Callable[[int], float]) -> Request[S]:
    """Returns the run, set to go on with the examples that come next. `steps_per_epoch` takes a batch size."""
    if not (phases := earlier_phases(run)):
        return run
    start, epochs, skipped = 0, 0.0, 0
    for end, batch_size in phases:
        left_out = sum(each["skip_batches"] for each in run.returns if start <= each["step"] < end)
        epochs += (end - start + left_out) / steps_per_epoch(batch_size)
        start, skipped = end, skipped + left_out
    batches = math.floor(round(epochs * steps_per_epoch(run.settings.train_batch_size), 6))
    return replace(run, shifted_batches=batches - start - skipped, to_store={**run.to_store, _KEY: phases})
