"""The batch sizes that depend on the mesh, which each launch chooses again, and the steps that the epochs come to."""

import math
from collections.abc import Sequence

from mtf_bert.config.finetuning import FinetuneSettings
from mtf_bert.layout.plan import Plan
from mtf_bert.run_setup.batch_changes import earlier_phases, with_place_in_data
from mtf_bert.run_setup.request import Request
from mtf_bert.tasks.kind import TaskKind

Run = Request[FinetuneSettings]

_LARGEST_WHOLE_BATCH, _MICRO_BATCH = 128, 64  # examples on one processor


def depends_on_devices(run: Run, kinds: Sequence[TaskKind]) -> bool:
    """Says whether a default needs the number of devices, which is slow to find."""
    if any(kind.training.has_document_rows for kind in kinds):
        return "train_batch_size" in run.mesh_defaults
    return run.mesh_defaults.get("num_accumulation_steps", 1) > 1


def with_batch_defaults(run: Run, kinds: Sequence[TaskKind], plan: Plan) -> Run:
    parts = plan.parts("batch")
    if any(kind.training.has_document_rows for kind in kinds):
        return _with_fewest_documents(run.with_defaults(pack=False), parts)
    if any(kind.training.accumulates_unasked for kind in kinds):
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
    settings = run.settings

    def steps_per_epoch(batch_size: int) -> float:
        return math.ceil(rows / batch_size) if settings.pack else rows / batch_size  # packed epochs share no batch

    if not rows:
        return run, settings.num_train_steps or 0
    run = with_place_in_data(run, steps_per_epoch)
    if settings.num_train_steps:
        return run, settings.num_train_steps
    start, epochs_left = 0, settings.num_train_epochs
    for end, size in earlier_phases(run):
        epochs_left -= (end - start) / steps_per_epoch(size)
        start = end
    return run, start + max(math.ceil(round(steps_per_epoch(settings.train_batch_size) * epochs_left, 6)), 0)
