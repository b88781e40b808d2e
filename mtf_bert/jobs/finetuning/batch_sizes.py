"""The batch sizes that depend on the mesh, which each launch chooses again, and the steps that the epochs come to."""

import math
from collections.abc import Sequence
from dataclasses import replace

from mtf_bert.config.finetuning import FinetuneSettings
from mtf_bert.layout.plan import Plan
from mtf_bert.runs.request import Request
from mtf_bert.tasks.kind import TaskKind

Run = Request[FinetuneSettings]

_LARGEST_WHOLE_BATCH, _MICRO_BATCH = 128, 64  # examples on one processor


def depends_on_devices(run: Run, kinds: Sequence[TaskKind]) -> bool:
    """Says whether a default needs the number of devices, which is slow to find."""
    if any(kind.has_document_rows for kind in kinds):
        return "train_batch_size" in run.mesh_defaults
    return run.mesh_defaults.get("num_accumulation_steps", 1) > 1


def with_batch_defaults(run: Run, kinds: Sequence[TaskKind], plan: Plan) -> Run:
    parts = plan.parts("batch")
    if any(kind.has_document_rows for kind in kinds):
        return _with_fewest_documents(run.with_defaults(pack=False), parts)
    if any(kind.accumulates_unasked for kind in kinds):
        return run.with_mesh_defaults(num_accumulation_steps=_micro_batches(run.settings.train_batch_size // parts))
    return run


def _micro_batches(rows: int) -> int:
    if rows <= _LARGEST_WHOLE_BATCH:
        return 1
    return next(count for count in range(math.ceil(rows / _MICRO_BATCH), rows + 1) if rows % count == 0)


def _with_fewest_documents(run: Run, parts: int) -> Run:
    """Gives each processor one document at a time. A resume keeps its batch where it can, and so its results."""
    if run.is_choice("train_batch_size"):
        return run
    size = parts * (run.settings.num_accumulation_steps if run.is_choice("num_accumulation_steps") else 1)
    if (earlier := run.earlier.values.get("train_batch_size", size)) % size == 0:
        size = earlier
    return run.with_mesh_defaults(train_batch_size=size, num_accumulation_steps=size // parts)


def counted_steps(run: Run, rows: int) -> tuple[Run, int]:
    """Returns the step at which training ends. Steps taken at another batch size count for the rows that they saw."""
    settings, position = run.settings, run.first_step

    def steps_per_epoch(batch_size: int) -> float:
        return math.ceil(rows / batch_size) if settings.pack else rows / batch_size  # packed epochs share no batch

    phases = [[min(end, position), size] for end, size in run.description.get("earlier_batch_sizes", [])]
    last_size = run.earlier.values.get("train_batch_size", settings.train_batch_size)
    if last_size != settings.train_batch_size:
        phases.append([position, last_size])
    if phases:
        run = replace(run, to_store={**run.to_store, "earlier_batch_sizes": phases})
    if settings.num_train_steps or not rows:
        return run, settings.num_train_steps or 0
    start, epochs_left = 0, settings.num_train_epochs
    for end, size in phases:
        epochs_left -= (end - start) / steps_per_epoch(size)
        start = end
    return run, start + max(math.ceil(round(steps_per_epoch(settings.train_batch_size) * epochs_left, 6)), 0)
